"""JSON that is written as it is sent. As Python objects, a long reply would take thirty times the memory."""

from collections.abc import Iterator
from typing import Any

import orjson

_CHUNK_BYTES = 2**19


class Lazy(dict[str, Any]):
    """An object that may hold iterators, which become lists, and others of its kind."""


def chunks(reply: Any) -> Iterator[tuple[bytes, bool]]:
    """Each with whether more follow."""
    chunk = bytearray()
    for part in _parts(reply):
        chunk += part
        if len(chunk) >= _CHUNK_BYTES:
            yield bytes(chunk), True
            chunk.clear()
    yield bytes(chunk), False


def _parts(value: Any) -> Iterator[bytes]:
    if isinstance(value, Lazy):
        yield b"{"
        for index, (name, member) in enumerate(value.items()):
            yield (b"," if index else b"") + orjson.dumps(name) + b":"
            yield from _parts(member)
        yield b"}"
    elif isinstance(value, Iterator):
        yield b"["
        for index, item in enumerate(value):
            yield b"," if index else b""
            yield from _parts(item)
        yield b"]"
    else:
        yield orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS)
