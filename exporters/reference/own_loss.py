"""PyTorch's answers for a masked or an encoder-decoder model: `model(**row, labels=...)`, padding and mask included."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from onnxloss.errors import OnnxLossError
from onnxloss.exporters.load import inspection
from onnxloss.exporters.reference import torch_losses
from onnxloss.graph.contract import IGNORE
from onnxloss.row_answer import RowAnswer

Row = Mapping[str, np.ndarray]  # the model's keywords, each [1, columns]


def answer_row(model: torch.nn.Module, precisions: Sequence[str], row: Row, shortest_rounded: int = 0) -> RowAnswer:
    """Run one row as it is, and again with the rounding of each of `precisions`.

    That is done whatever `shortest_rounded` says, since rounding moves these models most on rows of a token or two.
    """
    exact, _ = _losses(model, row)
    changes = {name: np.abs(_losses(model, row, torch_losses.Rounding(name))[0] - exact) for name in precisions}
    return RowAnswer(exact, {name: float(own[np.isfinite(own)].max(initial=0)) for name, own in changes.items()})


def refuse_unless_cross_entropy(model: torch.nn.Module) -> None:
    """The self-check takes each label's loss from the logits. So the model's own loss must be the mean of those."""
    ids, labels = (inspection.valid_ids(model, [row]).numpy() for row in ([3, 4, 5, 6, 7], [5, IGNORE, 7, 4, 6]))
    token_losses, loss = _losses(model, {"input_ids": ids, "labels": labels})
    if loss is None or not np.isclose(float(loss), token_losses[labels[0] != IGNORE].mean(), rtol=1e-4):
        raise OnnxLossError(
            f"The loss of {type(model).__name__} is not the mean cross-entropy of its labels, so no graph of ours "
            "equals it. Load it with AutoModelForMaskedLM or AutoModelForSeq2SeqLM, or use another model."
        )


def _losses(model: torch.nn.Module, row: Row, rounding: Any = None) -> tuple[np.ndarray, torch.Tensor | None]:
    """The float64 loss of each label, which is 0 where it is ignored, and the model's own `loss`."""
    inputs = {name: torch.from_numpy(values.copy()) for name, values in row.items()}
    try:
        with torch.no_grad(), rounding or contextlib.nullcontext():
            output = model(**inputs)
    except Exception as error:  # the model's own code
        length = max(values.shape[1] for values in row.values())
        raise torch_losses.failure(error, length) from error
    return torch_losses.cross_entropy(output.logits[0], torch.from_numpy(row["labels"][0])), output.loss
