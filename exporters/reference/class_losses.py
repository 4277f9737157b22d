"""PyTorch's answers for a classifier. An encoder gets each row with its padding, and a causal body gets it without."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from onnxloss.errors import OnnxLossError
from onnxloss.exporters.load import inspection, kinds
from onnxloss.exporters.reference import torch_losses
from onnxloss.exporters.reference.own_loss import Row
from onnxloss.graph.contract import IGNORE
from onnxloss.row_answer import RowAnswer
from onnxloss.scoring.tasks.classification.problems import ONE_LABEL, REGRESSION


def problem_type(model: Any) -> str:
    """Without one in its config, transformers goes by the labels, and several outputs are taken for classes."""
    if kinds.task_of_model(model) == kinds.TOKEN_CLASSIFICATION:
        return ONE_LABEL
    return getattr(model.config, "problem_type", None) or (REGRESSION if model.config.num_labels == 1 else ONE_LABEL)


def answer_row(
    model: Any, precisions: Sequence[str], row: Row, shortest_rounded: int = 0, *, is_causal: bool
) -> RowAnswer:
    """As `own_loss.answer_row`. The rounding is on the scale of `Labels.as_judged`."""
    problem, labels = problem_type(model), torch.from_numpy(row["labels"].copy())
    is_real = torch.from_numpy(row["attention_mask"][0] != 0)
    inputs = {name: torch.from_numpy(values.copy()) for name, values in row.items() if name != "labels"}
    if is_causal:
        inputs = {"input_ids": inputs["input_ids"][:, is_real]}

    def losses(rounding: Any = None) -> np.ndarray:
        logits = _run(model, inputs, rounding).logits
        if is_causal and logits.ndim == 3:
            logits = torch.zeros(*labels.shape, logits.shape[2]).index_copy(1, is_real.nonzero()[:, 0], logits)
        return _losses(problem, logits, labels).numpy()

    def judged(some: np.ndarray) -> np.ndarray:
        return np.sqrt(some) if problem == REGRESSION else some

    exact = losses()
    changes = {name: np.abs(judged(losses(torch_losses.Rounding(name))) - judged(exact)) for name in precisions}
    return RowAnswer(exact, {name: float(own[np.isfinite(own)].max(initial=0)) for name, own in changes.items()})


def refuse_unless_standard(model: Any) -> None:
    """The self-check takes each label's loss from the logits. So the model's own loss must be the mean of those."""
    problem, inputs = problem_type(model), {"input_ids": inspection.valid_ids(model, [[3, 4, 5, 6, 7]])}
    logits = _run(model, inputs).logits
    if problem != ONE_LABEL:
        labels = (logits < 0) * 0.75
    elif logits.ndim == 2:
        labels = logits.argmin(dim=-1)
    else:
        labels = logits.argmin(dim=-1).index_fill(1, torch.tensor([1]), IGNORE)
    loss = _run(model, inputs | {"labels": labels}).loss
    expected = _losses(problem, logits, labels)[labels.reshape(-1) != IGNORE].mean()
    if loss is None or not np.isclose(float(loss), float(expected), rtol=1e-4, atol=1e-6):
        raise OnnxLossError(
            f"The loss of {type(model).__name__} is not the usual one for {problem}, so no graph of ours equals it. "
            "Check the problem_type in its config."
        )


def _run(model: Any, inputs: dict[str, torch.Tensor], rounding: Any = None) -> Any:
    try:
        with torch.no_grad(), rounding or contextlib.nullcontext():
            return model(**inputs)
    except Exception as error:  # the model's own code
        raise torch_losses.failure(error, inputs["input_ids"].shape[1]) from error


def _losses(problem: str, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """Of each label of one row, in float64."""
    logits, labels = logits.double(), labels.reshape(-1)
    if problem == ONE_LABEL:
        return functional.cross_entropy(logits.reshape(len(labels), -1), labels, reduction="none")
    loss_of = functional.mse_loss if problem == REGRESSION else functional.binary_cross_entropy_with_logits
    return loss_of(logits.reshape(-1), labels.double(), reduction="none")
