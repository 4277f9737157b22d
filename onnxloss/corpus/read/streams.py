"""Open an input as bytes, with any compression undone, and then as text."""

import bz2
import codecs
import contextlib
import io
import json
import lzma
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from onnxloss.corpus.read.formats import BAD_CHARACTER
from onnxloss.corpus.read.sources import InputFile, compression_of
from onnxloss.errors import OnnxLossError, first_line
from onnxloss.notices import warn

_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
# A table in a.parquet.gz is compressed inside. Where a name says nothing, xopen takes a text in "BZh" for bzip2.
_NOT_COMPRESSED = re.compile(rb"PAR1|ARROW1|BZh(?![1-9](1AY&SY|\x17rE8P))")
_SAMPLE_BYTES = 4096
# A whole line that is more than blanks, a byte-order mark or the brackets that open indented JSON.
_TELLING_LINE = re.compile(rb"[\s\0\[{\xef\xbb\xbf\xfe\xff]*+[^\n]+\n")
_CONTROL_CHARACTER = re.compile("\0+|[\x01-\x08\x0e-\x1a]")  # a crash can leave one long run of NULs in a text
_HEADER_CHARACTERS, _HEADER_CONTROLS = 128, 4  # an archive of text has its control characters in its header
_CONTROL_SHARE = 0.01  # in random bytes it is 0.09
_BINARY_THAT_OPENS_AS_TEXT = re.compile(rb"%PDF-|\x80[\x02-\x05]")  # PDF, and Python's pickles


@contextlib.contextmanager
def open_bytes(file: InputFile) -> Iterator[Any]:
    """A binary stream that can `peek`. Errors in reading it are reported with the file's name."""
    from xopen import xopen

    compression = compression_of(Path(file.name))
    try:
        with contextlib.ExitStack() as stack:
            stream: Any = sys.stdin.buffer if file.path is None else stack.enter_context(file.path.open("rb"))
            if not hasattr(stream, "peek") or not (stream.seekable() or stream.isatty()):
                stream = io.BufferedReader(_Pipe(stream))
            is_plain = _NOT_COMPRESSED.match(stream.peek(_SAMPLE_BYTES))
            unpacked = stream if is_plain else xopen(stream, "rb", threads=0, format=compression)
            yield stream if unpacked is stream else io.BufferedReader(_Unpacked(unpacked, file.name))
    except UnicodeError as error:
        raise OnnxLossError(f"{file.name} is damaged, or needs another --encoding: {error}.") from error
    except OSError as error:
        raise OnnxLossError(f"Cannot read {file.name}: {error.strerror or error}.") from error


class _Wrapper(io.RawIOBase):
    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def readable(self) -> bool:
        return True


class _Pipe(_Wrapper):
    """Gives what has arrived. Only the first read waits, until it has enough for `peek` to tell the format by."""

    def __init__(self, stream: Any) -> None:
        # A thread that waits in a buffered stream holds its lock, and Python could not close that as it exits.
        super().__init__(getattr(stream, "raw", stream))
        self._has_begun = False

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer)
        count = last_count = self._stream.readinto(view)
        while not self._has_begun and last_count and count < len(view) and not _TELLING_LINE.match(view[:count]):
            count += (last_count := self._stream.readinto(view[count:]))
        self._has_begun = True
        return count


class _Unpacked(_Wrapper):
    """Gives one error for those of the decompressors, which share no base class."""

    def __init__(self, stream: Any, file_name: str) -> None:
        super().__init__(stream)
        self._file_name = file_name
        if isinstance(stream, bz2.BZ2File | lzma.LZMAFile):  # they take a damaged later part for the end of the file
            stream._buffer.raw._trailing_error = ()  # type: ignore[union-attr]

    def readinto(self, buffer: Any) -> int:
        try:
            return self._stream.readinto(buffer)
        except Exception as error:
            raise OnnxLossError(
                f"{self._file_name} is a truncated or damaged gzip, zstd, bzip2 or xz file ({first_line(error)}). "
                "Fetch it again. If it is not compressed, give it a name that says so, such as one in .jsonl or .txt."
            ) from error


@contextlib.contextmanager
def decoded(stream: Any, file_name: str, encoding: str | None) -> Iterator[IO[str]]:
    """The stream as text, in the encoding that its byte-order mark names, else in `encoding`, else in UTF-8.

    Any line end becomes \\n. Bytes that are not text become surrogates, so that their line can be named.
    """
    start = stream.peek(_SAMPLE_BYTES)[:_SAMPLE_BYTES]
    if start.startswith(_BYTE_ORDER_MARKS):
        if encoding is not None and not encoding.lower().startswith("utf"):
            warn(f"--encoding has no effect on {file_name}, whose byte-order mark names another.")
        encoding = json.detect_encoding(start)
    try:
        text = io.TextIOWrapper(stream, encoding or "utf-8", errors="surrogateescape")
    except LookupError:
        raise OnnxLossError(f"Unknown encoding {encoding!r}. Try utf-8, cp1252 or utf-16-le.") from None
    try:
        if _is_binary(start, text.encoding):
            raise OnnxLossError(
                f"{file_name} is a binary file, not text. Unpack it, or save it as text, JSON Lines, CSV, Parquet or "
                "Arrow. If it is UTF-16 with no byte-order mark, pass --encoding utf-16-le."
            )
        yield text
    finally:
        text.detach()  # or it would close the stream, which may be standard input


def opening(first_bytes: bytes) -> bytes:
    """Without its NULs and its byte-order mark, the ASCII of UTF-16 and UTF-32 reads as that of UTF-8."""
    return first_bytes.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n")


def _is_binary(start: bytes, encoding: str) -> bool:
    """Parts of such a file can pass for lines of text, so it must not be skipped row by row.

    The libraries for this take an archive of text for text, and a text with a run of NULs for binary.
    """
    sample = codecs.getincrementaldecoder(encoding)("surrogateescape").decode(start)
    in_header, in_all = (len(_CONTROL_CHARACTER.findall(part)) for part in (sample[:_HEADER_CHARACTERS], sample))
    has_many_controls = in_header >= _HEADER_CONTROLS or in_all >= max(_HEADER_CONTROLS, _CONTROL_SHARE * len(sample))
    return bool(BAD_CHARACTER.search(sample) and (has_many_controls or _BINARY_THAT_OPENS_AS_TEXT.match(start)))
