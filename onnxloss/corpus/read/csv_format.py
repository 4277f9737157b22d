"""Parse CSV and TSV as spreadsheets and scripts save them. The first line that is not blank names the columns."""

import csv
import dataclasses
import re
from collections import Counter, deque
from typing import IO

from onnxloss.corpus.read.formats import BAD_CHARACTER, NOT_TEXT, ROW_LIMIT, TOO_LONG, Doubt, Entries, Fault

PLAIN_TSV = "plain-tsv"  # each line is a row, and a quote is just text
_IF_PLAIN = f"If quotes are just text in this file, pass --format {PLAIN_TSV}"
_MOST_LINES_ABOVE_HEADER = 20
_EXCEL_HINT = re.compile(r"sep=.\n")
_QUOTED_CELL = re.compile('(^|\t)"')  # of a TSV
_BLANK_CHARACTERS = ' ,;\t|"\n'


def read(stream: IO[str], text_field: str, file_format: str) -> Entries:
    """`file_format` is "csv", "tsv", or PLAIN_TSV."""
    lines = _Lines(stream)
    header = next((line for line in lines if line.strip(_BLANK_CHARACTERS)), None)
    if header is not None and _EXCEL_HINT.fullmatch(header):
        header = next(lines, None)
    if lines.fault is not None:
        yield lines.number, dataclasses.replace(lines.fault, fatal=True)
    if header is None:
        return

    csv.field_size_limit(max(csv.field_size_limit(), ROW_LIMIT))
    candidates = {"csv": ",;\t|", "tsv": "\t,;|", PLAIN_TSV: "\t"}[file_format]
    separator = _choose_separator(header, text_field, candidates)
    names = _column_names(header, separator)
    repeated = [name for name, count in Counter(names).items() if name and count > 1]
    if repeated:
        yield lines.number, Fault(f"two columns are called {repeated[0]!r}. Rename one", fatal=True)
    if text_field not in names and (number := _late_header(lines, text_field)):
        fix = f"If line {number} is the header, delete the lines above it. If not, pick a column with --field"
        yield lines.number, Fault(f"there is no field {text_field!r} in {header.strip()!r:.200}. {fix}", fatal=True)

    # A space after each separator of the header is the file's style. Elsewhere it may be part of the text.
    spaced = separator in header and header.count(separator) == header.count(f"{separator} ")
    rows = _plain_cells_by_row(lines) if file_format == PLAIN_TSV else _cells_by_row(lines, separator, spaced)
    for number, cells in rows:
        if not isinstance(cells, list):
            yield number, cells
            continue
        if file_format == "tsv" and _may_be_several_rows(lines.of_row, len(names)):
            reason = f"a quote opens here and closes on line {lines.number}, but each line could be a row of its own"
            yield number, Doubt(reason, _IF_PLAIN)
        is_one_empty_cell = len(names) == 1 and lines.of_row == ['""\n']  # as against a blank line
        if is_one_empty_cell or any(cell.strip() for cell in cells):
            yield number, _name_cells(names, cells, separator)


def _choose_separator(header: str, text_field: str, candidates: str) -> str:
    """One under which the header has the text's column; of those, the one that gives most columns; then the first."""

    def merit(separator: str) -> tuple[bool, int]:
        names = _column_names(header, separator)
        return text_field in names, len(names)

    return max(candidates, key=merit)


def _column_names(header: str, separator: str) -> list[str]:
    cells = next(csv.reader([header], delimiter=separator, skipinitialspace=True))
    return [cell.strip() for cell in cells]


def _late_header(lines: "_Lines", text_field: str) -> int | None:
    """The number of a line that names the text's column, as one does below a title or some comments."""
    for number, line in enumerate(lines.peek(_MOST_LINES_ABOVE_HEADER), start=lines.number + 1):
        if text_field in (cell.strip(' "\n') for cell in re.split("[,;\t|]", line)):
            return number
    return None


def _cells_by_row(lines: "_Lines", separator: str, spaced: bool) -> Entries:
    """Each row's first line number, and its cells. A quoted cell may span several lines."""
    reader = csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=spaced)
    has_quoted_cells = any(map(_QUOTED_CELL.search, lines.of_row))
    while True:
        number = lines.number + 1
        lines.start_row()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            spans_lines = lines.number > number
            is_plain_tsv = separator == "\t" and not spans_lines and "expected after" in str(error)
            if not is_plain_tsv:
                yield number, Fault(_explain(error, separator), fatal=spans_lines)
                continue
            cells = _split_at_tabs(lines.of_row[0])
            if not has_quoted_cells:  # so the first quote shows that this file quotes nothing
                yield number, lines.fault or cells
                yield from _plain_cells_by_row(lines)
                return
            yield number, Doubt("its quotes are just text, and those of an earlier line were taken off", _IF_PLAIN)
        has_quoted_cells = has_quoted_cells or _QUOTED_CELL.search(lines.of_row[0]) is not None
        yield number, lines.fault or cells


def _plain_cells_by_row(lines: "_Lines") -> Entries:
    lines.start_row()
    for line in lines:
        yield lines.number, lines.fault or _split_at_tabs(line)
        lines.start_row()


def _split_at_tabs(line: str) -> list[str]:
    return line.removesuffix("\n").split("\t")


def _may_be_several_rows(row_lines: list[str], column_count: int) -> bool:
    """Whether what quotes made into one row could as well be a row on each line. Many TSV files quote nothing."""
    if len(row_lines) == 1 or any('""' in line for line in row_lines):  # only a writer that quotes doubles a quote
        return False
    fewest_tabs = min(row_lines[0].count("\t"), row_lines[-1].count("\t"))
    return fewest_tabs >= column_count - 1


def _explain(error: csv.Error, separator: str) -> str:
    if "limit" in str(error):
        return TOO_LONG.reason
    fix = _IF_PLAIN if separator == "\t" else "Double each quote inside a quoted cell"
    return f"its quotes do not pair up ({error}). {fix}"


def _name_cells(names: list[str], cells: list[str], separator: str) -> dict[str, str] | Fault:
    """Empty cells past the header are dropped, as are unnamed columns past the cells."""
    if any(names[len(cells) :]) or any(cells[len(names) :]):
        return Fault(
            f"it has {len(cells)} cell(s), and the header has {len(names)} ({', '.join(names)[:200]}). The header "
            f"must come first, and text that holds {separator!r} needs quotes"
            + (f". {_IF_PLAIN}" if separator == "\t" else "")
        )
    columns = enumerate(zip(names, cells, strict=False), start=1)
    return {name or f"column_{number}": cell for number, (name, cell) in columns if name or cell}


class _Lines:
    """Feeds the csv module, and remembers what that does not pass on: a row's lines, their number, and any fault."""

    def __init__(self, stream: IO[str]) -> None:
        self._stream = stream
        self._peeked: deque[str] = deque()
        self.number = 0
        self.of_row: list[str] = []
        self.fault: Fault | None = None

    def start_row(self) -> None:
        self.of_row, self.fault = [], None

    def peek(self, count: int) -> list[str]:
        self._peeked += (self._stream.readline(ROW_LIMIT + 1) for _ in range(count))
        return list(self._peeked)

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        line = self._peeked.popleft() if self._peeked else self._stream.readline(ROW_LIMIT + 1)
        if not line:
            raise StopIteration
        self.number += 1
        self.of_row.append(line)
        if len(line) > ROW_LIMIT and not line.endswith("\n"):
            self.fault = dataclasses.replace(TOO_LONG, fatal=True)
            return "\n"
        if BAD_CHARACTER.search(line):
            self.fault = NOT_TEXT
        return line.replace("\0", "")
