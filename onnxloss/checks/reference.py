"""A reference: some cases, and the true loss of each of their tokens."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from onnxloss.checks.cases import Case
from onnxloss.errors import OnnxLossError
from onnxloss.graph.contract import IGNORE
from onnxloss.row_answer import RowAnswer, RowTies

AnswerRow = Callable[[np.ndarray, np.ndarray], RowAnswer]  # from the ids and labels [sequence] of one unpadded row


@dataclass(frozen=True)
class TiedRow:
    """The field names here and in `RowTies` are keys of the reference file."""

    precision: str
    case: int
    row: int
    ties: RowTies


@dataclass(frozen=True)
class Reference:
    cases: list[Case]
    losses: list[np.ndarray]  # for each case, [batch, sequence]
    rounding: dict[str, float]  # for a precision, the most that its rounding alone moved one of those losses
    fingerprint: str | None = None  # of the weights that gave the losses
    tokenised: dict[str, list[int]] = field(default_factory=dict)  # texts, and the source tokenizer's ids for them
    notes: list[str] = field(default_factory=list)
    tied_rows: list[TiedRow] = field(default_factory=list)


def compute(cases: Sequence[Case], answer_row: AnswerRow) -> Reference:
    """Each row runs alone and unpadded, so the truth owes nothing to masks or batching."""
    losses = [np.zeros(case.tensors.ids.shape) for case in cases]
    rounding: dict[str, float] = {}
    tied_rows = []
    for index, case in enumerate(cases):
        batch = case.tensors
        labels = np.where(batch.counted, batch.labels, IGNORE)
        for row in np.flatnonzero(batch.counted.any(axis=1)).tolist():
            is_real = batch.is_real[row]
            answer = answer_row(batch.ids[row, is_real], labels[row, is_real])
            if not np.isfinite(answer.losses).all():
                raise OnnxLossError("The model gives NaN or infinite losses in PyTorch itself. Check its weights.")
            losses[index][row, is_real] = answer.losses
            rounding |= {name: max(error, rounding.get(name, 0)) for name, error in answer.rounding.items()}
            tied_rows += [TiedRow(precision, index, row, ties) for precision, ties in answer.ties.items()]
    return Reference(list(cases), losses, rounding, tied_rows=tied_rows)
