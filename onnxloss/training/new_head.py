"""The classes of a new classifier, from the labels of the rows that it will learn from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from onnxloss.errors import OnnxLossError
from onnxloss.graph.contract import IGNORE
from onnxloss.scoring.rows.examples import Example, as_words
from onnxloss.scoring.tasks import classification, token_classification
from onnxloss.scoring.tasks.classification import labels
from onnxloss.scoring.tasks.classification.problems import ONE_LABEL, REGRESSION, SEVERAL_LABELS

_MOST_CLASSES = 10_000


@dataclass(frozen=True)
class NewHead:
    task: str
    problem_type: str
    names: list[str]

    def __str__(self) -> str:
        return f"{self.task} ({self.problem_type}), with {len(self.names):,} output(s): {', '.join(self.names):.200}"


def for_examples(examples: Sequence[Example]) -> NewHead:
    """Lists of words get a class for each. Else lists are several labels, and numbers with fractions a regression."""
    given = [own for own in (labels.plain(example.label) for example in examples) if not labels.is_missing(own)]
    if not given:
        raise OnnxLossError("No row has a label. Check --label-field.")
    kind, has_lists = examples[0].label_kind, any(isinstance(own, list) for own in given)
    items = [item for own in given for item in (own if isinstance(own, list) else [own]) if not labels.is_missing(item)]
    items = [item for item in items if labels.as_number(item) != IGNORE]
    numbers = [number for number in map(labels.as_number, items) if number is not None]
    are_numbers = bool(numbers) and kind != "name"
    if are_numbers and len(numbers) < len(items):
        odd = next(item for item in items if labels.as_number(item) is None)
        raise OnnxLossError(
            f"Some labels are numbers, and {odd!r:.60} is not. If it marks a missing label, make it blank. To take all "
            "as names, pass --label-kind name."
        )
    if all(as_words(own.content) is not None for own in examples if not labels.is_missing(own.label)):
        return NewHead(token_classification.TASK.name, ONE_LABEL, _classes(items, numbers, are_numbers))

    task, widths = classification.TASK.name, {len(own) if isinstance(own, list) else 1 for own in given}
    outputs = [f"LABEL_{index}" for index in range(max(widths))]
    is_marked = has_lists and are_numbers and len(widths) == 1 and all(0 <= number <= 1 for number in numbers)
    if is_marked and kind != "number":
        return NewHead(task, SEVERAL_LABELS, outputs)
    if are_numbers and any(number % 1 for number in numbers):
        return NewHead(task, REGRESSION, outputs)
    return NewHead(task, SEVERAL_LABELS if has_lists else ONE_LABEL, _classes(items, numbers, are_numbers))


def _classes(items: Sequence[Any], numbers: Sequence[float], are_numbers: bool) -> list[str]:
    """Numbers count from 0. Names are sorted, and those that differ only in letter case or outer spaces are one."""
    if are_numbers:
        if not 0 <= min(numbers) <= max(numbers) < _MOST_CLASSES:
            raise OnnxLossError(
                "The labels are not classes that count from 0. To take them as names, pass --label-kind name."
            )
        names = [f"LABEL_{index}" for index in range(int(max(numbers)) + 1)]
    else:
        names = sorted({labels.folded(item): str(item).strip() for item in reversed(items)}.values())
    if not 2 <= len(names) <= _MOST_CLASSES:
        raise OnnxLossError(
            f"The labels make {len(names):,} class(es), and 2 to {_MOST_CLASSES:,} can be learnt. Check --label-field."
        )
    return names
