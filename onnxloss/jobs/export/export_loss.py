"""The loss graph on its own. Needs no torch."""

from pathlib import Path

from onnxloss.errors import OnnxLossError
from onnxloss.graph import onnx_io
from onnxloss.graph.public import loss
from onnxloss.store import staging

_LARGEST_LOSS_GRAPH = 2**20  # bytes


def export_loss(
    output: str | Path = "loss.onnx",
    *,
    shift: bool = True,
    int32: bool = False,
    dtype: str = "float32",
    label_smoothing: float = 0.0,
) -> Path:
    """Write the logits + labels -> loss graph."""
    path = Path(output)
    model = loss.stand_alone(loss.LossOptions(shift, label_smoothing), dtype, int32)
    if path.exists() and not _is_loss_graph(path):
        raise OnnxLossError(f"{path} exists and is not a loss graph, so it was left alone. Choose another -o.")
    with staging.staged_file(path) as staged:
        onnx_io.save(model, staged, single_file=True)
    return path


def _is_loss_graph(path: Path) -> bool:
    """An empty file counts as one, since replacing it loses nothing."""
    if not path.is_file() or path.stat().st_size > _LARGEST_LOSS_GRAPH:
        return False
    try:
        return path.stat().st_size == 0 or onnx_io.load(path).graph.name == loss.STAND_ALONE_NAME
    except OnnxLossError:
        return False
