"""Write scored records as Parquet, in the input's schema plus our columns.

The columns of a Parquet or Arrow input are copied as they are. Those of any other input get types from their values.
"""

import io
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.json
import pyarrow.parquet

from onnxloss import grouping
from onnxloss.corpus.figures import ScoredRecord
from onnxloss.corpus.read import fields
from onnxloss.corpus.read.arrow_format import ArrowRow, Columns
from onnxloss.corpus.read.fields import Fields
from onnxloss.corpus.spec import LISTS, NOTICES, ScoreSpec
from onnxloss.errors import OnnxLossError, first_line
from onnxloss.scoring.rows.arrays import Column

_PYTHON_GROUP_BYTES = 2**22  # of records that are converted together
_ROW_GROUP_BYTES = 2**24
_TEXT_FIGURES = ("token", "word", "task", "kind", "message")
_WHOLE_FIGURES = ("tokens", "id", "start", "end", "rank", "row", "index", "best")


def input_schema(records: Iterable[Fields]) -> Any:
    """One schema that holds every record. Numbers of two types get the wider; any other change of type fails."""
    schemas: list[Any] = []
    try:
        for columns, run in itertools.groupby(records, key=_arrow_columns):
            if columns is not None:
                found = [columns.batch.schema]
            else:
                found = list(map(_inferred_schema, grouping.by_size(run, fields.size_in_memory, _PYTHON_GROUP_BYTES)))
            schemas += [schema for schema in found if schema not in schemas[-1:]]
        if len(schemas) == 1:
            return schemas[0]
        unified = pyarrow.unify_schemas(schemas or [pyarrow.schema([])], promote_options="permissive")
        return pyarrow.schema([field.with_nullable(True) for field in unified])  # some records may lack it
    except (pyarrow.ArrowException, OverflowError, UnicodeError) as error:
        raise OnnxLossError(
            f"The input's fields do not fit one Parquet schema ({first_line(error)}). Write .jsonl instead."
        ) from error


def write(
    path: Path | io.BytesIO, records: Iterable[ScoredRecord], has_notices: bool, theirs: Any, spec: ScoreSpec
) -> None:
    """`theirs` is the `input_schema` of all the records, those that were filtered out included."""
    ours = pyarrow.schema(field for field in _our_schema(spec) if has_notices or field.name != NOTICES)
    names = fields.output_names(theirs.names, spec.added_fields)
    renamed = [field.with_name(name) for field, name in zip(theirs, names, strict=True)]
    # pandas and `datasets` keep notes on the columns there, by name.
    schema = pyarrow.schema([*renamed, *ours], theirs.metadata if names == theirs.names else None)
    try:
        with pyarrow.parquet.ParquetWriter(path, schema, **_encodings(schema, spec)) as writer:
            tables = (
                pyarrow.Table.from_arrays([*_their_columns(group, theirs), *_our_columns(group, ours)], schema=schema)
                for group in _record_groups(records)
            )
            for row_group in grouping.by_size(tables, lambda table: table.nbytes, _ROW_GROUP_BYTES):
                writer.write_table(pyarrow.concat_tables(row_group))
    except pyarrow.ArrowException as error:
        raise OnnxLossError(f"Parquet cannot hold these rows ({first_line(error)}). Write .jsonl.") from error


def try_schema(theirs: Any, spec: ScoreSpec) -> None:
    """Parquet lacks a few of Arrow's types, and pyarrow writes fields that are nested deeper than it will read."""
    write(file := io.BytesIO(), [], True, theirs, spec)
    try:
        pyarrow.parquet.read_schema(file)
    except (pyarrow.ArrowException, OSError) as error:
        raise OnnxLossError(
            f"pyarrow could not read these rows back from Parquet ({first_line(error)}). "
            "If a field is nested that deep, write .jsonl."
        ) from error


def _our_schema(spec: ScoreSpec) -> Any:
    fields_of_items = {**spec.lists, "top": ["token", "id", "logprob"], NOTICES: ["kind", "message", "amount"]}
    lists_of_numbers = {"choice_nll": "nll", "choice_tokens": "tokens"}

    def type_of(name: str) -> Any:
        if name in fields_of_items:
            return pyarrow.list_(pyarrow.struct([(inner, type_of(inner)) for inner in fields_of_items[name]]))
        if name in lists_of_numbers:
            return pyarrow.list_(type_of(lists_of_numbers[name]))
        if name in _TEXT_FIGURES:
            return pyarrow.string()
        return pyarrow.int64() if name in _WHOLE_FIGURES else pyarrow.float64()

    declared = {name: _list_type(column) for name, column in spec.arrays.items()}
    declared |= {name: _arrow_type(kind) for name, kind in spec.totals.items()}
    return pyarrow.schema([(name, declared[name] if name in declared else type_of(name)) for name in spec.added_fields])


def _arrow_type(kind: Any) -> Any:
    """For one of some `FieldTypes`."""
    if isinstance(kind, list):
        return pyarrow.list_(_arrow_type(kind[0]))
    if isinstance(kind, dict):
        return pyarrow.struct([(name, _arrow_type(own)) for name, own in kind.items()])
    return {str: pyarrow.string(), int: pyarrow.int64(), float: pyarrow.float64(), bool: pyarrow.bool_()}[kind]


def _list_type(column: Column) -> Any:
    number = pyarrow.from_numpy_dtype(column.dtype)
    return pyarrow.list_(number if column.width is None else pyarrow.list_(number, column.width))


def _encodings(schema: Any, spec: ScoreSpec) -> dict[str, Any]:
    """Floats shrink only when their first bytes are stored together, then their second ones, and so on."""
    if not spec.arrays:
        return {}
    pyarrow.parquet.write_table(schema.empty_table(), file := io.BytesIO())
    leaves = [column.path for column in pyarrow.parquet.ParquetFile(file).schema]
    floats = tuple(f"{name}.list." for name, column in spec.arrays.items() if column.dtype is np.float32)
    return {
        "compression": "zstd",
        "use_byte_stream_split": [leaf for leaf in leaves if leaf.startswith(floats)],
        "use_dictionary": [leaf for leaf in leaves if not leaf.startswith(floats)],
    }


def _inferred_schema(records: Sequence[Fields]) -> Any:
    names = dict.fromkeys(name for record in records for name in record)
    return pyarrow.table({name: [record.get(name) for record in records] for name in names}).schema


def _record_groups(records: Iterable[ScoredRecord]) -> Iterator[list[ScoredRecord]]:
    """Each is part of one Arrow batch, or holds only Python values."""

    def size(record: ScoredRecord) -> int:
        return fields.size_in_memory(record.fields) + fields.size_in_memory(record.figures)

    for _, run in itertools.groupby(records, key=lambda record: _arrow_columns(record.fields)):
        yield from grouping.by_size(run, size, _PYTHON_GROUP_BYTES)


def _their_columns(records: Sequence[ScoredRecord], schema: Any) -> list[Any]:
    arrow_rows = [record.fields for record in records if isinstance(record.fields, ArrowRow)]
    if not arrow_rows:
        return pyarrow.Table.from_pylist([record.fields for record in records], schema).columns
    # `take` lacks some types. This copies too, so the rows that were filtered out are not held.
    batch = pyarrow.concat_batches([row.columns.batch.slice(row.index, 1) for row in arrow_rows])
    present = arrow_rows[0].columns.names
    return [
        batch.column(field.name).cast(field.type) if field.name in present else pyarrow.nulls(len(batch), field.type)
        for field in schema
    ]


def _our_columns(records: Sequence[ScoredRecord], schema: Any) -> list[Any]:
    columns = []
    for field in schema:
        values = [record.figures.get(field.name, []) for record in records]  # only the notices can be missing
        if isinstance(values[0], np.ndarray):
            columns.append(_join_arrays(values, field.type))
        else:
            columns.append(_parse_lists(values, field) if field.name in LISTS else pyarrow.array(values, field.type))
    return columns


def _join_arrays(arrays: Sequence[np.ndarray], kind: Any) -> Any:
    joined = np.concatenate(arrays)
    items = pyarrow.array(joined.reshape(-1))
    if joined.ndim == 2:
        items = pyarrow.FixedSizeListArray.from_arrays(items, joined.shape[1])
    return pyarrow.ListArray.from_arrays(np.cumsum([0, *map(len, arrays)], dtype=np.int32), items, kind)


def _parse_lists(json_texts: Sequence[str], field: Any) -> Any:
    lines = "".join(f'{{"{field.name}": {text}}}\n' for text in json_texts).encode()
    reading = pyarrow.json.ReadOptions(use_threads=False, block_size=len(lines) + 1)
    parsing = pyarrow.json.ParseOptions(explicit_schema=pyarrow.schema([field]))
    return pyarrow.json.read_json(io.BytesIO(lines), reading, parsing).column(0)


def _arrow_columns(record: Fields) -> Columns | None:
    return record.columns if isinstance(record, ArrowRow) else None
