"""What a tokenizer or collator gives, as checked int64 matrices, and the loss of such a batch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxloss.errors import OnnxLossError
from onnxloss.graph.names import IGNORE
from onnxloss.scoring.engine import Engine
from onnxloss.scoring.request import Request
from onnxloss.store.manifest import ModelFacts

_USED = ("input_ids", "attention_mask", "labels", "position_ids")
_HARMLESS = (
    "offset_mapping",
    "special_tokens_mask",
    "length",
    "overflow_to_sample_mapping",
    "use_cache",
    "return_dict",
)


@dataclass(frozen=True)
class Tensors:
    """int64 [batch, sequence] each."""

    ids: np.ndarray
    mask: np.ndarray
    labels: np.ndarray
    positions: np.ndarray | None = None

    @property
    def counted(self) -> np.ndarray:
        """A target counts when it has a label, and both it and the token before it are unmasked."""
        real = self.mask != 0
        return (self.labels != IGNORE) & real & np.pad(real, ((0, 0), (1, 0)))[:, :-1]


@dataclass(frozen=True)
class Loss:
    """The outputs of model.onnx."""

    loss: float
    token_loss: np.ndarray
    token_count: int
    sequence_loss: np.ndarray
    sequence_count: np.ndarray


def read(batch: Mapping[str, Any], facts: ModelFacts, ignore_extras: bool = False) -> Tensors:
    given = {name: value for name, value in batch.items() if value is not None}
    if "input_ids" not in given:
        raise OnnxLossError("The batch has no input_ids. Pass what the tokenizer gives, as in loss(**batch).")
    for name in () if ignore_extras else sorted(given.keys() - {*_USED, *_HARMLESS}):
        if name != "token_type_ids" or _matrix(name, given[name], 0)[0].any():
            raise OnnxLossError(
                f"The loss cannot honour {name}. Leave it out; it takes {', '.join(_USED)}. "
                "For past state, export --with-past and run model.onnx."
            )
    ids, present = _matrix("input_ids", given["input_ids"], 0)

    def like_ids(name: str, fill: int) -> np.ndarray:
        values, shape = _matrix(name, given[name], fill)
        if name == "position_ids" and len(values) == 1 and values.shape[1] == ids.shape[1]:
            return np.repeat(values, len(ids), axis=0)
        if not np.array_equal(shape, present):
            raise OnnxLossError(
                f"{name} has rows of {shape.sum(1).tolist()[:8]} and input_ids rows of "
                f"{present.sum(1).tolist()[:8]}. They must match; labels are not shifted."
            )
        return values

    mask = like_ids("attention_mask", 0) if "attention_mask" in given else present.astype(np.int64)
    labels = like_ids("labels", IGNORE) if "labels" in given else np.where(mask != 0, ids, IGNORE)
    positions = like_ids("position_ids", 0) if "position_ids" in given else None
    _check_range("attention_mask", mask, present, 2, "it holds only 0 and 1")
    real = mask != 0
    vocabulary = f"the vocabulary has {facts.vocab_size} ids, 0 to {facts.vocab_size - 1}"
    _check_range("input_ids", ids, real, facts.input_size, f"the vocabulary has {facts.input_size} ids, from 0")
    _check_range("labels", labels, labels != IGNORE, facts.vocab_size, f"{vocabulary}, and -100 ignores a label")
    limit = f"the model has {facts.context} positions; use .perplexity or .score to window longer text"
    _check_range("the position", mask.cumsum(axis=1) - 1, real, facts.context or 2**62, limit)
    if positions is not None:
        _check_range("position_ids", positions, real, facts.context or 2**62, limit)
    return Tensors(ids, mask, labels, positions)


def loss(engine: Engine, tensors: Tensors) -> Loss:
    counted = tensors.counted
    labels = np.where(counted, tensors.labels, IGNORE)
    requests = []
    for row, real in enumerate(tensors.mask != 0):
        positions = None if tensors.positions is None else tensors.positions[row, real]
        if positions is not None and np.array_equal(positions, np.arange(len(positions))):
            positions = None
        if positions is not None and not engine.runner.manifest.capabilities.positions:
            raise OnnxLossError("This model makes its own positions. Leave out position_ids.")
        requests.append(Request(tensors.ids[row, real], 1, labels[row, real], positions))
    token_loss = np.zeros(counted.shape, np.float32)
    for row, answer in enumerate(engine.answer(requests)):
        token_loss[row, counted[row]] = answer["loss"]
    sums, counts = token_loss.sum(axis=1, dtype=np.float64), counted.sum(axis=1)
    means = (sums / np.maximum(counts, 1)).astype(np.float32)
    return Loss(float(sums.sum() / max(counts.sum(), 1)), token_loss, int(counts.sum()), means, counts)


def _matrix(name: str, value: Any, fill: int) -> tuple[np.ndarray, np.ndarray]:
    """The values padded on the right with `fill`, and which of them were given."""
    try:
        items = value.tolist() if hasattr(value, "tolist") else list(value)
        nested = len(items) > 0 and np.ndim(items[0]) > 0
        rows = [np.asarray(r.tolist() if hasattr(r, "tolist") else r) for r in (items if nested else [items])]
    except (TypeError, ValueError) as error:
        raise OnnxLossError(f"{name} must be rows of whole numbers: {error}.") from error
    values = np.full((len(rows), max(row.size for row in rows)), fill, np.int64)
    present = np.zeros(values.shape, bool)
    for index, row in enumerate(rows):
        whole = row.dtype.kind in "iu" or (name == "attention_mask" and np.isin(row, (0, 1)).all())
        if row.ndim != 1 or (row.size and not whole):
            raise OnnxLossError(
                f"{name} must be whole numbers of shape [batch, sequence], and its row {index} is "
                f"{row.dtype} of shape {list(row.shape)}."
            )
        values[index, : len(row)], present[index, : len(row)] = row, True
    return values, present


def _check_range(name: str, values: np.ndarray, where: np.ndarray, limit: int, rule: str) -> None:
    for row, column in np.argwhere(where & ((values < 0) | (values >= limit)))[:1]:
        raise OnnxLossError(f"{name} at row {row}, column {column} is {values[row, column]}, but {rule}.")
