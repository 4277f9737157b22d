"""Scored rows as JSON Lines, CSV or Parquet."""

import base64
import csv
import gzip
import io
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from onnxloss.corpus import files
from onnxloss.errors import OnnxLossError, first_line, require

Record = dict[str, Any]
Records = Callable[[], Iterable[Record]]  # called once for the columns and once for the rows

FIGURES = ("nll", "tokens", "loss", "perplexity")
_FORMULA = re.compile(r"[=+\-@\t\r]")
_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?([eE][+-]?\d+)?")
_PARQUET_ROWS = 2048


def format_for(path: Path) -> str:
    kind = files.format_of(path)
    if kind not in ("jsonl", "csv", "tsv", "parquet") or path.name.lower().endswith(".parquet.gz"):
        raise OnnxLossError(f"Cannot tell how to write {path}. End its name in .jsonl, .csv, .tsv or .parquet.")
    if kind == "parquet":
        require("parquet", "Writing Parquet", "pyarrow")
    return kind


def merge(fields: Record, figures: Record) -> Record:
    """The input's fields, then ours. One of theirs with one of our names becomes input_<name>."""
    merged = {}
    for name, value in fields.items():
        if name in figures:
            while name in figures or name in fields:
                name = f"input_{name}"
        merged[name] = value
    return merged | figures


def json_line(record: Record) -> bytes:
    return (_json(record) + "\n").encode(errors="backslashreplace")


def write(path: Path, name: Path, records: Records) -> None:
    """Write to `path` in the format that `name` stands for."""
    kind = format_for(name)
    if kind == "parquet":
        _write_parquet(path, records)
        return
    with path.open("wb") as raw:
        zipped = name.suffix.lower() == ".gz"
        with gzip.GzipFile("", "wb", fileobj=raw, mtime=0) if zipped else raw as file:
            if kind == "jsonl":
                file.writelines(map(json_line, records()))
            else:
                with io.TextIOWrapper(file, "utf-8", "backslashreplace", newline="") as text:
                    _write_table(text, records, "," if kind == "csv" else "\t")


def _write_table(file: IO[str], records: Records, separator: str) -> None:
    names = list(dict.fromkeys(name for record in records() for name in record)) or list(FIGURES)
    writer = csv.writer(file, delimiter=separator)
    writer.writerow(map(_cell, names))
    writer.writerows([_cell(record.get(name)) for name in names] for record in records())


def _cell(value: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    if isinstance(value, dict | list | bool):
        return _json(value)
    if isinstance(value, bytes):
        value = _plain(value)
    if isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value):
        return f"'{value}"
    return value


def parquet_schema(records: Iterable[Record]) -> Any:
    """One schema that holds every record. Fails where a field changes its type."""
    import pyarrow

    schema = pyarrow.schema([])
    try:
        for group in _groups(records):
            names = dict.fromkeys(name for record in group for name in record)
            found = pyarrow.table({name: [record.get(name) for record in group] for name in names}).schema
            schema = pyarrow.unify_schemas([schema, found], promote_options="permissive")
    except (pyarrow.ArrowException, OverflowError, UnicodeError) as error:
        raise OnnxLossError(
            f"The input's fields do not fit one Parquet schema ({first_line(error)}). Write .jsonl instead."
        ) from error
    return schema


def _write_parquet(path: Path, records: Records) -> None:
    import pyarrow
    import pyarrow.parquet

    ours = pyarrow.schema([(name, "int64" if name == "tokens" else "float64") for name in FIGURES])
    schema = pyarrow.unify_schemas([parquet_schema(records()), ours])
    try:
        with pyarrow.parquet.ParquetWriter(path, schema) as writer:
            for group in _groups(records()):
                writer.write_table(pyarrow.Table.from_pylist(group, schema))
    except pyarrow.ArrowException as error:
        raise OnnxLossError(f"Parquet cannot hold these rows ({first_line(error)}). Write .jsonl.") from error


def _groups(records: Iterable[Record]) -> Iterator[Sequence[Record]]:
    remaining = iter(records)
    while group := list(itertools.islice(remaining, _PARQUET_ROWS)):
        yield group


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=_plain)


def _plain(value: Any) -> str:
    """Parquet's types that JSON lacks."""
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.isoformat() if hasattr(value, "isoformat") else str(value)
