"""transformers' three `problem_type`s. Logits are float64 [units, classes], where a unit is a text or a word.

| Problem        | Labels                    | The loss of each label               |
| One label      | int [units, 1]            | -log softmax(logits)[label]          |
| Several labels | 0 to 1, [units, classes]  | log(1 + exp(logit)) - label * logit  |
| Regression     | float [units, classes]    | (logit - label) ^ 2                  |
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxloss.runtime.heads import TargetValues

ONE_LABEL, SEVERAL_LABELS, REGRESSION = "single_label_classification", "multi_label_classification", "regression"


def logits_of(values: TargetValues) -> np.ndarray:
    """From the head's `LOG_PROBS`."""
    return values["log_probs"].astype(np.float64) + values["log_total"][:, None]


def losses(problem_type: str | None, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """In the shape of the labels."""
    if problem_type == ONE_LABEL:
        return 0 - np.take_along_axis(_log_softmax(logits), labels, axis=1)
    return np.square(logits - labels) if problem_type == REGRESSION else np.logaddexp(0, logits) - labels * logits


def log_probabilities(problem_type: str | None, logits: np.ndarray) -> np.ndarray:
    """[units, choices, outcomes]: one choice among the classes, or a yes or no for each."""
    if problem_type == ONE_LABEL:
        return _log_softmax(logits)[:, None]
    return _log_softmax(np.stack([logits, np.zeros_like(logits)], axis=-1))


def probabilities(problem_type: str | None, logits: np.ndarray) -> np.ndarray:
    """Of each class."""
    found = np.exp(log_probabilities(problem_type, logits))
    return found[:, 0] if problem_type == ONE_LABEL else found[..., 0]


def decisions(problem_type: str | None, logits: np.ndarray) -> np.ndarray:
    """In the shape of the labels. One of several labels is given where its probability is above a half."""
    return logits.argmax(axis=1, keepdims=True) if problem_type == ONE_LABEL else logits > 0


def prediction(problem_type: str | None, logits: np.ndarray, names: Sequence[str]) -> Any:
    """For the logits of one unit: a name, a list of names, a number, or a list of numbers."""
    if problem_type == ONE_LABEL:
        return names[int(logits.argmax())]
    if problem_type == SEVERAL_LABELS:
        return [names[index] for index in np.flatnonzero(logits > 0).tolist()]
    return logits.item() if len(logits) == 1 else logits.tolist()


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)
