"""The loss graph on its own. Needs no torch."""

from pathlib import Path

import onnx_ir as ir

from onnxloss.errors import OnnxLossError, check_choice
from onnxloss.graph import onnx_io
from onnxloss.graph.public import class_loss, loss
from onnxloss.scoring import tasks
from onnxloss.scoring.tasks import classification
from onnxloss.scoring.tasks.classification.problems import ONE_LABEL, REGRESSION, SEVERAL_LABELS
from onnxloss.store import staging
from onnxloss.store.manifest import CAUSAL

_LARGEST_LOSS_GRAPH = 2**20  # bytes


def export_loss(
    output: str | Path = "loss.onnx",
    *,
    shift: bool = True,
    int32: bool = False,
    dtype: str = "float32",
    label_smoothing: float = 0.0,
    task: str = CAUSAL,
    problem_type: str | None = None,
) -> Path:
    """Write the logits + labels -> loss graph."""
    path = Path(output)
    if tasks.named(task) is classification.TASK:
        model = _for_a_classifier(problem_type or ONE_LABEL, dtype, int32, label_smoothing)
    elif problem_type is not None:
        raise OnnxLossError("--problem-type is for --task classification. Pass that too, or leave it out.")
    else:
        model = loss.stand_alone(loss.LossOptions(shift and task == CAUSAL, label_smoothing), dtype, int32)
    if path.exists() and not _is_loss_graph(path):
        raise OnnxLossError(f"{path} exists and is not a loss graph, so it was left alone. Choose another -o.")
    with staging.staged_file(path) as staged:
        onnx_io.save(model, staged, single_file=True)
    return path


def _for_a_classifier(problem_type: str, dtype: str, int32: bool, label_smoothing: float) -> ir.Model:
    check_choice("--problem-type", problem_type, (ONE_LABEL, SEVERAL_LABELS, REGRESSION))
    if problem_type != ONE_LABEL and (int32 or label_smoothing):
        raise OnnxLossError(f"The labels of {problem_type} are floats. Leave out --int32 and --label-smoothing.")
    is_regression = None if problem_type == ONE_LABEL else problem_type == REGRESSION
    return class_loss.stand_alone(dtype, int32, label_smoothing, is_regression)


def _is_loss_graph(path: Path) -> bool:
    """An empty file counts as one, since replacing it loses nothing."""
    if not path.is_file() or path.stat().st_size > _LARGEST_LOSS_GRAPH:
        return False
    try:
        return path.stat().st_size == 0 or onnx_io.load(path).graph.name == loss.STAND_ALONE_NAME
    except OnnxLossError:
        return False
