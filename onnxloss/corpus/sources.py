"""From what a user typed to input files: files, folders, patterns and standard input."""

import glob
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxloss.errors import OnnxLossError
from onnxloss.notices import warn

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
    ".arrow": "arrow",
    ".feather": "arrow",
}
_COMPRESSION_BY_SUFFIX = {".gz": "gz", ".zst": "zst", ".zstd": "zst", ".bz2": "bz2", ".xz": "xz"}  # as xopen calls them


@dataclass(frozen=True)
class InputFile:
    name: str  # as the user knows it
    path: Path | None  # None for standard input, and for `rows`
    root: Path | None = None  # the folder that the user named, or the last one before a pattern's first wildcard
    rows: Sequence[Any] | None = None  # from --text, or from Python

    @property
    def format(self) -> str | None:
        return format_of(Path(self.name))

    @property
    def can_be_read_twice(self) -> bool:
        """False for a pipe."""
        return self.rows is not None or (self.path is not None and self.path.is_file())


def format_of(path: Path) -> str | None:
    name = path.stem if compression_of(path) else path.name
    return FORMAT_BY_SUFFIX.get(Path(name).suffix.lower())


def compression_of(path: Path) -> Any:
    return _COMPRESSION_BY_SUFFIX.get(path.suffix.lower())


def expand(names: Sequence[str | Path], leave_out: Path | None = None) -> list[InputFile]:
    """Each name's files, with folders and patterns in sorted order. Those never match `leave_out`, or a file in it."""
    inputs = []
    for name in map(str, names):
        path = Path(name).expanduser()
        if name == STDIN:
            inputs.append(InputFile("standard input", None))
        elif path.exists() and not path.is_dir():
            inputs.append(InputFile(name, path))
        else:
            root = Path(*itertools.takewhile(lambda part: glob.escape(part) == part, path.parts))
            inputs += [
                InputFile(str(file), file, path if path.is_dir() else root) for file in _matching_files(name, leave_out)
            ]
    return inputs


def _matching_files(name: str, leave_out: Path | None) -> list[Path]:
    path = Path(name).expanduser()
    matches = [path] if path.is_dir() else sorted(map(Path, glob.glob(str(path), recursive=True)))
    files: list[Path] = []
    for match in matches:
        files += _files_in_folder(match) if match.is_dir() else [match]
    files = list(dict.fromkeys(files))  # a pattern can match both a folder and the files in it
    if leave_out is not None:
        files = [file for file in files if not file.resolve().is_relative_to(leave_out.resolve())]
    if not files:
        message = f"{name} matches no file that can be read. Check the path."
        if " " in name:
            message += " To score the words themselves, use --text, or - and a pipe. In Python, use Model.score."
        raise OnnxLossError(message)
    return files


def _files_in_folder(folder: Path) -> list[Path]:
    """Those of a known format, at any depth. Hidden files and folders are passed over."""
    visible = []
    for file in sorted(folder.rglob("*")):
        is_hidden = any(part.startswith(".") for part in file.relative_to(folder).parts)
        if is_hidden or _is_kept_by_datasets(file):
            continue
        if file.is_file():
            visible.append(file)
        elif file.is_symlink():
            target = "a folder. Name it to read it" if file.exists() else "nothing"
            warn(f"{file} is left out, since it is a link to {target}.")
    unknown = [file.name for file in visible if format_of(file) is None]
    if unknown:
        warn(f"{folder} holds {len(unknown)} file(s) of no known type, such as {unknown[0]}. Name them to read them.")
    return [file for file in visible if format_of(file)]


def _is_kept_by_datasets(file: Path) -> bool:
    """Beside the data of `save_to_disk` lie its notes, and the rows again for each `map` that has been run on it."""
    is_note_or_cache = file.name in ("dataset_info.json", "state.json") or file.match("cache-*.arrow")
    return file.name == "dataset_dict.json" or (is_note_or_cache and any(file.parent.glob("data-*-of-*.arrow")))
