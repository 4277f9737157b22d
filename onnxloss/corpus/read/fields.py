"""The fields of one record: find one by its name, measure them, and make room among them for ours."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from onnxloss.corpus.read.arrow_format import ArrowRow

Fields = Mapping[str, Any]
MISSING = object()
_BYTES_OF_A_VALUE = 32  # about what Python takes for a number, or for a text besides its characters
_DEEPEST_LISTED = 3


def find(fields: Fields, name: str) -> Any:
    """The field of that name. Failing that, `a.b` is the field b of a, and `a.0` the first item of a. Else MISSING."""
    if name in fields:
        return fields[name]
    value: Any = fields
    for step in name.split("."):
        if isinstance(value, Mapping) and step in value:
            value = value[step]
        elif isinstance(value, list) and step.isdecimal() and int(step) < len(value):
            value = value[int(step)]
        else:
            return MISSING
    return value


def names_for_find(fields: Fields, depth: int = _DEEPEST_LISTED) -> Iterator[str]:
    """What a user can pick from, with nested fields as `a.b`."""
    for name, value in fields.items():
        inner = {"0": value[0]} if isinstance(value, list) and value and isinstance(value[0], dict) else value
        if isinstance(inner, dict) and inner and depth:
            yield from (f"{name}.{inner_name}" for inner_name in names_for_find(inner, depth - 1))
        else:
            yield name


def size_in_memory(fields: Fields) -> int:
    """Roughly, in bytes."""
    if isinstance(fields, ArrowRow):
        return fields.columns.bytes_per_row
    size, waiting = 0, list(fields.values())
    while waiting:
        value = waiting.pop()
        size += _BYTES_OF_A_VALUE
        if isinstance(value, str):
            size += len(value)
        elif isinstance(value, np.ndarray):
            size += value.nbytes
        elif isinstance(value, dict | list):
            waiting += value.values() if isinstance(value, dict) else value
    return size


def output_names(input_names: Collection[str], our_names: Collection[str]) -> list[str]:
    """The input's names, where one that is also ours becomes input_<name>."""
    names = []
    for name in input_names:
        if name in our_names:
            while name in our_names or name in input_names:
                name = f"input_{name}"
        names.append(name)
    return names


def merge(fields: Fields, figures: Fields) -> dict[str, Any]:
    """The input's fields, then ours."""
    return dict(zip(output_names(fields, figures), fields.values(), strict=True)) | dict(figures)
