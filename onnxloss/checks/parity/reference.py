"""A reference: some cases, and the true loss of each of their tokens."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from onnxloss.errors import OnnxLossError
from onnxloss.row_answer import RowAnswer, RowTies
from onnxloss.scoring.tasks.task import Case
from onnxloss.store.manifest import CAUSAL

AnswerRow = Callable[..., RowAnswer]  # from what `Tensors.for_pytorch` gives for one row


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
    losses: list[np.ndarray]  # for each case, in the shape of its labels
    rounding: dict[str, float]  # for a precision, the most that its rounding alone moved one of those losses
    fingerprint: str | None = None  # of the weights that gave the losses
    tokenised: dict[str, list[int]] = field(default_factory=dict)  # texts, and the source tokenizer's ids for them
    notes: list[str] = field(default_factory=list)
    tied_rows: list[TiedRow] = field(default_factory=list)
    task: str = CAUSAL
    tokenised_targets: dict[str, list[int]] = field(default_factory=dict)  # as `tokenised`, for an encoder-decoder


def compute(cases: Sequence[Case], answer_row: AnswerRow) -> Reference:
    """Each row runs alone, and a causal one unpadded, so the truth owes nothing to our masks or batching."""
    losses = [np.zeros(case.tensors.labels.shape) for case in cases]
    rounding: dict[str, float] = {}
    tied_rows = []
    for index, case in enumerate(cases):
        batch = case.tensors
        for row in np.flatnonzero(batch.counted.any(axis=1)).tolist():
            columns, arguments = batch.for_pytorch(row)
            answer = answer_row(*arguments)
            if not np.isfinite(answer.losses).all():
                raise OnnxLossError("The model gives NaN or infinite losses in PyTorch itself. Check its weights.")
            losses[index][row, columns] = answer.losses
            rounding |= {name: max(error, rounding.get(name, 0)) for name, error in answer.rounding.items()}
            tied_rows += [TiedRow(precision, index, row, ties) for precision, ties in answer.ties.items()]
    return Reference(list(cases), losses, rounding, tied_rows=tied_rows)
