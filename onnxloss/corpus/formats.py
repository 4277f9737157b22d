"""Generators for text, JSON and Parquet. Each yields (line, record), or (line, Fault) for a row it cannot read."""

import itertools
import json
import re
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

from onnxloss.errors import first_line, require

ROW_LIMIT = 2**24  # characters
_BLOCK = 2**16
BAD_CHARACTER = re.compile("[\0\udc80-\udcff]")
_JSON_GAP = re.compile(r"[\s\ufeff]*")


@dataclass(frozen=True)
class Fault:
    reason: str
    fatal: bool = False  # the rows after it cannot be found, so skipping is no help


Records = Iterator[tuple[int, Any]]
TOO_LONG = Fault(f"the row is past the limit of {ROW_LIMIT:,} characters. Split it, or use `perplexity`")
NOT_TEXT = Fault(
    "it is not UTF-8 text, or holds a NUL. Save it as UTF-8, or pass --encoding (such as cp1252 or utf-16-le)"
)


def whole(stream: IO[str], limited: bool) -> Records:
    text = stream.read(ROW_LIMIT + 1 if limited else -1)
    if limited and len(text) > ROW_LIMIT:
        yield 1, TOO_LONG
    elif bad := BAD_CHARACTER.search(text):
        yield text.count("\n", 0, bad.start()) + 1, NOT_TEXT
    else:
        yield 1, text


def lines(stream: IO[str]) -> Records:
    for number, line in _numbered(stream):
        if isinstance(line, Fault):
            yield number, line
        elif line.strip():
            yield number, line.removesuffix("\n")


def json_lines(stream: IO[str]) -> Records:
    for number, line in lines(stream):
        try:
            yield number, line if isinstance(line, Fault) else json.loads(line.lstrip("\ufeff"))
        except (ValueError, RecursionError) as error:
            yield number, _not_json(error, "Put one whole object on each line")


def json_values(stream: IO[str]) -> Records:
    """The items of a top-level array, or values one after another, without reading them all."""
    decoder = json.JSONDecoder()
    buffer, at, line, ended = "", 0, 1, False
    expecting, in_array = "start", False
    while True:
        gap = _JSON_GAP.match(buffer, at)
        assert gap is not None
        line, at = line + gap[0].count("\n"), gap.end()
        mark, problem = buffer[at : at + 1], None
        if mark == "[" and expecting == "start":
            at, expecting, in_array = at + 1, "value", True
        elif mark == "]" and in_array:
            at, expecting, in_array = at + 1, "start", False
        elif mark == "," and expecting == "comma":
            at, expecting = at + 1, "value"
        elif mark and expecting == "comma":
            yield line, Fault("a comma is missing between two items", fatal=True)
            return
        else:
            try:
                value, end = decoder.raw_decode(buffer, at)
            except (ValueError, RecursionError) as error:
                problem = error
            if problem is None and (end < len(buffer) or ended):
                too_long, not_text = end - at > ROW_LIMIT, BAD_CHARACTER.search(buffer, at, end)
                yield line, TOO_LONG if too_long else NOT_TEXT if not_text else value
                line, at = line + buffer.count("\n", at, end), end
                expecting = "comma" if in_array else "start"
            elif not ended and len(buffer) - at <= ROW_LIMIT:
                more = stream.read(max(_BLOCK, len(buffer) - at))
                buffer, at, ended = buffer[at:] + more, 0, not more
            else:
                if mark or in_array:
                    yield line, Fault(_json_failure(problem, buffer[at:], ended).reason, fatal=True)
                return


def _json_failure(problem: Exception | None, rest: str, ended: bool) -> Fault:
    if BAD_CHARACTER.search(rest, 0, _BLOCK):
        return NOT_TEXT
    if problem is None or (not ended and "Unterminated" in str(problem)):
        return TOO_LONG
    return _not_json(problem, "Repair it there" if rest else "The file is cut short")


def _not_json(error: Exception, fix: str) -> Fault:
    return Fault(f"it is not valid JSON ({getattr(error, 'msg', first_line(error))}). {fix}")


def parquet(stream: Any, seekable: bool) -> Records:
    require("parquet", "Reading Parquet", "pyarrow")
    import pyarrow
    import pyarrow.parquet

    number = itertools.count(1)
    with tempfile.TemporaryFile() as spool:
        if not seekable:
            shutil.copyfileobj(stream, spool)
        try:
            file = pyarrow.parquet.ParquetFile(stream if seekable else spool, buffer_size=2**20, pre_buffer=False)
            for batch in file.iter_batches(batch_size=256):
                yield from ((next(number), record) for record in batch.to_pylist())
        except (pyarrow.ArrowException, OSError, ValueError) as error:
            yield next(number), Fault(f"it is not whole Parquet ({first_line(error)})", fatal=True)


def _numbered(stream: IO[str]) -> Iterator[tuple[int, str | Fault]]:
    for number in itertools.count(1):
        if not (line := stream.readline(ROW_LIMIT + 1)):
            return
        if len(line) > ROW_LIMIT and not line.endswith("\n"):
            yield number, TOO_LONG
            while line and not line.endswith("\n"):
                line = stream.readline(_BLOCK)
        else:
            yield number, NOT_TEXT if BAD_CHARACTER.search(line) else line
