"""Records from any supported input. A bad one stops the run, with its place, or is counted."""

import bisect
import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

from onnxloss.corpus.read import arrow_format, csv_format, formats, groups, json_format, json_tables, records, streams
from onnxloss.corpus.read.formats import Doubt, Entries, Fault
from onnxloss.corpus.read.records import Record
from onnxloss.corpus.read.sources import InputFile
from onnxloss.errors import BadRowError, OnnxLossError
from onnxloss.notices import refuse_unless_allowed, tell, warn
from onnxloss.options.reading import IDS_FIELD, TEXT_FIELD, ReadOptions
from onnxloss.scoring.perplexity.documents import AnyDocument, as_document
from onnxloss.scoring.rows.prepared import ContextAndText

Validator = Callable[[ContextAndText], None]  # raises `BadRowError` for what the model cannot take

_GUESSED_FROM_BYTES = 256


class Reader:
    """Each iteration reads the inputs anew, and counts its own bad records."""

    def __init__(self, inputs: Sequence[InputFile], options: ReadOptions, validate: Validator | None = None) -> None:
        self.inputs = inputs
        self.options = options
        self._validate = validate
        self.record_starts = [0]  # after a whole iteration: the number of each input's first record, then their count
        self._skipped: list[int] = []  # for each bad row, how many records come before it
        self._first_fault = ""
        self._refused: dict[tuple[str, str], Fault] = {}  # by the file's name and the place in it

    @property
    def skipped_count(self) -> int:
        return len(self._skipped)

    def place_of(self, number: int) -> int:
        """That record's place among all the input's rows, the bad ones included. Both count from 0."""
        return number + bisect.bisect_right(self._skipped, number)

    def record_numbers(self, inputs: range) -> range:
        return range(self.record_starts[inputs.start], self.record_starts[inputs.stop])

    def __iter__(self) -> Iterator[Record]:
        self._skipped = []
        starts, count, seen = [0], 0, groups.Groups()
        for file in self.inputs:
            seen.begin_file()
            has_doubted = False
            for place, found in self._read(file):
                where = f"{file.name}, {place}"
                if isinstance(found, Record):
                    count += 1
                    yield found if found.group is None else seen.placed(found, where)
                elif isinstance(found, Fault):
                    self._skip_or_stop(found, where)
                    self._skipped.append(count)
                elif not has_doubted:
                    refuse_unless_allowed("guessed-format", f"{where}: {found.reason}.", f"{found.fix}.")
                    has_doubted = True
            starts.append(count)
        self.record_starts = starts
        self._validate = None  # it is slow, and `_refused` now has its verdicts
        if self.skipped_count and not count:
            raise OnnxLossError(f"All {self.skipped_count:,} rows are bad. The first: {self._first_fault}")

    def records_in(self, file: InputFile) -> Iterator[Record]:
        """One file's records again, for their fields, after a whole iteration has judged its rows."""
        return (found for _, found in self._read(file) if isinstance(found, Record))

    def documents(self) -> Iterator[AnyDocument]:
        """One pass, which ends by reporting what it skipped."""
        has_told = False
        for record in self:
            if self.skipped_count and not has_told:  # --max-windows may stop reading before the end
                tell("skipped-rows", f"Skipping bad rows. The first: {self._first_fault}")
                has_told = True
            yield from itertools.starmap(as_document, record.items)
        self.report_skipped()

    def report_skipped(self) -> None:
        if self.skipped_count:
            tell("skipped-rows", f"Skipped {self.skipped_count:,} bad row(s). The first: {self._first_fault}")

    def _read(self, file: InputFile) -> Iterator[tuple[str, Record | Fault | Doubt]]:
        for place, value in _values_in(file, self.options):
            yield place, value if isinstance(value, Fault | Doubt) else self._to_record(value, (file.name, place))

    def _to_record(self, value: Any, place: tuple[str, str]) -> Record | Fault:
        record = records.read(value, self.options)
        try:
            if self._validate is not None and isinstance(record, Record):
                for item in record.items:
                    self._validate(item)
        except BadRowError as error:
            self._refused[place] = Fault(str(error).removesuffix("."))
        return self._refused.get(place, record)

    def _skip_or_stop(self, fault: Fault, place: str) -> None:
        message = f"{place}: {fault.reason}."
        if fault.fatal:
            raise OnnxLossError(message)
        if not self.options.skip_bad_rows:
            raise OnnxLossError(f"{message} To leave such rows out, pass --skip-bad-rows.")
        if not self.skipped_count:
            self._first_fault = message


def _values_in(file: InputFile, options: ReadOptions) -> Iterator[tuple[str, Any]]:
    """Each value, `Fault` or `Doubt` of one file, behind its place in words."""
    if file.rows is not None:
        yield from ((f"row {number}", row) for number, row in enumerate(file.rows, start=1))
        return
    with streams.open_bytes(file) as stream:
        first_bytes = stream.peek(_GUESSED_FROM_BYTES)[:_GUESSED_FROM_BYTES]
        named_format = options.format or file.format
        file_format = named_format or _guess_format(first_bytes)
        if file_format == "text" and (options.chat or options.choice_fields or options.group_fields):
            raise OnnxLossError(
                f"{file.name} is plain text, and --chat, --choices and --group-by need rows with fields. "
                "Save it as JSON Lines or CSV, or pass its --format."
            )
        if file_format == "text" and options.label_field is not None:
            raise OnnxLossError(f"{file.name} is plain text, with no labels. Save it as CSV, or pass its --format.")
        if file_format == "text" and options.format is None and first_bytes:
            _refuse_if_not_meant_as_text(file, first_bytes, options)
        _warn_of_unused_options(file_format, options)
        if file_format in ("parquet", "arrow"):
            for number, value in arrow_format.read(stream, is_parquet=file_format == "parquet"):
                yield f"row {number}", value
            return
        with streams.decoded(stream, file.name, options.encoding) as text:
            entries = _parse(text, file_format, file.name, options)
            may_be_one_value = file_format in ("json", "jsonl") and named_format != "jsonl"
            if may_be_one_value and streams.opening(first_bytes).startswith(b"{"):
                yield from _whole_table(entries, file.name, options)
            else:
                yield from ((f"line {number}", value) for number, value in entries)


def _refuse_if_not_meant_as_text(file: InputFile, first_bytes: bytes, options: ReadOptions) -> None:
    """A table or JSON Lines may have any name, and on standard input a table has no sign but its header."""
    header = re.split(rb"[,;\t|]", streams.opening(first_bytes).partition(b"\n")[0].strip().replace(b'"', b""))
    if options.text_field != (IDS_FIELD if options.ids else TEXT_FIELD):
        sign = f"which has no field {options.text_field!r}"
    elif len(header) > 1 and options.text_field.encode() in header:
        sign = "though it opens like a table"
    elif _guess_format(first_bytes) == "jsonl":
        sign = "though it opens like JSON Lines"
    else:
        return
    fix = "Pass its --format, such as csv, jsonl or text."
    refuse_unless_allowed("guessed-format", f"{file.name} would be read as plain text, {sign}.", fix)


def _warn_of_unused_options(file_format: str, options: ReadOptions) -> None:
    if file_format != "text" and options.unit is not None:
        warn(f"--unit is for plain text, and has no effect on {file_format}, where each row is a document.")
    if file_format in ("parquet", "arrow") and options.encoding is not None:
        warn(f"--encoding has no effect on {file_format}.")


def _whole_table(entries: Entries, file_name: str, options: ReadOptions) -> Iterator[tuple[str, Any]]:
    """For JSON that opens with an object. If that is its only value, it may hold the rows."""
    is_row = functools.partial(records.could_be_one, options=options)
    first_two = list(itertools.islice(entries, 1))
    if not any(is_row(value) for _, value in first_two):  # a row need not wait for the next one to come down a pipe
        first_two += itertools.islice(entries, 1)
    rows: Any = None
    if len(first_two) == 1:
        _, value = first_two[0]
        rows = json_tables.rows_of(value, file_name, options.text_field, is_row) if isinstance(value, dict) else value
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
        yield from csv_format.read(text, options.text_field, file_format)
    elif options.text_unit == "line":
        yield from formats.lines(text)
    else:
        for number, value in formats.whole_text(text, options.for_score):
            yield number, value if isinstance(value, Fault) else {"file": file_name, options.text_field: value}


def _guess_format(first_bytes: bytes) -> str:
    """For input with no telling name. Anything that does not open as Parquet, Arrow or JSON is text."""
    if first_bytes.startswith(arrow_format.PARQUET_START):
        return "parquet"
    if first_bytes.startswith((arrow_format.ARROW_FILE_START, arrow_format.ARROW_STREAM_START)):
        return "arrow"
    opening = streams.opening(first_bytes)
    if re.match(rb'\{ *"[^"\n]*" *:', opening):  # {"name":
        return "jsonl"
    if re.match(rb'\[\s*(\{\s*)?"|\{\s*"[^"\n]*" *:', opening):  # [{" or [" or an object that is indented
        return "json"
    return "text"
