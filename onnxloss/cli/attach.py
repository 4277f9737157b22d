from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from onnxloss.cli import flags, terminal
from onnxloss.options.jobs import AttachJob


def command(
    *,
    model: Annotated[Path, Argument(help="An ONNX causal language model, or a folder that holds one.")],
    output: Annotated[Path, Option("--output", "-o", help="The folder to write.")],
    job: AttachJob,
    json: flags.Json = False,
) -> None:
    """Give an ONNX model from another exporter a labels input and a loss output. Needs no torch.

    Example: onnxloss attach exported/model.onnx -o with-loss --tokenizer gpt2
    """
    from onnxloss.jobs.export.attach import attach

    terminal.print_folder(attach(model, output, **vars(job)), json)
