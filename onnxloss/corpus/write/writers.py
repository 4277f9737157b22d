"""Write scored records as JSON Lines, JSON, CSV or TSV, and choose the format by the output's name."""

import contextlib
import csv
import io
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from onnxloss import strict_json
from onnxloss.corpus.figures import ScoredRecord
from onnxloss.corpus.read import fields, sources
from onnxloss.corpus.spec import NOTICES
from onnxloss.errors import OnnxLossError, require

ReadRecords = Callable[[], Iterable[ScoredRecord]]  # a table is read twice: for its columns, then for its contents

_FORMULA_START = re.compile(r"[=+\-@\t\r]")
_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?([eE][+-]?\d+)?")


def format_for(path: Path) -> str:
    """The format that the name of an output stands for. Refuses one that cannot be written."""
    output_format = sources.format_of(path)
    if output_format == "parquet" and sources.compression_of(path) is None:
        require("parquet", "Writing Parquet", "pyarrow")
    elif output_format not in ("jsonl", "csv", "tsv"):
        raise OnnxLossError(
            f"Cannot tell how to write {path}. End its name in .jsonl, .csv, .tsv or .parquet, or in / for a folder."
        )
    return output_format


def write_json_line(file: IO[bytes], record: ScoredRecord) -> None:
    file.writelines(record.json_parts())
    file.write(b"\n")


def write_text(
    path: Path,
    read_records: ReadRecords,
    has_notices: bool,
    output_format: str,
    empty_header: Sequence[str],
    compression: Any,
) -> None:
    """`has_notices` gives a table that column. `empty_header` serves a table that has no row."""
    from xopen import xopen

    with contextlib.ExitStack() as stack:
        file: Any = stack.enter_context(path.open("wb"))
        if compression is not None:
            file = stack.enter_context(xopen(file, "wb", threads=0, format=compression))
        if output_format == "jsonl":
            for record in read_records():
                write_json_line(file, record)
        elif output_format == "json":
            file.write(b"[")
            for number, record in enumerate(read_records()):
                file.writelines([b",\n" if number else b"\n", *record.json_parts()])
            file.write(b"\n]\n")
        else:
            text = stack.enter_context(io.TextIOWrapper(file, "utf-8", "backslashreplace", newline=""))
            _write_table(text, read_records, has_notices, empty_header, "," if output_format == "csv" else "\t")


def _write_table(
    file: IO[str], read_records: ReadRecords, has_notices: bool, empty_header: Sequence[str], separator: str
) -> None:
    """The columns are every name that some record has, in the order of first appearance, and then any notices."""

    def read_rows() -> Iterable[dict[str, Any]]:
        return (fields.merge(record.fields, {NOTICES: None} | record.figures) for record in read_records())

    found = dict.fromkeys(name for row in read_rows() for name in row) or empty_header
    names = [name for name in found if name != NOTICES] + [NOTICES] * has_notices
    writer = csv.writer(file, delimiter=separator)
    writer.writerow(map(_to_cell, names))
    for row in read_rows():
        writer.writerow(_to_cell(row.get(name)) for name in names)


def _to_cell(value: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    if isinstance(value, np.ndarray):
        return strict_json.encode_array(value).decode()
    if isinstance(value, dict | list | bool):
        return strict_json.dumps(value)
    if isinstance(value, bytes):
        value = strict_json.to_text(value)
    if isinstance(value, str) and _FORMULA_START.match(value) and not _NUMBER.fullmatch(value):
        return f"'{value}"
    return value
