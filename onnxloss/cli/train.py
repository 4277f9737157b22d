import dataclasses
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from onnxloss.cli import flags, terminal
from onnxloss.errors import OnnxLossError
from onnxloss.options.jobs import TrainJob
from onnxloss.options.reading import FileOptions, ReadOptions


def command(
    *,
    model: Annotated[str, Argument(help="A Hub name, a transformers folder, or a folder exported in fp32.")],
    files: Annotated[list[str], Argument(help="Files, folders or patterns to train on; - for standard input.")],
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="The folder to write. If the run is cut off, the same command resumes it."),
    ] = None,
    find_lr: Annotated[
        bool, Option("--find-lr", help="Do not train: try rising learning rates, suggest one, and plot the losses.")
    ] = False,
    job: TrainJob,
    reading: FileOptions,
    json: flags.Json = False,
) -> None:
    """Fine-tune a model with AdamW, in onnxruntime-training.

    Example: onnxloss train distilgpt2 book.txt -o tuned --steps 100
    """
    from onnxloss.jobs import inputs, train
    from onnxloss.scoring import tasks

    corpus = inputs.documents(files, job.part(ReadOptions, **vars(reading), turns=None))
    if find_lr:
        found = train.find_lr(model, corpus, plot=f"{output or 'find'}-lr.png", **vars(job))
        if json:
            terminal.print_json(dataclasses.asdict(found))
        else:
            print(f"Suggested learning rate: {found.suggested_lr:.1e} (plot: {found.plot})")
        return

    if output is None:
        raise OnnxLossError("Name the folder to write with -o.")
    result = train.train(model, corpus, output, **vars(job))
    if json:
        terminal.print_json(dataclasses.asdict(result) | {"output": str(result.output)})
        return
    print(f"Wrote {result.output} ({len(result.losses)} steps); loss {result.losses[0]:.4f} -> {result.losses[-1]:.4f}")
    if result.held_out_before is not None:
        figure, digits = ("perplexity", 2) if tasks.named(result.task).predicts_text else ("loss", 4)
        print(f"Held-out {figure} {result.held_out_before:.{digits}f} -> {result.held_out_after:.{digits}f}")
