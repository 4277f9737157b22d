"""Rows of text from any supported input. A bad row stops the run with its place, or is counted."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from onnxloss.corpus import files, formats, table
from onnxloss.corpus.files import Input
from onnxloss.corpus.formats import Fault
from onnxloss.errors import OnnxLossError, check_choice

_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class ReadOptions:
    field: str = "text"
    context_field: str | None = None
    unit: str = "file"  # what a document is in a text file
    format: str | None = None
    encoding: str | None = None
    skip_bad_rows: bool = False
    limit_files: bool = False  # hold a whole text file to the size limit of a row

    def __post_init__(self) -> None:
        check_choice("unit", self.unit, ("line", "file"))
        if self.format is not None:
            check_choice("format", self.format, dict.fromkeys(files.FORMATS.values()))


@dataclass(frozen=True)
class Row:
    fields: dict[str, Any]
    text: str
    context: str | None


class Reader:
    """Iterating reads the inputs anew, and counts that pass's bad rows."""

    def __init__(self, inputs: Sequence[Input], options: ReadOptions) -> None:
        self.inputs, self.options = inputs, options
        self.skipped = 0
        self.first_fault: str | None = None

    def __iter__(self) -> Iterator[Row]:
        self.skipped, self.first_fault, good = 0, None, 0
        for source in self.inputs:
            for place, record in self._records(source):
                row = record if isinstance(record, Fault) else self._row(record)
                if isinstance(row, Row):
                    good += 1
                    yield row
                    continue
                message = f"{source.name}, {place}: {row.reason}."
                if row.fatal:
                    raise OnnxLossError(message)
                if not self.options.skip_bad_rows:
                    raise OnnxLossError(f"{message} To leave such rows out, pass --skip-bad-rows.")
                self.skipped, self.first_fault = self.skipped + 1, self.first_fault or message
        if self.skipped and not good:
            raise OnnxLossError(f"All {self.skipped:,} rows are bad. The first: {self.first_fault}")

    def texts(self) -> Iterator[str]:
        return (row.text for row in self)

    @property
    def report(self) -> str | None:
        return f"Skipped {self.skipped:,} bad row(s). The first: {self.first_fault}" if self.skipped else None

    def _records(self, source: Input) -> Iterator[tuple[str, Any]]:
        options = self.options
        with files.open_bytes(source) as stream:
            kind = options.format or source.format or _sniff(stream.peek(64))
            if kind == "parquet":
                yield from ((f"row {n}", r) for n, r in formats.parquet(stream, source.rereadable))
                return
            with files.as_text(stream, options.encoding) as text:
                if kind == "jsonl":
                    records = formats.json_lines(text)
                elif kind == "json":
                    records = formats.json_values(text)
                elif kind in ("csv", "tsv"):
                    records = table.read(text, options.field, kind == "tsv")
                elif options.unit == "line":
                    records = formats.lines(text)
                else:
                    records = (
                        (n, r if isinstance(r, Fault) else {"file": source.name, options.field: r})
                        for n, r in formats.whole(text, options.limit_files)
                    )
                yield from ((f"line {number}", record) for number, record in records)

    def _row(self, record: Any) -> Row | Fault:
        options = self.options
        fields = {options.field: record} if isinstance(record, str) else record
        if not isinstance(fields, dict):
            return Fault(f"it is {json.dumps(record)[:40]}, not an object or a text")
        for name in filter(None, (options.field, options.context_field)):
            if name not in fields:
                there = ", ".join(map(repr, fields))[:300] or "none"
                flag = "--field" if name == options.field else "--context-field"
                return Fault(f"there is no field {name!r}. The fields are: {there}. Pick one with {flag}")
            if not isinstance(value := fields[name], str):
                return Fault(f"the field {name!r} is {'null' if value is None else repr(value)[:40]}, not text")
            if _SURROGATE.search(value):
                return Fault(f"the field {name!r} holds half of a surrogate pair, which is not Unicode")
            if options.limit_files and len(value) > formats.ROW_LIMIT:
                return formats.TOO_LONG
        context = fields[options.context_field] if options.context_field else None
        return Row(fields, fields[options.field], context)


def _sniff(start: bytes) -> str:
    """For input with no telling name. Anything that does not open as JSON objects or Parquet is text."""
    if start.startswith(b"PAR1\x15"):
        return "parquet"
    opening = start[:256].replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n")
    if re.match(rb'\{ *"[^"\n]*" *:', opening):
        return "jsonl"
    return "json" if re.match(rb'\[\s*\{\s*"', opening) else "text"
