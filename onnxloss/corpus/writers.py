"""Write scored records as JSON Lines, CSV, TSV or Parquet."""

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

from onnxloss.corpus import sources
from onnxloss.errors import OnnxLossError, first_line, require

Fields = dict[str, Any]  # one record, by the names of its fields
ReadRecords = Callable[[], Iterable[Fields]]  # a table is read twice: for its columns, then for its contents

FIGURES = ("nll", "tokens", "loss", "perplexity")  # the fields that every scored record gets
_FORMULA_START = re.compile(r"[=+\-@\t\r]")
_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?([eE][+-]?\d+)?")
_PARQUET_GROUP_SIZE = 2048


def format_for(path: Path) -> str:
    """The format that the name of an output stands for. Refuses one that cannot be written."""
    output_format = sources.format_of(path)
    if output_format not in ("jsonl", "csv", "tsv", "parquet") or path.name.lower().endswith(".parquet.gz"):
        raise OnnxLossError(f"Cannot tell how to write {path}. End its name in .jsonl, .csv, .tsv or .parquet.")
    if output_format == "parquet":
        require("parquet", "Writing Parquet", "pyarrow")
    return output_format


def merge(fields: Fields, figures: Fields) -> Fields:
    """The input's fields, then ours. One of theirs with one of our names becomes input_<name>."""
    merged = {}
    for name, value in fields.items():
        if name in figures:
            while name in figures or name in fields:
                name = f"input_{name}"
        merged[name] = value
    return merged | figures


def json_line(record: Fields) -> bytes:
    return (_to_json(record) + "\n").encode(errors="backslashreplace")


def write(path: Path, final_name: Path, read_records: ReadRecords) -> None:
    """Write to `path`, in the format that `final_name` stands for."""
    output_format = format_for(final_name)
    if output_format == "parquet":
        _write_parquet(path, read_records)
        return
    with path.open("wb") as file:
        if final_name.suffix.lower() == ".gz":
            with gzip.GzipFile("", "wb", fileobj=file, mtime=0) as compressed:  # no name or time, so runs compare equal
                _write_text(compressed, output_format, read_records)
        else:
            _write_text(file, output_format, read_records)


def _write_text(file: Any, output_format: str, read_records: ReadRecords) -> None:
    if output_format == "jsonl":
        file.writelines(map(json_line, read_records()))
        return
    with io.TextIOWrapper(file, "utf-8", "backslashreplace", newline="") as text:
        _write_table(text, read_records, separator="," if output_format == "csv" else "\t")


def _write_table(file: IO[str], read_records: ReadRecords, separator: str) -> None:
    names = _field_names(read_records()) or list(FIGURES)
    writer = csv.writer(file, delimiter=separator)
    writer.writerow(map(_to_cell, names))
    for record in read_records():
        writer.writerow(_to_cell(record.get(name)) for name in names)


def _field_names(records: Iterable[Fields]) -> list[str]:
    """Every name that some record has, in the order of first appearance."""
    return list(dict.fromkeys(name for record in records for name in record))


def _to_cell(value: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    if isinstance(value, dict | list | bool):
        return _to_json(value)
    if isinstance(value, bytes):
        value = _to_text(value)
    if isinstance(value, str) and _FORMULA_START.match(value) and not _NUMBER.fullmatch(value):
        return f"'{value}"
    return value


def parquet_schema(records: Iterable[Fields]) -> Any:
    """One schema that holds every record. Fails where a field changes its type."""
    import pyarrow

    schema = pyarrow.schema([])
    try:
        for group in _in_groups(records):
            columns = {name: [record.get(name) for record in group] for name in _field_names(group)}
            schema = pyarrow.unify_schemas([schema, pyarrow.table(columns).schema], promote_options="permissive")
    except (pyarrow.ArrowException, OverflowError, UnicodeError) as error:
        raise OnnxLossError(
            f"The input's fields do not fit one Parquet schema ({first_line(error)}). Write .jsonl instead."
        ) from error
    return schema


def _write_parquet(path: Path, read_records: ReadRecords) -> None:
    import pyarrow
    import pyarrow.parquet

    figure_types = pyarrow.schema([(name, "int64" if name == "tokens" else "float64") for name in FIGURES])
    schema = pyarrow.unify_schemas([parquet_schema(read_records()), figure_types])
    try:
        with pyarrow.parquet.ParquetWriter(path, schema) as writer:
            for group in _in_groups(read_records()):
                writer.write_table(pyarrow.Table.from_pylist(group, schema))
    except pyarrow.ArrowException as error:
        raise OnnxLossError(f"Parquet cannot hold these rows ({first_line(error)}). Write .jsonl.") from error


def _in_groups(records: Iterable[Fields]) -> Iterator[Sequence[Fields]]:
    remaining = iter(records)
    while group := list(itertools.islice(remaining, _PARQUET_GROUP_SIZE)):
        yield group


def _to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=_to_text)


def _to_text(value: Any) -> str:
    """For the types that Parquet has and JSON lacks: bytes, dates, times and decimals."""
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.isoformat() if hasattr(value, "isoformat") else str(value)
