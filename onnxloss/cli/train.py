import dataclasses
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from onnxloss.cli import options, terminal
from onnxloss.errors import OnnxLossError


def command(
    model: Annotated[str, Argument(help="A Hub name, a transformers folder, or a folder exported in fp32.")],
    files: Annotated[list[str], Argument(help="Files, folders or patterns to train on; - for standard input.")],
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="The folder to write. If the run is cut off, the same command resumes it."),
    ] = None,
    steps: Annotated[
        int | None, Option(help="How many optimizer steps to take. Default: one pass over the text.")
    ] = None,
    lr: Annotated[float, Option(help="The learning rate at the end of the warm-up.")] = 5e-5,
    find_lr: Annotated[
        bool, Option("--find-lr", help="Do not train: try rising learning rates, suggest one, and plot the losses.")
    ] = False,
    batch_size: Annotated[int, Option(help="How many blocks make a batch.")] = 2,
    block: Annotated[
        int | None,
        Option(
            "--block",
            "--block-size",
            help="The text is cut into blocks of this many tokens. Default: up to 128. "
            "With --chat, a block is one conversation, of up to 2,048.",
        ),
    ] = None,
    accumulate: Annotated[int, Option(help="Add up the gradients of this many batches for each step.")] = 1,
    warmup: Annotated[
        int | None, Option(help="Over how many steps the learning rate rises. Default: 5% of the steps.")
    ] = None,
    schedule: Annotated[
        str, Option(help="The learning rate after the warm-up: linear (falling to 0) or constant.")
    ] = "linear",
    weight_decay: Annotated[float, Option(help="The weight decay of the AdamW optimizer.")] = 0.0,
    clip: Annotated[float, Option(help="Scale the gradients down to at most this norm. 0 turns that off.")] = 1.0,
    trainable: options.Trainable = None,
    held_out: Annotated[
        float, Option(help="The share of the text to leave out of training, and to measure perplexity on.")
    ] = 0.05,
    save_every: Annotated[
        int | None, Option(help="Save a checkpoint every this many steps. Default: about every 30 seconds.")
    ] = None,
    seed: Annotated[int, Option(help="The seed for shuffling the blocks.")] = 0,
    chat: options.Chat = False,
    turns: options.Turns = None,
    field: options.Field = None,
    unit: options.Unit = None,
    format: options.Format = None,
    encoding: options.Encoding = None,
    skip_bad_rows: options.SkipBadRows = False,
    provider: Annotated[
        str, Option(help="Where to run. Training takes only cpu.", rich_help_panel=options.RUNNING)
    ] = "cpu",
    threads: options.Threads = None,
    tokenizer: options.Tokenizer = None,
    revision: options.Revision = None,
    subfolder: options.Subfolder = None,
    base: options.Base = None,
    trust_remote_code: options.TrustRemoteCode = False,
    allow: options.Allow = None,
    json: options.Json = False,
    verbose: options.Verbose = False,
) -> None:
    """Fine-tune a model with AdamW, in onnxruntime-training.

    Example: onnxloss train distilgpt2 book.txt -o tuned --steps 100
    """
    from onnxloss.corpus.read.read_options import ReadOptions
    from onnxloss.jobs import inputs, train
    from onnxloss.jobs.load import LoadOptions
    from onnxloss.runtime.providers import RunOptions
    from onnxloss.scoring.chat.conversations import chosen_turns
    from onnxloss.training.settings import TrainSettings

    reading = ReadOptions(field, None, unit and unit.value, format, encoding, skip_bad_rows, chat=chat)
    settings = TrainSettings(
        steps=steps,
        lr=lr,
        batch_size=batch_size,
        block=block,
        accumulate=accumulate,
        warmup=warmup,
        schedule=schedule,
        weight_decay=weight_decay,
        clip=clip,
        trainable=trainable,
        held_out=held_out,
        save_every=save_every,
        seed=seed,
        turns=chosen_turns(chat, turns),
    )
    loading = LoadOptions(RunOptions(provider, threads), None, tokenizer, trust_remote_code, revision, subfolder, base)
    job = train.TrainJob(model, inputs.documents(files, reading), settings, loading, show_progress=True)

    if find_lr:
        found = train.run_range_test(job, plot=Path(f"{output or 'find'}-lr.png"))
        if json:
            terminal.print_json(dataclasses.asdict(found))
        else:
            print(f"Suggested learning rate: {found.suggested_lr:.1e} (plot: {found.plot})")
        return

    if output is None:
        raise OnnxLossError("Name the folder to write with -o.")
    result = train.run(job, output)
    if json:
        terminal.print_json(dataclasses.asdict(result) | {"output": str(result.output)})
        return
    print(f"Wrote {result.output} ({len(result.losses)} steps); loss {result.losses[0]:.4f} -> {result.losses[-1]:.4f}")
    if result.held_out_before is not None:
        print(f"Held-out perplexity {result.held_out_before:.2f} -> {result.held_out_after:.2f}")
