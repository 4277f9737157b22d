"""From what a user typed to open streams: files, folders, patterns, standard input, gzip and encodings."""

import codecs
import contextlib
import glob
import gzip
import io
import json
import sys
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from onnxloss.errors import OnnxLossError, warn

STDIN = "-"
FORMAT_BY_SUFFIX = {
    ".txt": "text",
    ".text": "text",
    ".raw": "text",
    ".md": "text",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
}
_GZIP_SIGNATURE = b"\x1f\x8b"
_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)


@dataclass(frozen=True)
class InputFile:
    name: str  # as the user knows it
    path: Path | None  # None for standard input

    @property
    def format(self) -> str | None:
        return format_of(Path(self.name))

    @property
    def can_be_read_twice(self) -> bool:
        """False for a pipe."""
        return self.path is not None and self.path.is_file()


def format_of(path: Path) -> str | None:
    without_gz = path.name.lower().removesuffix(".gz")
    return FORMAT_BY_SUFFIX.get(Path(without_gz).suffix)


def expand(names: Sequence[str | Path], leave_out: Path | None = None) -> list[InputFile]:
    """Each name's files, with folders and patterns in sorted order. Those never match `leave_out`."""
    inputs = []
    for name in map(str, names):
        path = Path(name).expanduser()
        if name == STDIN:
            inputs.append(InputFile("standard input", None))
        elif path.exists() and not path.is_dir():
            inputs.append(InputFile(name, path))
        else:
            inputs += [InputFile(str(file), file) for file in _matching_files(name, leave_out)]
    return inputs


def _matching_files(name: str, leave_out: Path | None) -> list[Path]:
    path = Path(name).expanduser()
    matches = [path] if path.is_dir() else sorted(map(Path, glob.glob(str(path), recursive=True)))
    files: list[Path] = []
    for match in matches:
        files += _files_in_folder(match) if match.is_dir() else [match]
    files = list(dict.fromkeys(files))  # a pattern can match both a folder and the files in it
    if leave_out is not None:
        files = [file for file in files if file.resolve() != leave_out.resolve()]
    if not files:
        message = f"{name} matches no file that can be read. Check the path."
        if " " in name:
            message += " To score the words themselves, use `perplexity --text`, or - and a pipe."
        raise OnnxLossError(message)
    return files


def _files_in_folder(folder: Path) -> list[Path]:
    """Those of a known format, at any depth. Hidden files and folders are passed over."""
    visible = []
    for file in sorted(folder.rglob("*")):
        is_hidden = any(part.startswith(".") for part in file.relative_to(folder).parts)
        if file.is_file() and not is_hidden:
            visible.append(file)
    unknown = [file.name for file in visible if format_of(file) is None]
    if unknown:
        warn(f"{folder} holds {len(unknown)} file(s) of no known type, such as {unknown[0]}. Name them to read them.")
    return [file for file in visible if format_of(file)]


@contextlib.contextmanager
def open_bytes(file: InputFile) -> Iterator[Any]:
    """A binary stream that can `peek`, with gzip undone. Errors in reading it are reported with the file's name."""
    try:
        with contextlib.ExitStack() as stack:
            stream: Any = sys.stdin.buffer if file.path is None else stack.enter_context(file.path.open("rb"))
            if not hasattr(stream, "peek"):
                stream = io.BufferedReader(stream)
            is_gzip = stream.peek(len(_GZIP_SIGNATURE)).startswith(_GZIP_SIGNATURE)
            yield gzip.GzipFile(fileobj=stream) if is_gzip else stream
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise OnnxLossError(f"{file.name} is a truncated or damaged gzip file. Fetch it again.") from error
    except UnicodeError as error:
        raise OnnxLossError(f"{file.name} is damaged, or needs another --encoding: {error}.") from error
    except OSError as error:
        raise OnnxLossError(f"Cannot read {file.name}: {error.strerror or error}.") from error


@contextlib.contextmanager
def decoded(stream: Any, encoding: str | None) -> Iterator[IO[str]]:
    """The stream as text, in the encoding that its byte-order mark names, else in `encoding`, else in UTF-8.

    Any line end becomes \\n. Bytes that are not text become surrogates, so that their line can be named.
    """
    start = stream.peek(4)
    if start.startswith(_BYTE_ORDER_MARKS):
        encoding = json.detect_encoding(start)
    try:
        text = io.TextIOWrapper(stream, encoding or "utf-8", errors="surrogateescape")
    except LookupError:
        raise OnnxLossError(f"Unknown encoding {encoding!r}. Try utf-8, cp1252 or utf-16-le.") from None
    try:
        yield text
    finally:
        text.detach()  # or it would close the stream, which may be standard input
