"""Records from any supported input. A bad one stops the run, with its place, or is counted."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any

from onnxloss.corpus import csv_format, formats, json_format, sources
from onnxloss.corpus.formats import Entries, Fault
from onnxloss.corpus.sources import InputFile
from onnxloss.errors import OnnxLossError, check_choice
from onnxloss.progress import status

_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class ReadOptions:
    """Each field but the last is a flag. Unfinished runs store them by name."""

    field: str = "text"
    context_field: str | None = None
    unit: str = "file"  # what one record is in a text file: "line" or "file"
    format: str | None = None
    encoding: str | None = None
    skip_bad_rows: bool = False
    limit_files: bool = False  # hold even a whole text file to `formats.ROW_LIMIT`

    def __post_init__(self) -> None:
        check_choice("unit", self.unit, ("line", "file"))
        if self.format is not None:
            check_choice("format", self.format, dict.fromkeys(sources.FORMAT_BY_SUFFIX.values()))


@dataclass(frozen=True)
class Record:
    fields: dict[str, Any]  # all that the input has, to be written out again
    text: str
    context: str | None  # what the text continues, with --context-field


class Reader:
    """Each iteration reads the inputs anew, and counts its own bad records."""

    def __init__(self, inputs: Sequence[InputFile], options: ReadOptions) -> None:
        self.inputs = inputs
        self.options = options
        self.skipped_count = 0
        self._first_fault = ""

    def __iter__(self) -> Iterator[Record]:
        self.skipped_count = 0
        found_any = False
        for file in self.inputs:
            for place, value in _values_in(file, self.options):
                record = value if isinstance(value, Fault) else _to_record(value, self.options)
                if isinstance(record, Fault):
                    self._skip_or_stop(record, f"{file.name}, {place}")
                else:
                    found_any = True
                    yield record
        if self.skipped_count and not found_any:
            raise OnnxLossError(f"All {self.skipped_count:,} rows are bad. The first: {self._first_fault}")

    def texts(self) -> Iterator[str]:
        """One pass, which ends by reporting what it skipped."""
        for record in self:
            yield record.text
        self.report_skipped()

    def report_skipped(self) -> None:
        if self.skipped_count:
            status.warning("Skipped %s bad row(s). The first: %s", f"{self.skipped_count:,}", self._first_fault)

    def _skip_or_stop(self, fault: Fault, place: str) -> None:
        message = f"{place}: {fault.reason}."
        if fault.fatal:
            raise OnnxLossError(message)
        if not self.options.skip_bad_rows:
            raise OnnxLossError(f"{message} To leave such rows out, pass --skip-bad-rows.")
        if not self.skipped_count:
            self._first_fault = message
        self.skipped_count += 1


def _values_in(file: InputFile, options: ReadOptions) -> Iterator[tuple[str, Any]]:
    """Each value or `Fault` of one file, behind its place in words."""
    with sources.open_bytes(file) as stream:
        file_format = options.format or file.format or _guess_format(stream.peek(64))
        if file_format == "parquet":
            for number, value in formats.parquet(stream, seekable=file.can_be_read_twice):
                yield f"row {number}", value
            return
        with sources.decoded(stream, options.encoding) as text:
            for number, value in _parse(text, file_format, file.name, options):
                yield f"line {number}", value


def _parse(text: IO[str], file_format: str, file_name: str, options: ReadOptions) -> Entries:
    if file_format == "jsonl":
        yield from formats.json_lines(text)
    elif file_format == "json":
        yield from json_format.read(text)
    elif file_format in ("csv", "tsv"):
        yield from csv_format.read(text, options.field, is_tsv=file_format == "tsv")
    elif options.unit == "line":
        yield from formats.lines(text)
    else:
        for number, value in formats.whole_text(text, options.limit_files):
            yield number, value if isinstance(value, Fault) else {"file": file_name, options.field: value}


def _to_record(value: Any, options: ReadOptions) -> Record | Fault:
    fields = {options.field: value} if isinstance(value, str) else value
    if not isinstance(fields, dict):
        return Fault(f"it is {json.dumps(value)[:40]}, not an object or a text")
    for flag, name in (("--field", options.field), ("--context-field", options.context_field)):
        if not name:
            continue
        if name not in fields:
            present = ", ".join(map(repr, fields))[:300] or "none"
            return Fault(f"there is no field {name!r}. The fields are: {present}. Pick one with {flag}")
        text = fields[name]
        if not isinstance(text, str):
            shown = "null" if text is None else repr(text)[:40]
            return Fault(f"the field {name!r} is {shown}, not text")
        if _SURROGATE.search(text):
            return Fault(f"the field {name!r} holds half of a surrogate pair, which is not Unicode")
        if options.limit_files and len(text) > formats.ROW_LIMIT:
            return formats.TOO_LONG
    context = fields[options.context_field] if options.context_field else None
    return Record(fields, fields[options.field], context)


def _guess_format(first_bytes: bytes) -> str:
    """For input with no telling name. Anything that does not open as Parquet or as JSON objects is text."""
    if first_bytes.startswith(b"PAR1\x15"):
        return "parquet"
    # Without its NULs and its byte-order mark, the ASCII of UTF-16 and UTF-32 reads as that of UTF-8.
    opening = first_bytes[:256].replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n")
    if re.match(rb'\{ *"[^"\n]*" *:', opening):  # {"name":
        return "jsonl"
    if re.match(rb'\[\s*\{\s*"', opening):  # [{"
        return "json"
    return "text"
