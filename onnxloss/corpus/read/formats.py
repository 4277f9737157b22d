"""Parse text and JSON Lines. csv_format.py, json_format.py and arrow_format.py hold the longer parsers.

Every parser yields `Entries`. It gives a `Fault` in place of an entry that it cannot read, and goes on if it can.
"""

import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

from onnxloss.errors import first_line

ROW_LIMIT = 2**24  # characters
BAD_CHARACTER = re.compile("[\0\udc80-\udcff]")  # a NUL, or a byte that could not be decoded
_SKIPPED_AT_A_TIME = 2**16  # characters

Entries = Iterator[tuple[int, Any]]  # a line or row number, from 1, and the value there, a `Fault` or a `Doubt`


@dataclass(frozen=True)
class Fault:
    reason: str
    fatal: bool = False  # the entries after it cannot be found, so skipping is no help


@dataclass(frozen=True)
class Doubt:
    """No entry itself: the entries after it rest on a guess at the file's format."""

    reason: str
    fix: str


TOO_LONG = Fault(
    f"the row is past the limit of {ROW_LIMIT:,} characters. Split it, or save it as a text file for `perplexity`"
)
NOT_TEXT = Fault(
    "it is not UTF-8 text, or holds a NUL. Save it as UTF-8, or pass --encoding (such as cp1252 or utf-16-le)"
)


def not_json(error: Exception, fix: str) -> Fault:
    reason = error.msg if isinstance(error, json.JSONDecodeError) else first_line(error)
    return Fault(f"it is not valid JSON ({reason}). {fix}")


def whole_text(stream: IO[str], limited: bool) -> Entries:
    """One entry. If `limited`, it is held to ROW_LIMIT."""
    text = stream.read(ROW_LIMIT + 1 if limited else -1)
    if limited and len(text) > ROW_LIMIT:
        yield 1, TOO_LONG
    elif bad := BAD_CHARACTER.search(text):
        yield text.count("\n", 0, bad.start()) + 1, NOT_TEXT
    else:
        yield 1, text


def lines(stream: IO[str]) -> Entries:
    """Each line that is not blank, without its line end."""
    for number in itertools.count(1):
        line = stream.readline(ROW_LIMIT + 1)
        if not line:
            return
        if len(line) > ROW_LIMIT and not line.endswith("\n"):
            yield number, TOO_LONG
            _skip_rest_of_line(stream)
        elif BAD_CHARACTER.search(line):
            yield number, NOT_TEXT
        elif line.strip():
            yield number, line.removesuffix("\n")


def _skip_rest_of_line(stream: IO[str]) -> None:
    while (part := stream.readline(_SKIPPED_AT_A_TIME)) and not part.endswith("\n"):
        pass


def json_lines(stream: IO[str]) -> Entries:
    for number, line in lines(stream):
        if isinstance(line, Fault):
            yield number, line
            continue
        try:
            value = json.loads(line.lstrip("\ufeff"))  # files that were joined keep their byte-order marks
        except (ValueError, RecursionError) as error:
            value = not_json(error, "Put one whole object on each line, or pass --format json or --format text")
        yield number, value
