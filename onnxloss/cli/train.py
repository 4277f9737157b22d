from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

from onnxloss.cli import options, terminal
from onnxloss.errors import OnnxLossError


def command(
    context: Context,
    model: Annotated[str, Argument(help="A Hub name, a transformers folder, or a folder exported in fp32.")],
    files: Annotated[list[str], Argument(help="Files, folders or patterns; - for standard input.")],
    output: Annotated[
        Path | None, Option("--output", "-o", help="The folder to write. The same command resumes.")
    ] = None,
    steps: Annotated[int | None, Option(help="Optimizer steps. Default: one pass over the text.")] = None,
    lr: Annotated[float, Option(help="The peak learning rate.")] = 5e-5,
    find_lr: Annotated[bool, Option("--find-lr", help="Only suggest a rate, and plot the range test.")] = False,
    batch_size: Annotated[int, Option(help="Blocks in a batch.")] = 2,
    block: Annotated[
        int | None, Option("--block", "--block-size", help="Tokens in a block. Default: up to 128.")
    ] = None,
    accumulate: Annotated[int, Option(help="Batches in a step.")] = 1,
    warmup: Annotated[int | None, Option(help="Steps of warm-up. Default: 5% of the steps.")] = None,
    schedule: Annotated[str, Option(help="After the warm-up: linear (down to 0) or constant.")] = "linear",
    weight_decay: Annotated[float, Option(help="AdamW's.")] = 0.0,
    clip: Annotated[float, Option(help="The largest gradient norm; 0 for no clipping.")] = 1.0,
    trainable: Annotated[list[str] | None, Option(help="Train only parameters that match, such as '*.mlp.*'.")] = None,
    held_out: Annotated[float, Option(help="The share of the text that is kept to measure perplexity.")] = 0.05,
    save_every: Annotated[int | None, Option(help="Steps between checkpoints. Default: by the clock.")] = None,
    seed: Annotated[int, Option(help="For the order of the blocks.")] = 0,
    field: options.Field = "text",
    unit: options.UnitOption = options.Unit.file,
    format: options.Format = None,
    encoding: options.Encoding = None,
    skip_bad_rows: options.SkipBadRows = False,
    provider: options.Provider = "cpu",
    threads: options.Threads = None,
    tokenizer: options.Tokenizer = None,
    trust_remote_code: options.Trust = False,
    json: options.Json = False,
    verbose: options.Verbose = False,
) -> None:
    """Fine-tune with AdamW in onnxruntime-training."""
    from onnxloss.cli import inputs
    from onnxloss.jobs import train

    documents = inputs.documents(files, inputs.reading(context))
    shared: dict[str, Any] = {
        "steps": steps,
        "batch_size": batch_size,
        "block": block,
        "accumulate": accumulate,
        "weight_decay": weight_decay,
        "clip": clip,
        "trainable": trainable,
        "seed": seed,
        **inputs.loading(context),
        "progress": True,
    }
    if find_lr:
        found = train.find_lr(model, documents, plot=Path(f"{output or 'find'}-lr.png"), **shared)
        if json:
            terminal.print_json(vars(found))
        else:
            print(f"Suggested learning rate: {found.suggested_lr:.1e} (plot: {found.plot})")
        return
    if output is None:
        raise OnnxLossError("Name the folder to write with -o.")
    own: dict[str, Any] = {
        "lr": lr,
        "warmup": warmup,
        "schedule": schedule,
        "held_out": held_out,
        "save_every": save_every,
    }
    result = train.train(model, documents, output, **own, **shared)
    if json:
        terminal.print_json(vars(result) | {"output": str(result.output)})
        return
    print(f"Wrote {result.output} ({len(result.losses)} steps); loss {result.losses[0]:.4f} -> {result.losses[-1]:.4f}")
    if result.held_out_before is not None:
        print(f"Held-out perplexity {result.held_out_before:.2f} -> {result.held_out_after:.2f}")
