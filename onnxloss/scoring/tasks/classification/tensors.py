"""What a collator gives for a classifier."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnxloss.errors import OnnxLossError
from onnxloss.graph.contract import IGNORE
from onnxloss.runtime.heads import TargetValues
from onnxloss.runtime.question import LOG_PROBS
from onnxloss.scoring import tensors
from onnxloss.scoring.request import Request
from onnxloss.scoring.tasks.classification import problems, requests
from onnxloss.scoring.tasks.classification.problems import ONE_LABEL, REGRESSION
from onnxloss.store.manifest import Manifest, ModelFacts

KEYS = ("input_ids", "attention_mask", "labels", "token_type_ids", "position_ids")


class Labels(tensors.PassedThrough):
    """Its labels are [batch, any]: problems.py's for each text, or a class for each token."""

    question = LOG_PROBS

    @property
    def counted(self) -> np.ndarray:
        return (self.labels != IGNORE) | (self.problem_type != ONE_LABEL)

    def positions(self, row: int) -> np.ndarray | None:
        """The columns to classify, or None for the whole row."""
        raise NotImplementedError

    def requests(self, manifest: Manifest) -> list[Request]:
        facts = manifest.model
        if self.problem_type != facts.problem_type:
            raise OnnxLossError(f"These labels are for {self.problem_type}, and the model for {facts.problem_type}.")
        return [self._request(row, manifest) for row in np.flatnonzero(self.counted.any(axis=1)).tolist()]

    def losses(self, values: TargetValues) -> np.ndarray:
        logits = problems.logits_of(values)
        labels = self.labels[self.counted].reshape(len(logits), -1)
        return problems.losses(self.problem_type, logits, labels).ravel()

    def as_judged(self, losses: np.ndarray) -> np.ndarray:
        """The error in a square grows with the label's distance, and that in its root does not."""
        return np.sqrt(losses) if self.problem_type == REGRESSION else losses

    def for_training(self) -> list[np.ndarray]:
        return [self.ids, self.mask, self._labels_as_fed(), *([] if self.token_types is None else [self.token_types])]

    def text_around(self, row: int, column: int) -> tuple[np.ndarray, int]:
        return self.ids[row], column

    def _labels_as_fed(self) -> np.ndarray:
        return self.labels

    def _request(self, row: int, manifest: Manifest) -> Request:
        facts, positions, is_real = manifest.model, self.positions(row), self.is_real[row]
        if facts.is_causal:
            own_positions = None if positions is None else is_real.cumsum()[positions] - 1
            return requests.for_row(self.ids[row, is_real], own_positions, facts)
        # Where padding on the right makes no difference, the runner drops it, and adds its own.
        last = max(np.flatnonzero(is_real).max(initial=0), 0 if positions is None else positions[-1])
        is_whole = manifest.capabilities.whole_rows or not is_real.any()
        own = (row, slice(None if is_whole else last + 1))
        types = None if self.token_types is None else self.token_types[own]
        return requests.for_row(self.ids[own], positions, facts, types, self.mask[own])


class TextLabels(Labels):
    @classmethod
    def as_labels(cls, stored: Sequence[Sequence[float]], ids: np.ndarray, problem_type: str | None) -> np.ndarray:
        return np.array(stored, np.int64 if problem_type == ONE_LABEL else np.float64).reshape(len(ids), -1)

    def positions(self, row: int) -> None:
        return None

    def text_around(self, row: int, column: int) -> tuple[np.ndarray, int]:
        return self.ids[row, self.is_real[row]], 0

    def _labels_as_fed(self) -> np.ndarray:
        labels = self.labels if self.problem_type == ONE_LABEL else self.labels.astype(np.float32)
        return labels[:, 0] if takes_a_vector(self.problem_type, labels.shape[1]) else labels


def takes_a_vector(problem_type: str | None, class_count: int) -> bool:
    """Whether model.onnx's labels are [batch], and not [batch, classes]."""
    return problem_type == ONE_LABEL or (problem_type == REGRESSION and class_count == 1)


def read(batch: Mapping[str, Any], facts: ModelFacts) -> TextLabels:
    given, token_types = read_inputs(batch, facts)
    labels = _text_labels(given.values["labels"], len(given.ids), facts)
    if facts.is_causal and not given.mask.any(axis=1).all():
        raise OnnxLossError("A row is all padding, so it has no last token to classify it by. Leave it out.")
    return TextLabels(given.ids, given.mask, labels, token_types=token_types, problem_type=facts.problem_type)


def read_inputs(batch: Mapping[str, Any], facts: ModelFacts) -> tuple[tensors.Given, np.ndarray | None]:
    """All but the labels. A model with several token types always gets them."""
    given = tensors.Given(batch)
    has_types = facts.token_types > 1
    given.refuse_other_keys(["input_ids", "attention_mask", "labels", *(["token_type_ids"] if has_types else [])])
    if "labels" not in given:
        raise OnnxLossError("A classifier's loss needs labels. For its predictions alone, use `.score`.")
    is_fed = given.mask != 0 if facts.is_causal else np.ones(given.ids.shape, bool)
    size = facts.input_vocab_size
    tensors.check_range("input_ids", given.ids, is_fed, size, f"the vocabulary has {size} ids, from 0")
    tensors.check_width("input_ids", given.ids[:, : is_fed.sum(axis=1).max()], facts)
    if not has_types:
        return given, None
    types = given.like_ids("token_type_ids", 0) if "token_type_ids" in given else np.zeros_like(given.ids)
    rule = f"the model has {facts.token_types} token types, from 0"
    tensors.check_range("token_type_ids", types, is_fed, facts.token_types, rule)
    return given, types


def check_classes(labels: np.ndarray, facts: ModelFacts) -> None:
    rule = f"the model has {facts.vocab_size} classes, from 0, and -100 ignores a label"
    tensors.check_range("labels", labels, labels != IGNORE, facts.vocab_size, rule)


def _text_labels(given: Any, row_count: int, facts: ModelFacts) -> np.ndarray:
    is_a_class = facts.problem_type == ONE_LABEL
    shape = (row_count, 1 if is_a_class else facts.vocab_size)
    wanted = f"For {facts.problem_type}, labels must be {'whole ' * is_a_class}numbers of shape {list(shape)}"
    try:
        labels = np.asarray(tensors.unwrapped(given))
    except (TypeError, ValueError) as error:
        raise OnnxLossError(f"{wanted}. Their rows differ in length.") from error
    fits = labels.shape == shape or (1 in shape and labels.ndim <= 1 and labels.size == np.prod(shape))
    if not fits or labels.dtype.kind not in ("iu" if is_a_class else "iufb") or not np.isfinite(labels).all():
        raise OnnxLossError(f"{wanted}, and finite. They are {labels.dtype} of shape {list(labels.shape)}.")
    labels = labels.reshape(shape).astype(np.int64 if is_a_class else np.float64)
    if is_a_class:
        check_classes(labels, facts)
    return labels
