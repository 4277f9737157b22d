"""Records from any supported input. A bad one stops the run, with its place, or is counted."""

import dataclasses
import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import IO, Any

from onnxloss.corpus import arrow_format, csv_format, fields, formats, json_format, json_tables, sources, streams
from onnxloss.corpus.fields import Fields
from onnxloss.corpus.formats import Entries, Fault
from onnxloss.corpus.sources import InputFile
from onnxloss.errors import OnnxLossError, check_choice, warn
from onnxloss.progress import status

_SURROGATE = re.compile("[\ud800-\udfff]")
_GUESSED_FROM_BYTES = 256


@dataclass(frozen=True)
class ReadOptions:
    """Each field but the last is a flag. corpus/run_identity.py stores them."""

    field: str = "text"
    context_field: str | None = None
    unit: str | None = None  # read it as `text_unit`
    format: str | None = None
    encoding: str | None = None
    skip_bad_rows: bool = False
    for_score: bool = False  # it reads text by the line, and holds even a whole file to `formats.ROW_LIMIT`

    def __post_init__(self) -> None:
        check_choice("unit", self.text_unit, ("line", "file"))
        if self.format is not None:
            check_choice(
                "format", self.format, [*dict.fromkeys(sources.FORMAT_BY_SUFFIX.values()), csv_format.PLAIN_TSV]
            )

    @property
    def text_unit(self) -> str:
        """What one record is in a text file. Unless the user says, a line for `score`, and otherwise the file."""
        return self.unit or ("line" if self.for_score else "file")

    def warn_if_unused(self, reason: str) -> None:
        """For a command that reads no file with these options."""
        for name, value in vars(self).items():
            if value != getattr(ReadOptions, name):
                warn(f"--{name.replace('_', '-')} has no effect, since {reason}.")


@dataclass(frozen=True)
class Record:
    fields: Fields  # all that the input has, to be written out again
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
        has_warned = False
        for record in self:
            if self.skipped_count and not has_warned:  # --max-windows may stop reading before the end
                status.warning("Skipping bad rows. The first: %s", self._first_fault)
                has_warned = True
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
    with streams.open_bytes(file) as stream:
        first_bytes = stream.peek(_GUESSED_FROM_BYTES)[:_GUESSED_FROM_BYTES]
        named_format = options.format or file.format
        file_format = named_format or _guess_format(first_bytes)
        _warn_of_unused_options(file_format, options)
        if file_format in ("parquet", "arrow"):
            for number, value in arrow_format.read(stream, is_parquet=file_format == "parquet"):
                yield f"row {number}", value
            return
        with streams.decoded(stream, file.name, options.encoding) as text:
            entries = _parse(text, file_format, file.name, options)
            if file_format in ("json", "jsonl") and named_format != "jsonl" and _opening(first_bytes).startswith(b"{"):
                yield from _whole_table(entries, options)
            else:
                yield from ((f"line {number}", value) for number, value in entries)


def _warn_of_unused_options(file_format: str, options: ReadOptions) -> None:
    if file_format == "text" and options.field != ReadOptions.field:
        warn(f"--field picks nothing from plain text. If the input has a field {options.field!r}, pass its --format.")
    if file_format != "text" and options.unit is not None:
        warn(f"--unit is for plain text, and has no effect on {file_format}, where each row is a document.")
    if file_format in ("parquet", "arrow") and options.encoding is not None:
        warn(f"--encoding has no effect on {file_format}.")


def _whole_table(entries: Entries, options: ReadOptions) -> Iterator[tuple[str, Any]]:
    """For JSON that opens with an object. If that is its only value, it may hold the rows."""
    first_two = list(itertools.islice(entries, 2))
    rows: Any = None
    if len(first_two) == 1:
        _, value = first_two[0]
        rows = json_tables.rows_of(value, options.field) if isinstance(value, dict) else value
    if isinstance(rows, Fault):  # to skip it could lose any number of rows
        yield f"line {first_two[0][0]}", dataclasses.replace(rows, fatal=True)
    elif rows is not None:
        yield from ((f"row {number}", row) for number, row in enumerate(rows, start=1))
    else:
        yield from ((f"line {number}", value) for number, value in itertools.chain(first_two, entries))


def _parse(text: IO[str], file_format: str, file_name: str, options: ReadOptions) -> Entries:
    if file_format == "jsonl":
        yield from formats.json_lines(text)
    elif file_format == "json":
        yield from json_format.read(text)
    elif file_format != "text":
        yield from csv_format.read(text, options.field, file_format)
    elif options.text_unit == "line":
        yield from formats.lines(text)
    else:
        for number, value in formats.whole_text(text, options.for_score):
            yield number, value if isinstance(value, Fault) else {"file": file_name, options.field: value}


def _to_record(value: Any, options: ReadOptions) -> Record | Fault:
    record_fields = {options.field: value} if isinstance(value, str) else value
    if not isinstance(record_fields, Mapping):
        return Fault(f"it is {json.dumps(value)[:40]}, not an object or a text")
    text = _text_in(record_fields, options.field, "--field", options.for_score)
    if isinstance(text, Fault):
        return text
    if options.context_field is None:
        return Record(record_fields, text, None)
    context = _text_in(record_fields, options.context_field, "--context-field", options.for_score)
    return context if isinstance(context, Fault) else Record(record_fields, text, context)


def _text_in(record_fields: Fields, name: str, flag: str, limited: bool) -> str | Fault:
    text = fields.find(record_fields, name)
    if text is fields.MISSING or isinstance(text, dict):
        problem = f"the field {name!r} is not text" if isinstance(text, dict) else f"there is no field {name!r}"
        present = ", ".join(map(repr, itertools.islice(fields.names_for_find(record_fields), 100)))[:300] or "none"
        return Fault(f"{problem}. The fields are: {present}. Pick one with {flag}")
    if not isinstance(text, str):
        shown = "null" if text is None else repr(text)[:40]
        return Fault(f"the field {name!r} is {shown}, not text")
    if _SURROGATE.search(text):
        return Fault(f"the field {name!r} holds half of a surrogate pair, which is not Unicode")
    return formats.TOO_LONG if limited and len(text) > formats.ROW_LIMIT else text


def _guess_format(first_bytes: bytes) -> str:
    """For input with no telling name. Anything that does not open as Parquet, Arrow or JSON is text."""
    if first_bytes.startswith(arrow_format.PARQUET_START):
        return "parquet"
    if first_bytes.startswith((arrow_format.ARROW_FILE_START, arrow_format.ARROW_STREAM_START)):
        return "arrow"
    opening = _opening(first_bytes)
    if re.match(rb'\{ *"[^"\n]*" *:', opening):  # {"name":
        return "jsonl"
    if re.match(rb'\[\s*(\{\s*)?"|\{\s*"[^"\n]*" *:', opening):  # [{" or [" or an object that is indented
        return "json"
    return "text"


def _opening(first_bytes: bytes) -> bytes:
    """Without its NULs and its byte-order mark, the ASCII of UTF-16 and UTF-32 reads as that of UTF-8."""
    return first_bytes.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n")
