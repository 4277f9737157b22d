"""From what a user typed to open streams: files, folders, patterns, standard input, gzip and encodings."""

import codecs
import contextlib
import glob
import gzip
import io
import sys
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from onnxloss.errors import OnnxLossError, warn

STDIN = "-"
FORMATS = {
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
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


@dataclass(frozen=True)
class Input:
    name: str  # for messages
    path: Path | None  # None for standard input

    @property
    def format(self) -> str | None:
        return format_of(Path(self.name))

    @property
    def rereadable(self) -> bool:
        return self.path is not None and self.path.is_file()


def format_of(path: Path) -> str | None:
    return FORMATS.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def expand(names: Sequence[str | Path], without: Path | None = None) -> list[Input]:
    """Folders and patterns in sorted order. `without` is left out of what they match."""
    inputs = []
    for name in map(str, names):
        path = Path(name).expanduser()
        if name == STDIN:
            inputs.append(Input("standard input", None))
        elif path.exists() and not path.is_dir():
            inputs.append(Input(name, path))
        else:
            matches = [path] if path.is_dir() else sorted(map(Path, glob.glob(str(path), recursive=True)))
            found = dict.fromkeys(file for match in matches for file in _files_in(match))
            files = [file for file in found if without is None or file.resolve() != without.resolve()]
            if not files:
                hint = " To score the words themselves, use `perplexity --text`, or - and a pipe." * (" " in name)
                raise OnnxLossError(f"{name} matches no file that can be read. Check the path.{hint}")
            inputs += [Input(str(file), file) for file in files]
    return inputs


def _files_in(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    visible = [
        file
        for file in sorted(path.rglob("*"))
        if file.is_file() and not any(part.startswith(".") for part in file.relative_to(path).parts)
    ]
    if other := [file.name for file in visible if format_of(file) is None]:
        warn(f"{path} holds {len(other)} file(s) of no known type, such as {other[0]}. Name them to read them.")
    return [file for file in visible if format_of(file)]


@contextlib.contextmanager
def open_bytes(source: Input) -> Iterator[Any]:
    """A binary stream that can `peek`, with gzip undone."""
    try:
        with contextlib.ExitStack() as stack:
            stream: Any = sys.stdin.buffer if source.path is None else stack.enter_context(source.path.open("rb"))
            stream = stream if hasattr(stream, "peek") else io.BufferedReader(stream)
            yield gzip.GzipFile(fileobj=stream) if stream.peek(2)[:2] == b"\x1f\x8b" else stream
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise OnnxLossError(f"{source.name} is a truncated or damaged gzip file. Fetch it again.") from error
    except UnicodeError as error:
        raise OnnxLossError(f"{source.name} is damaged, or needs another --encoding: {error}.") from error
    except OSError as error:
        raise OnnxLossError(f"Cannot read {source.name}: {error.strerror or error}.") from error


@contextlib.contextmanager
def as_text(stream: Any, encoding: str | None) -> Iterator[IO[str]]:
    """Any line end becomes \\n. Bytes that are not text become surrogates, so that their row can be named."""
    start = stream.peek(4)
    encoding = next((name for mark, name in _MARKS if start.startswith(mark)), encoding or "utf-8")
    try:
        text = io.TextIOWrapper(stream, encoding, errors="surrogateescape")
    except LookupError:
        raise OnnxLossError(f"Unknown encoding {encoding!r}. Try utf-8, cp1252 or utf-16-le.") from None
    try:
        yield text
    finally:
        text.detach()
