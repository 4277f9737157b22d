"""Read a row's right answer. A table's cell is text, so "1" and 1 are the same label, as are "[0, 1]" and [0, 1].

Where a label could mean two things, the row is bad, and --label-kind settles it.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxloss.errors import BadRowError
from onnxloss.graph.contract import IGNORE
from onnxloss.scoring.rows.examples import from_cell
from onnxloss.scoring.tasks.classification.problems import ONE_LABEL, REGRESSION
from onnxloss.store.manifest import ModelFacts

_MOST_LISTED = 30


def of_text(given: Any, kind: str | None, facts: ModelFacts) -> np.ndarray | None:
    """[1, any], as problems.py takes them. None for a row that has no label."""
    value, names = plain(given), facts.labels
    if is_missing(value):
        return None
    if facts.problem_type == ONE_LABEL:
        index = class_of(given if isinstance(given, str) and given in names else value, kind, names)
        return None if index == IGNORE else np.array([[index]])
    listed = value if isinstance(value, list) else [value]
    if facts.problem_type == REGRESSION:
        return np.array([_numbers(listed, len(names))])
    if as_number(value) == IGNORE:
        return None
    if isinstance(value, str) and value not in names:
        listed = value.split(",")
    return np.array([_shares(listed, kind, names)], np.float64)


def plain(given: Any) -> Any:
    """NumPy's values as Python's, and any kind of list as a list."""
    if isinstance(given, tuple | set | frozenset):
        return list(given)
    return from_cell(given.tolist() if hasattr(given, "tolist") else given)


def is_missing(value: Any) -> bool:
    """<NA> is how pandas prints its own missing value."""
    is_blank = str(value).strip() in ("", "<NA>")
    return value is None or is_blank or (isinstance(value, float) and math.isnan(value))


def class_of(value: Any, kind: str | None, names: Sequence[str]) -> int:
    """Or IGNORE."""
    number = as_number(value)
    by_number = int(number) if number is not None and number % 1 == 0 and 0 <= number < len(names) else None
    by_name = _by_name(tuple(names)).get(value if value in names else folded(value)) if _is_scalar(value) else None
    if number == IGNORE and by_name is None:
        return IGNORE
    readings = {"name": {by_name}, "number": {by_number}}.get(kind or "", {by_name, by_number}) - {None}
    if not readings:
        known = ", ".join(f"{index} ({name})" for index, name in enumerate(names[:_MOST_LISTED]))
        more = f", and {len(names) - _MOST_LISTED:,} more" if len(names) > _MOST_LISTED else ""
        raise BadRowError(f"the label {value!r:.60} is unknown. The model's are {known}{more}")
    if len(readings) > 1 or (kind is None and by_number is not None and _names_are_other_numbers(tuple(names))):
        raise BadRowError(
            f"the label {value!r} could be a class's name or its number, since class 0 is called {names[0]!r}. "
            "Pass --label-kind name, or --label-kind number"
        )
    (index,) = readings
    assert index is not None
    return index


def as_number(value: Any) -> float | None:
    if isinstance(value, str) and value.strip().lower() in ("true", "false"):
        return float(value.strip().lower() == "true")
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None


def _shares(listed: list[Any], kind: str | None, names: Sequence[str]) -> list[float]:
    """A number from 0 to 1 for each class, from such numbers or from a list of the classes that apply."""
    numbers = [as_number(item) for item in listed]
    is_vector = len(listed) == len(names) and all(number is not None and 0 <= number <= 1 for number in numbers)
    if kind == "vector" and not is_vector:
        raise BadRowError(f"the label {listed!r:.60} is not a number from 0 to 1 for each of the {len(names)} classes")
    if kind is None and is_vector and len(names) == 2 and set(map(str, listed)) == {"0", "1"}:
        raise BadRowError(
            f"the label {listed} could list both classes, or mark one. Pass --label-kind number, or --label-kind vector"
        )
    if is_vector and kind in (None, "vector"):
        return [number or 0 for number in numbers]
    classes = {class_of(item, kind, names) for item in listed}
    if (kind is None and len(classes) < len(listed) and None not in numbers) or IGNORE in classes:
        raise BadRowError(f"the label {listed!r:.60} neither lists classes once each, nor marks each of {len(names)}")
    return [float(index in classes) for index in range(len(names))]


def _numbers(listed: list[Any], count: int) -> list[float]:
    numbers = [number for number in map(as_number, listed) if number is not None]
    if not len(numbers) == len(listed) == count:
        raise BadRowError(f"the label {listed if count > 1 else listed[:1]!r:.60} is not {count} number(s)")
    return numbers


def _is_scalar(value: Any) -> bool:
    return isinstance(value, str | int | float)


def folded(value: Any) -> str:
    """Without its letter case and outer spaces, and a whole number without its decimals."""
    number = None if str(value).strip().lower() in ("true", "false") else as_number(value)
    return str(int(number)) if number is not None and number % 1 == 0 else str(value).strip().casefold()


@functools.lru_cache(maxsize=8)
def _by_name(names: tuple[str, ...]) -> dict[str, int | None]:
    """Each name as it is, and folded unless that makes two alike."""
    found: dict[str, int | None] = {}
    for index, name in enumerate(names):
        found[folded(name)] = None if folded(name) in found else index
    return found | {name: index for index, name in enumerate(names)}


@functools.lru_cache(maxsize=8)
def _names_are_other_numbers(names: tuple[str, ...]) -> bool:
    """As with one to five stars."""
    return all(folded(name).lstrip("-").isdigit() for name in names) and any(
        folded(name) != str(index) for index, name in enumerate(names)
    )
