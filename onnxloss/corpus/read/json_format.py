"""Stream a .json file: the items of a top-level array, or values one after another.

Python's own decoder parses each item, and this only finds where the next begins. ijson would do both, but it refuses
the NaN that Python and pandas write, overflows on large integers, and gives no line numbers.
"""

import dataclasses
import json
import re
from typing import IO, Any

from onnxloss.corpus.read.formats import BAD_CHARACTER, NOT_TEXT, ROW_LIMIT, Entries, Fault, not_json

_READ_SIZE = 2**16  # characters
_SPACE = re.compile(r"[\s\ufeff]*")
_LONGEST_WORD = len("-Infinity")
_TOO_LONG = Fault(
    f"one JSON value is past the limit of {ROW_LIMIT:,} characters. If it holds many rows, save them as JSON Lines: "
    'in pandas, to_json(orient="records", lines=True). If it is one text, split it'
)


def read(stream: IO[str]) -> Entries:
    cursor = _Cursor(stream)
    in_array = needs_comma = False
    while True:
        character = cursor.next_character()
        if not character and not in_array:
            return
        if character == "[" and not in_array:
            in_array = True
            cursor.advance(1)
        elif character == "]" and in_array:
            in_array = needs_comma = False
            cursor.advance(1)
        elif character == "," and needs_comma:
            needs_comma = False
            cursor.advance(1)
        elif character and needs_comma:
            yield cursor.line, Fault("a comma is missing between two items", fatal=True)
            return
        else:
            line, value = cursor.line, cursor.read_value()
            yield line, value
            if isinstance(value, Fault) and value.fatal:
                return
            needs_comma = in_array


def _ran_out_of_text(error: Exception) -> bool:
    if not isinstance(error, json.JSONDecodeError):
        return False
    return error.msg.startswith("Unterminated") or error.pos >= len(error.doc) - _LONGEST_WORD


class _Cursor:
    """A place in the stream, with a buffer of the text that follows it."""

    def __init__(self, stream: IO[str]) -> None:
        self.line = 1
        self._stream = stream
        self._decoder = json.JSONDecoder()
        self._buffer = ""
        self._start = 0  # the place, in the buffer
        self._stream_ended = False

    def advance(self, count: int) -> None:
        self.line += self._buffer.count("\n", self._start, self._start + count)
        self._start += count

    def next_character(self) -> str:
        """Move past any spaces, and look at what follows. At the end of the stream that is ""."""
        while True:
            spaces = _SPACE.match(self._buffer, self._start)
            assert spaces is not None
            self.advance(len(spaces[0]))
            if self._start < len(self._buffer) or self._stream_ended:
                return self._buffer[self._start : self._start + 1]
            self._read_more()

    def read_value(self) -> Any:
        """The value that begins here, or a `Fault`. The buffer grows until it holds the whole value."""
        while True:
            error = None
            try:
                value, stop = self._decoder.raw_decode(self._buffer, self._start)
            except (ValueError, RecursionError) as failure:
                error = failure
            else:
                # A number may have been cut by the buffer's end: of "1e+5", just "1e+" reads as 1.
                if stop + len("e+") < len(self._buffer) or self._stream_ended:
                    return self._take(value, stop)
            if self._stream_ended or len(self._buffer) - self._start > ROW_LIMIT:
                return dataclasses.replace(self._why_no_value(error), fatal=True)
            self._read_more()

    def _take(self, value: Any, stop: int) -> Any:
        if stop - self._start > ROW_LIMIT:
            value = _TOO_LONG
        elif BAD_CHARACTER.search(self._buffer, self._start, stop):
            value = NOT_TEXT
        self.advance(stop - self._start)
        return value

    def _why_no_value(self, error: Exception | None) -> Fault:
        rest = self._buffer[self._start :]
        if BAD_CHARACTER.search(rest, 0, _READ_SIZE):
            return NOT_TEXT
        if error is None or (not self._stream_ended and _ran_out_of_text(error)):
            return _TOO_LONG
        fix = "Repair it there, or pass --format text if it is not meant as JSON"
        return not_json(error, fix if rest else "The file is cut short")

    def _read_more(self) -> None:
        """Double what is waiting, so that a long value is parsed only a few times."""
        waiting = self._buffer[self._start :]
        more = self._stream.read(max(_READ_SIZE, len(waiting)))
        self._buffer, self._start = waiting + more, 0
        self._stream_ended = not more
