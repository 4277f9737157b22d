"""A reference: some cases, and the true loss of each of their tokens."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from onnxloss.checks.cases import Case
from onnxloss.errors import OnnxLossError
from onnxloss.graph.contract import IGNORE
from onnxloss.scoring.tensors import Tensors

# From the ids and labels of one unpadded row to its losses, each [sequence]. The third argument is None, or a
# precision whose rounding is to be imitated.
RowLosses = Callable[[np.ndarray, np.ndarray, str | None], np.ndarray]


@dataclass(frozen=True)
class Reference:
    cases: list[Case]
    losses: list[np.ndarray]  # for each case, [batch, sequence]
    rounding: dict[str, float]  # for a precision, the most that its rounding alone moved one of those losses
    fingerprint: str | None = None  # of the weights that gave the losses
    tokenised: dict[str, list[int]] = field(default_factory=dict)  # texts, and the source tokenizer's ids for them
    notes: list[str] = field(default_factory=list)


def compute(cases: Sequence[Case], row_losses: RowLosses, precisions: Iterable[str]) -> Reference:
    """Run every case once as it is, and once more with the rounding of each of `precisions`."""
    exact = [_losses(case.tensors, row_losses, None) for case in cases]
    if not all(np.isfinite(losses).all() for losses in exact):
        raise OnnxLossError("The model gives NaN or infinite losses in PyTorch itself. Check its weights.")
    rounding = {}
    for precision in precisions:
        rounded = [_losses(case.tensors, row_losses, precision) for case in cases]
        changes = np.abs(np.concatenate(rounded, axis=None) - np.concatenate(exact, axis=None))
        rounding[precision] = float(changes[np.isfinite(changes)].max())
    return Reference(list(cases), exact, rounding)


def _losses(batch: Tensors, row_losses: RowLosses, rounding: str | None) -> np.ndarray:
    """[batch, sequence]. Each row runs alone and unpadded, so the truth owes nothing to masks or batching."""
    counted = batch.counted
    labels = np.where(counted, batch.labels, IGNORE)
    losses = np.zeros(batch.ids.shape)
    for row, is_real in enumerate(batch.is_real):
        if counted[row].any():
            losses[row, is_real] = row_losses(batch.ids[row, is_real], labels[row, is_real], rounding)
    return losses
