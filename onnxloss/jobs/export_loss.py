"""The loss graph on its own. Needs no torch."""

from pathlib import Path

from onnxloss.errors import OnnxLossError
from onnxloss.graph import files, loss
from onnxloss.store import staging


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
    model = loss.stand_alone(loss.LossForm(shift, label_smoothing), dtype, int32)
    if path.exists() and not _is_loss_graph(path):
        raise OnnxLossError(f"{path} exists and is not a loss graph, so it was left alone. Choose another -o.")
    with staging.staged_file(path) as staged:
        files.save(model, staged, single_file=True)
    return path


def _is_loss_graph(path: Path) -> bool:
    if not path.is_file() or path.stat().st_size > 2**20:
        return False
    try:
        return not path.stat().st_size or files.load(path).graph.name == loss.GRAPH_NAME
    except OnnxLossError:
        return False
