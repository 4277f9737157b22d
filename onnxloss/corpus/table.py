"""CSV and TSV as spreadsheets and scripts save them. Yields what the generators of formats.py yield."""

import csv
import re
from typing import IO

from onnxloss.corpus.formats import BAD_CHARACTER, NOT_TEXT, ROW_LIMIT, TOO_LONG, Fault, Records


def read(stream: IO[str], field: str, tabs: bool) -> Records:
    """The separator is the one under which the header has `field`."""
    source = _Lines(stream)
    header = next((line for line in source if line.strip(' ,;\t|"\n')), None)
    if header is not None and re.fullmatch(r"sep=.\n", header):  # Excel's hint
        header = next(source, None)
    if source.fault is not None:
        yield source.number, Fault(source.fault.reason, fatal=True)
    if header is None:
        return
    csv.field_size_limit(max(csv.field_size_limit(), ROW_LIMIT))
    splits = {mark: [name.strip() for name in _cells(header, mark)] for mark in ("\t,;|" if tabs else ",;\t|")}
    separator = max(splits, key=lambda mark: (field in splits[mark], len(splits[mark])))
    names = splits[separator]
    if doubled := [name for name in names if name and names.count(name) > 1]:
        yield source.number, Fault(f"two columns are called {doubled[0]!r}. Rename one", fatal=True)

    # A space after each separator of the header is the file's style. Elsewhere it may be part of the text.
    spaced = separator in header and header.count(separator) == header.count(f"{separator} ")
    reader = csv.reader(source, delimiter=separator, strict=True, skipinitialspace=spaced)
    while True:
        number, source.fault = source.number + 1, None
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if separator == "\t" and source.number == number and "expected after" in str(error):
                cells = source.last.removesuffix("\n").split("\t")  # plain TSV, where a quote is just text
            else:
                reason = f"its quotes do not pair up ({error}). Double each quote inside a quoted cell"
                yield (number, Fault(TOO_LONG.reason if "limit" in str(error) else reason, source.number > number))
                continue
        if source.fault is not None:
            yield number, source.fault
        elif any(cell.strip() for cell in cells):
            yield number, _record(names, cells, separator)


def _record(names: list[str], cells: list[str], separator: str) -> dict[str, str] | Fault:
    if any(names[len(cells) :]) or any(cells[len(names) :]):
        return Fault(
            f"it has {len(cells)} cell(s), and the header has {len(names)} ({', '.join(names)[:200]}). The header "
            f"must come first, and text that holds {separator!r} needs quotes"
        )
    named = enumerate(zip(names, cells, strict=False), start=1)
    return {name or f"column_{index}": cell for index, (name, cell) in named if name or cell}


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True))


class _Lines:
    """Lines for the csv module. It remembers what the module does not pass on."""

    def __init__(self, stream: IO[str]) -> None:
        self._stream = stream
        self.number, self.last = 0, ""
        self.fault: Fault | None = None

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        if not (line := self._stream.readline(ROW_LIMIT + 1)):
            raise StopIteration
        self.number, self.last = self.number + 1, line
        if BAD_CHARACTER.search(line):
            self.fault = NOT_TEXT
        if len(line) > ROW_LIMIT and not line.endswith("\n"):
            self.fault = Fault(TOO_LONG.reason, fatal=True)
            return "\n"
        return line.replace("\0", "")
