"""Keep unpacked codes in one nameless file, so that only one matrix is in memory at a time."""

import dataclasses
import tempfile
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from onnxloss.graph.precision.quantised.coded import Coded, Rows
from onnxloss.store import cache, staging

_ALIGNMENT = 64


class _Place(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype


def on_disk(matrices: Iterable[tuple[str, Rows]]) -> dict[str, Rows]:
    """Each has one source."""
    try:
        with tempfile.TemporaryFile(dir=cache.scratch()) as file:

            def written(value: Any) -> Any:
                if not isinstance(value, np.ndarray):
                    return value
                file.write(bytes(-file.tell() % _ALIGNMENT))
                place = _Place(file.tell(), value.shape, value.dtype)
                file.write(np.ascontiguousarray(value).data)
                return place

            fields, shells = {}, {}
            for name, rows in matrices:
                fields[name] = {key: written(value) for key, value in vars(rows.sources[0]).items()}
                shells[name] = dataclasses.replace(rows, sources=())
            file.write(bytes(1))  # an empty file cannot be mapped
            file.flush()
            mapped = np.memmap(file, np.uint8, mode="r")
    except OSError as error:
        raise staging.cannot_write(cache.root(), error) from error

    def read(value: Any) -> Any:
        return np.ndarray(value.shape, value.dtype, mapped, value.offset) if isinstance(value, _Place) else value

    sources = {name: Coded(**{key: read(value) for key, value in own.items()}) for name, own in fields.items()}
    return {name: dataclasses.replace(shell, sources=(sources[name],)) for name, shell in shells.items()}
