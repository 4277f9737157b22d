"""From what a user typed to input files: files, folders, patterns and standard input."""

import glob
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxloss.errors import OnnxLossError
from onnxloss.notices import refuse_unless_allowed

STDIN = "-"
JOURNAL_SUFFIX = ".onnxloss"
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
# What lies in a folder, and is never the corpus: pictures, scripts, checksums, and the marks that other programs leave.
_NEVER_DATA = re.compile(
    r".*\.(png|jpe?g|gif|svg|webp|crc|md5|sha\d+|lock|pyc?|sh|r|ipynb|ya?ml|toml|dvc|cff|bib)|.*:zone\.identifier"
    r"|(md5|sha\d+)sums|(readme|licen[cs]e|copying|notice)(-\w+|\.rst)?|makefile|nohup\.out"
    r"|_(success|(common_)?metadata|(started|committed)_.*)|thumbs\.db|desktop\.ini",
    re.IGNORECASE,
)
# What describes files of rows, beside or above which it lies. Elsewhere these may be texts like any other.
_ABOUT_ROWS = re.compile(
    r"((readme|licen[cs]e)([-_.].*)?|notice|citation|changelog|contributing|requirements)\.(md|txt)"
    r"|dataset_infos?\.json|.*\.html",
    re.IGNORECASE,
)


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


def journal_of(output: Path, is_folder: bool) -> Path:
    return output / JOURNAL_SUFFIX if is_folder else output.with_name(f".{output.name}{JOURNAL_SUFFIX}")


def expand(names: Sequence[str | Path], leave_out: Sequence[Path] = ()) -> list[InputFile]:
    """Each name's files, with folders and patterns in sorted order. Those never match one of `leave_out`."""
    inputs: list[InputFile] = []
    passed_over: list[Path] = []
    for name in map(str, names):
        path = Path(name).expanduser()
        if name == STDIN:
            inputs.append(InputFile("standard input", None))
        elif path.exists() and not path.is_dir():
            inputs.append(InputFile(name, path))
        else:
            before_wildcard = Path(*itertools.takewhile(lambda part: glob.escape(part) == part, path.parts))
            root = path if path.is_dir() else before_wildcard
            files, unreadable = _matching_files(name, leave_out)
            _refuse_earlier_outputs(name, files, root)
            inputs += [InputFile(str(file), file, root) for file in files]
            passed_over += unreadable
    if missed := sorted(set(passed_over) - {file.path for file in inputs}):
        what = "is of no known type" if missed[0].exists() else "is a link to nothing"
        refuse_unless_allowed(
            "skipped-files",
            f"{len(missed):,} file(s) of the input would be left out, such as {missed[0]}, which {what}.",
            "Name the files that you mean, with a pattern such as 'data/*.jsonl' or 'data/part-*'.",
        )
    return inputs


def _matching_files(name: str, leave_out: Sequence[Path]) -> tuple[list[Path], list[Path]]:
    """Those to read, and those in a folder that may be data and cannot be read."""
    path = Path(name).expanduser()
    matches = [path] if path.is_dir() else sorted(map(Path, glob.glob(str(path), recursive=True)))
    is_readable: dict[Path, bool] = {}  # a pattern can match both a folder and the files in it
    for match in matches:
        if match.is_dir():
            for file in _data_in(match, leave_out):
                is_readable.setdefault(file, format_of(file) is not None and file.exists())
        elif not _lies_in(match, leave_out):
            is_readable[match] = True
    if not any(is_readable.values()):
        message = f"{name} matches no file that can be read. Check the path."
        if is_readable:
            message += f" To read files of no known type, such as {next(iter(is_readable))}, name them or a pattern."
        if " " in name:
            message += " To score the words themselves, use --text, or - and a pipe. In Python, use Model.score."
        raise OnnxLossError(message)
    return [file for file, can in is_readable.items() if can], [file for file, can in is_readable.items() if not can]


def _lies_in(file: Path, outputs: Sequence[Path]) -> bool:
    return any(file.resolve().is_relative_to(output.resolve()) for output in outputs)


def _data_in(folder: Path, leave_out: Sequence[Path]) -> list[Path]:
    """Its files at any depth, without those that are known to be no part of a corpus."""
    try:
        found = sorted(file for file in _visible_files(folder, set()) if not _lies_in(file, leave_out))
    except OSError as error:
        raise OnnxLossError(f"Cannot read {error.filename}: {error.strerror}.") from error
    real_files = {file.resolve() for file in found if not file.is_symlink()}
    found = [file for file in found if not (file.is_symlink() and file.resolve() in real_files)]
    files = [file for file in found if not _NEVER_DATA.fullmatch(file.name) and not _is_kept_by_datasets(file)]
    above_rows = {above for file in files if format_of(file) not in (None, "text") for above in file.parents}
    return [file for file in files if not (file.parent in above_rows and _ABOUT_ROWS.fullmatch(file.name))]


def _visible_files(folder: Path, seen: set[Path], inside: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Each folder once, by its own name if it can. A link is followed, unless it leads above where it lies."""
    real = folder.resolve()
    if real in seen or any(place.is_relative_to(real) for place in inside):
        return
    seen.add(real)
    for entry in sorted(folder.iterdir(), key=lambda entry: (entry.is_symlink(), entry)):
        if entry.name.startswith(".") or entry.name == "__MACOSX":
            continue
        if entry.is_dir():
            yield from _visible_files(entry, seen, (*inside, real))
        elif entry.is_file() or entry.is_symlink():
            yield entry


def _refuse_earlier_outputs(name: str, files: Sequence[Path], root: Path) -> None:
    """Among other files, an output of `score` most likely repeats their rows. A folder of only outputs is meant."""
    folders = {folder for file in files for folder in file.parents if root in folder.parents}
    of_shards = {folder for folder in folders if journal_of(folder, is_folder=True).is_file()}
    outputs = [f for f in files if journal_of(f, is_folder=False).is_file() or not of_shards.isdisjoint(f.parents)]
    if 0 < len(outputs) < len(files):
        refuse_unless_allowed(
            "earlier-output",
            f"{name} holds the output of an earlier run, such as {outputs[0]}, which would be read as input too.",
            "Move it away, or name the files that you mean.",
        )


def _is_kept_by_datasets(file: Path) -> bool:
    """Beside the data of `save_to_disk` lie its notes, and the rows again for each `map` that has been run on it."""
    is_note_or_cache = file.name in ("dataset_info.json", "state.json") or file.match("cache-*.arrow")
    return file.name == "dataset_dict.json" or (is_note_or_cache and any(file.parent.glob("data-*-of-*.arrow")))
