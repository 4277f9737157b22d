"""Read Parquet and Arrow files. A column becomes Python values only when it is asked for.

So a Parquet output can take the other columns as they are, in types that Python lacks.
"""

import dataclasses
import itertools
import json
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from onnxloss.corpus.read.formats import Entries, Fault
from onnxloss.errors import OnnxLossError, first_line, require

ARROW_FILE_START = b"ARROW1\0\0"
ARROW_STREAM_START = b"\xff\xff\xff\xff"  # the form in which `datasets` saves
PARQUET_START = b"PAR1\x15"
_BATCH_ROWS, _BATCH_BYTES = 256, 2**22


class Columns:
    """Consecutive rows of a file."""

    def __init__(self, batch: Any) -> None:
        self.batch = batch  # a pyarrow.RecordBatch
        self.names = dict.fromkeys(batch.schema.names)
        self.bytes_per_row = batch.nbytes // batch.num_rows
        self._values: dict[tuple[str, bool], list[Any]] = {}

    def values(self, name: str, padded: bool = True) -> list[Any]:
        if (name, padded) not in self._values:
            column = self.batch.column(name)
            if _holds_objects(column.type, padded):
                values = [_as_written(value, column.type, padded) for value in _to_python(name, column)]
            else:
                values = _to_python(name, column) if padded else self.values(name)
            self._values[name, padded] = values
        return self._values[name, padded]


@dataclass(frozen=True)
class ArrowRow(Mapping[str, Any]):
    columns: Columns
    index: int
    padded: bool = True

    def without_padding(self) -> "ArrowRow":
        """Every object of a column has all the keys that any has, with nulls. This row's have only their own."""
        return dataclasses.replace(self, padded=False)

    def numbers(self, name: str) -> Any:
        """A list of numbers as an array, with no Python object for each. Anything else as usual."""
        import pyarrow

        items = getattr(self.columns.batch.column(name)[self.index], "values", None)
        is_numbers = isinstance(items, pyarrow.NumericArray | pyarrow.BooleanArray) and not items.null_count
        return items.to_numpy(zero_copy_only=False) if items is not None and is_numbers else self[name]

    def __getitem__(self, name: str) -> Any:
        return self.columns.values(name, self.padded)[self.index]

    def __contains__(self, name: object) -> bool:
        return name in self.columns.names

    def __iter__(self) -> Iterator[str]:
        return iter(self.columns.names)

    def __len__(self) -> int:
        return len(self.columns.names)


def read(stream: Any, is_parquet: bool) -> Entries:
    """These files keep an index at their end, so a stream that cannot seek is copied to a file first."""
    title = "Parquet" if is_parquet else "Arrow"
    require("parquet", f"Reading {title}", "pyarrow")
    import pyarrow

    numbers = itertools.count(1)
    with tempfile.TemporaryFile() as copy:
        if not stream.seekable():
            shutil.copyfileobj(stream, copy)
            copy.seek(0)
            stream = copy
        try:
            for batch in _parquet_batches(stream) if is_parquet else _arrow_batches(stream):
                columns = Columns(batch)
                if len(columns.names) < batch.num_columns:
                    repeated, _ = Counter(batch.schema.names).most_common(1)[0]
                    yield 1, Fault(f"two columns are called {repeated!r}. Rename one", fatal=True)
                for index in range(batch.num_rows):
                    yield next(numbers), ArrowRow(columns, index)
        except (pyarrow.ArrowException, OSError, ValueError) as error:
            yield next(numbers), Fault(f"it is not whole {title} ({first_line(error)})", fatal=True)


def _parquet_batches(stream: Any) -> Iterator[Any]:
    import pyarrow.parquet

    file = pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
    for number in range(file.num_row_groups):
        group = file.metadata.row_group(number)
        batch_size = _rows_in_batch(group.num_rows, group.total_byte_size)
        yield from filter(len, file.iter_batches(batch_size, row_groups=[number], use_threads=False))


def _arrow_batches(stream: Any) -> Iterator[Any]:
    import pyarrow.ipc

    if stream.peek(len(ARROW_FILE_START)).startswith(ARROW_FILE_START):
        file = pyarrow.ipc.open_file(stream)
        stored_batches = map(file.get_batch, range(file.num_record_batches))
    else:
        stored_batches = pyarrow.ipc.open_stream(stream)
    for stored in stored_batches:
        batch_size = _rows_in_batch(stored.num_rows, stored.nbytes)
        for start in range(0, stored.num_rows, batch_size):
            yield stored.slice(start, batch_size)


def _rows_in_batch(row_count: int, byte_count: int) -> int:
    return min(max(_BATCH_BYTES * row_count // max(byte_count, 1), 1), _BATCH_ROWS)


def _is_json(kind: Any) -> bool:
    """`datasets` stores uneven objects so."""
    return getattr(kind, "extension_name", None) == "arrow.json"


def _holds_objects(kind: Any, padded: bool) -> bool:
    """Whether `_as_written` has anything to do."""
    import pyarrow

    if _is_json(kind) or (pyarrow.types.is_struct(kind) and not padded):
        return True
    return any(_holds_objects(kind.field(index).type, padded) for index in range(kind.num_fields))


def _as_written(value: Any, kind: Any, padded: bool) -> Any:
    """With JSON parsed, and perhaps without the nulls of structs. Those inside JSON were meant, and stay."""
    import pyarrow

    if isinstance(value, str) and _is_json(kind):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            return value
    if isinstance(value, dict) and pyarrow.types.is_struct(kind):
        present = (key for key in value if padded or value[key] is not None)
        return {key: _as_written(value[key], kind.field(key).type, padded) for key in present}
    if isinstance(value, list) and pyarrow.types.is_map(kind):
        return value if padded else {key: _as_written(item, kind.item_type, padded) for key, item in value}
    if isinstance(value, list) and kind.num_fields:
        return [_as_written(item, kind.value_type, padded) for item in value]
    return value


def _to_python(name: str, column: Any) -> list[Any]:
    """A time that Python's types cannot hold, such as one with nanoseconds, becomes text."""
    import pyarrow

    try:
        if column.type != pyarrow.time64("ns"):  # which would lose its last three digits
            try:
                return column.to_pylist()
            except (ValueError, OverflowError):
                pass
        return column.cast(pyarrow.string()).to_pylist()
    except (pyarrow.ArrowException, ValueError) as error:
        raise OnnxLossError(
            f"The column {name!r} of type {column.type} cannot be read as text or JSON ({first_line(error)}). "
            "If it is not the text to score, write a .parquet output, which copies it."
        ) from error
