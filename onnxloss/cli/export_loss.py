from pathlib import Path
from typing import Annotated

from typer import Option

from onnxloss.cli import flags, terminal


def command(
    output: Annotated[Path, Option("--output", "-o", help="The file to write.")] = Path("loss.onnx"),
    no_shift: Annotated[
        bool,
        Option(
            "--no-shift", help="Score each label with the logits of its own column, not those of the column before."
        ),
    ] = False,
    int32: Annotated[bool, Option("--int32", help="Take int32 labels in place of int64.")] = False,
    dtype: Annotated[str, Option(help="The type of the logits: float32, float16, bfloat16 or float64.")] = "float32",
    label_smoothing: Annotated[float, Option(help="From 0 to 1, as in torch.nn.functional.cross_entropy.")] = 0.0,
    task: Annotated[
        str,
        Option(help="Only causal shifts the labels. classification takes logits [batch, classes].", metavar="TASK"),
    ] = "causal",
    problem_type: Annotated[
        str | None,
        Option(
            help="Of a classifier: single_label_classification (default), multi_label_classification or regression."
        ),
    ] = None,
    json: flags.Json = False,
) -> None:
    """Write a graph with no model in it, which takes logits and labels and gives the loss. Needs no torch.

    Example: onnxloss export-loss -o loss.onnx --label-smoothing 0.1
    """
    from onnxloss.jobs.export.export_loss import export_loss

    path = export_loss(
        output,
        shift=not no_shift,
        int32=int32,
        dtype=dtype,
        label_smoothing=label_smoothing,
        task=task,
        problem_type=problem_type,
    )
    if json:
        terminal.print_json({"output": str(path)})
    else:
        print(f"Wrote {path}")
