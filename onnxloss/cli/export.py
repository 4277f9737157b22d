from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from onnxloss.cli import flags, terminal
from onnxloss.options.jobs import ExportJob


def command(
    *,
    model: Annotated[str, Argument(help="A transformers model or a LoRA adapter, by name or folder; or a GGUF file.")],
    output: Annotated[Path | None, Option("--output", "-o", help="The folder to write. Default: MODEL-onnx.")] = None,
    job: ExportJob,
    json: flags.Json = False,
) -> None:
    """Export a model to ONNX with labels in and loss out, and check it against PyTorch.

    Example: onnxloss export gpt2 --precision int8 -o gpt2-int8
    """
    from onnxloss.jobs.export.exporting import export

    terminal.print_folder(export(model, output, **vars(job)), json)
