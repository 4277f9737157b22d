"""What a tokenizer or a collator gives, as checked int64 matrices, and the loss of those."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from onnxloss.errors import OnnxLossError
from onnxloss.graph.contract import IGNORE
from onnxloss.notices import Notice, so_far
from onnxloss.runtime.heads import TargetValues
from onnxloss.runtime.question import LOSS, Question
from onnxloss.scoring.request import Request
from onnxloss.store.manifest import CAUSAL, Manifest, ModelFacts

USED_KEYS = ("input_ids", "attention_mask", "labels", "position_ids")
_HARMLESS_KEYS = (
    "offset_mapping",
    "special_tokens_mask",
    "length",
    "overflow_to_sample_mapping",
    "use_cache",
    "return_dict",
)


@dataclass(frozen=True)
class Tensors:
    """The inputs of a causal model.onnx. Each is int64 [batch, sequence]. The other tasks have subclasses."""

    ids: np.ndarray
    mask: np.ndarray
    labels: np.ndarray
    position_ids: np.ndarray | None = None
    holds_documents: bool = False  # a row is several, and a new one starts wherever its positions do not rise by 1
    token_types: np.ndarray | None = None
    problem_type: str | None = None  # of a classifier

    question: ClassVar[Question] = LOSS  # what its requests ask

    @classmethod
    def as_labels(cls, stored: Sequence[Sequence[float]], ids: np.ndarray, problem_type: str | None) -> np.ndarray:
        """Raises ValueError for labels that do not fit these ids."""
        return np.array(stored, np.int64).reshape(ids.shape)

    @property
    def is_real(self) -> np.ndarray:
        """False for padding."""
        return self.mask != 0

    @property
    def counted(self) -> np.ndarray:
        """A label counts when it is not IGNORE, and both its token and the one before it are real."""
        previous_is_real = np.zeros_like(self.is_real)
        previous_is_real[:, 1:] = self.is_real[:, :-1]
        return (self.labels != IGNORE) & self.is_real & previous_is_real

    def requests(self, manifest: Manifest) -> list[Request]:
        """Their targets are the counted labels, row by row."""
        counted = self.counted
        requests = [request for row in range(len(counted)) for request in _requests_of_row(self, row, counted[row])]
        has_own_positions = any(request.position_ids is not None for request in requests)
        if (has_own_positions or len(requests) > len(counted)) and not manifest.capabilities.positions:
            raise OnnxLossError("This model makes its own positions. Leave out position_ids, and give each text a row.")
        return requests

    def losses(self, values: TargetValues) -> np.ndarray:
        """Those of the counted labels, from the answers to its requests."""
        return values["loss"]

    def as_judged(self, losses: np.ndarray) -> np.ndarray:
        """On the scale on which they are held to a tolerance."""
        return losses

    def for_training(self) -> list[np.ndarray]:
        """The inputs of the graph that is trained."""
        return [self.ids, self.mask, self.labels]

    def for_pytorch(self, row: int) -> tuple[np.ndarray | slice, tuple[Any, ...]]:
        """The columns that PyTorch answers for, and what it is asked with: the row's ids and labels, unpadded."""
        is_real = self.is_real[row]
        return is_real, (self.ids[row, is_real], np.where(self.counted, self.labels, IGNORE)[row, is_real])

    def text_around(self, row: int, column: int) -> tuple[np.ndarray, int]:
        """The ids of the text that a label belongs to, and its index among them."""
        is_real = self.is_real[row]
        return self.ids[row, is_real], int(is_real[:column].sum())


class PassedThrough(Tensors):
    """Of a model that gets each row whole, with its padding, as in transformers."""

    @property
    def counted(self) -> np.ndarray:
        return self.labels != IGNORE

    def for_pytorch(self, row: int) -> tuple[slice, tuple[Any, ...]]:
        """PyTorch is asked with the row's keywords."""
        named = {"input_ids": self.ids, "attention_mask": self.mask, "labels": self.labels}
        if self.token_types is not None:
            named["token_type_ids"] = self.token_types
        return slice(None), ({name: values[row : row + 1] for name, values in named.items()},)


@dataclass(frozen=True)
class Loss:
    """The outputs of model.onnx, and the task that gives them their meaning."""

    loss: float
    token_loss: np.ndarray  # [batch, sequence], aligned with the labels; 0 where one does not count
    token_count: int
    sequence_loss: np.ndarray  # [batch]
    sequence_count: np.ndarray  # [batch]
    task: str = CAUSAL
    notices: list[Notice] = field(default_factory=list)

    @classmethod
    def of(cls, tensors: Tensors, losses: np.ndarray, task: str) -> "Loss":
        """`losses` are those of the counted labels, row by row."""
        counted = tensors.counted
        token_loss = np.zeros(counted.shape, np.float32)
        token_loss[counted] = losses
        row_sums, row_counts = token_loss.sum(axis=1, dtype=np.float64), counted.sum(axis=1)
        return cls(
            loss=float(row_sums.sum() / max(row_counts.sum(), 1)),
            token_loss=token_loss,
            token_count=int(row_counts.sum()),
            sequence_loss=(row_sums / np.maximum(row_counts, 1)).astype(np.float32),
            sequence_count=row_counts,
            task=task,
            notices=so_far(),
        )


class Given:
    """A caller's batch. Each value may be a list, ragged lists, a NumPy array or a torch tensor."""

    def __init__(self, batch: Mapping[str, Any]) -> None:
        self.values = {name: value for name, value in batch.items() if value is not None}
        if "input_ids" not in self.values:
            raise OnnxLossError("The batch has no input_ids. Pass what the tokenizer gives, as in loss(**batch).")
        self.ids, self._is_given = to_matrix("input_ids", self.values["input_ids"], fill=0)
        self.mask = self.like_ids("attention_mask", 0) if "attention_mask" in self else self._is_given.astype(np.int64)
        check_range("attention_mask", self.mask, self._is_given, 2, "it holds only 0 and 1")

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def like_ids(self, name: str, fill: int) -> np.ndarray:
        values, is_given = to_matrix(name, self.values[name], fill)
        if name == "position_ids" and values.shape == (1, self.ids.shape[1]):  # one row serves the whole batch
            return np.repeat(values, len(self.ids), axis=0)
        if not np.array_equal(is_given, self._is_given):
            raise OnnxLossError(
                f"{name} has rows of {is_given.sum(1).tolist()[:8]} and input_ids rows of "
                f"{self._is_given.sum(1).tolist()[:8]}. They must match; labels are not shifted."
            )
        return values

    def refuse_other_keys(self, used: Sequence[str], advice: str = "") -> None:
        for name in sorted(self.values.keys() - {*used, *_HARMLESS_KEYS}):
            # A tokenizer gives all zeros for one text.
            if name != "token_type_ids" or to_matrix(name, self.values[name], fill=0)[0].any():
                raise OnnxLossError(f"The loss cannot honour {name}. Leave it out; it takes {', '.join(used)}.{advice}")


def read(batch: Mapping[str, Any], facts: ModelFacts) -> Tensors:
    """For a causal model."""
    given = Given(batch)
    given.refuse_other_keys(USED_KEYS, " For past state, export --with-past and run model.onnx.")
    ids, mask = given.ids, given.mask
    labels = given.like_ids("labels", IGNORE) if "labels" in given else np.where(mask != 0, ids, IGNORE)
    position_ids = given.like_ids("position_ids", 0) if "position_ids" in given else None
    # A collator that packs documents gives position ids and no mask, and transformers knows such rows by that.
    holds_documents = position_ids is not None and "attention_mask" not in given
    tensors = Tensors(ids, mask, labels, position_ids, holds_documents)
    check_vocabulary(tensors, facts, tensors.is_real)
    _check_positions(tensors, facts)
    return tensors


def _requests_of_row(tensors: Tensors, row: int, counted: np.ndarray) -> Iterator[Request]:
    """One for each document. Its last token predicts the next one's first label, unless that is IGNORE."""
    is_real = tensors.mask[row] != 0
    ids, labels = tensors.ids[row, is_real], tensors.labels[row, is_real]
    position_ids = np.arange(len(ids)) if tensors.position_ids is None else tensors.position_ids[row, is_real]
    predicting = np.flatnonzero(counted[is_real]) - 1  # the index of the token before each counted label
    later_starts = np.flatnonzero((np.diff(position_ids) != 1) & tensors.holds_documents) + 1
    for start, stop in itertools.pairwise([0, *later_starts, len(ids)]):
        own = predicting[(start <= predicting) & (predicting < stop)]
        own_position_ids = position_ids[start:stop]
        are_usual = np.array_equal(own_position_ids, np.arange(stop - start))  # only then can it be packed
        yield Request(ids[start:stop], own - start, labels[own + 1], None if are_usual else own_position_ids)


def to_matrix(name: str, value: Any, fill: int) -> tuple[np.ndarray, np.ndarray]:
    """The values padded on the right with `fill`, and which of them were given. A flat list is one row."""
    try:
        items = unwrapped(value)
        items = items if isinstance(items, np.ndarray) else list(items)
        is_nested = len(items) > 0 and np.ndim(items[0]) > 0
        rows = [np.asarray(unwrapped(row)) for row in (items if is_nested else [items])]
    except (TypeError, ValueError) as error:
        raise OnnxLossError(f"{name} must be rows of whole numbers: {error}.") from error
    values = np.full((len(rows), max(row.size for row in rows)), fill, np.int64)
    is_given = np.zeros(values.shape, bool)
    for index, row in enumerate(rows):
        # A mask may be of any type, since people make it of floats and of bools.
        is_whole = row.dtype.kind in "iu" or (name == "attention_mask" and np.isin(row, (0, 1)).all())
        if row.ndim != 1 or (row.size and not is_whole):
            raise OnnxLossError(
                f"{name} must be whole numbers of shape [batch, sequence], and its row {index} is "
                f"{row.dtype} of shape {list(row.shape)}."
            )
        values[index, : len(row)] = row
        is_given[index, : len(row)] = True
    return values, is_given


def unwrapped(value: Any) -> Any:
    """An array or a list, from those or from a tensor on whichever device. NumPy lacks some of PyTorch's floats."""
    if hasattr(value, "is_floating_point") and not value.is_floating_point():
        return value.cpu().numpy()
    is_plain_array = isinstance(value, np.ndarray) and value.dtype != object
    return value.tolist() if hasattr(value, "tolist") and not is_plain_array else value


def check_vocabulary(tensors: Tensors, facts: ModelFacts, is_fed: np.ndarray) -> None:
    rule = f"the vocabulary has {facts.input_vocab_size} ids, from 0"
    check_range("input_ids", tensors.ids, is_fed, facts.input_vocab_size, rule)
    rule = f"the vocabulary has {facts.vocab_size} ids, 0 to {facts.vocab_size - 1}, and -100 ignores a label"
    check_range("labels", tensors.labels, tensors.labels != IGNORE, facts.vocab_size, rule)


def check_width(name: str, values: np.ndarray, facts: ModelFacts) -> None:
    """For a model that is given its padding too."""
    if values.shape[1] > (facts.context_length or values.shape[1]):
        raise OnnxLossError(
            f"{name} has {values.shape[1]:,} columns, and the model has {facts.context_length:,} positions. "
            "Tokenise with truncation, or use shorter texts."
        )


def _check_positions(tensors: Tensors, facts: ModelFacts) -> None:
    is_real = tensors.is_real
    position_limit = facts.context_length or np.iinfo(np.int64).max
    rule = f"the model has {facts.context_length} positions; use .perplexity or .score to window longer text"
    if not tensors.holds_documents:
        check_range("the position", tensors.mask.cumsum(axis=1) - 1, is_real, position_limit, rule)
    if tensors.position_ids is not None:
        check_range("position_ids", tensors.position_ids, is_real, position_limit, rule)


def check_range(name: str, values: np.ndarray, where: np.ndarray, limit: int, rule: str) -> None:
    """Refuse the first value outside 0 <= value < limit."""
    outside = np.argwhere(where & ((values < 0) | (values >= limit)))
    if len(outside):
        row, column = outside[0]
        raise OnnxLossError(f"{name} at row {row}, column {column} is {values[row, column]}, but {rule}.")
