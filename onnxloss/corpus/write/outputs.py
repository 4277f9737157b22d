"""The files that a scoring run writes: one for all its inputs, or one for each, and the journal beside them."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from onnxloss.corpus.read import sources, streams
from onnxloss.corpus.read.sources import JOURNAL_SUFFIX, InputFile
from onnxloss.corpus.write import writers
from onnxloss.errors import OnnxLossError
from onnxloss.notices import warn

_SUFFIX_FOR_UNWRITABLE = {"text": ".jsonl", "arrow": ".parquet", None: ".jsonl"}


@dataclass(frozen=True)
class OutputFile:
    path: Path
    format: str
    inputs: range  # the indices of those whose records it takes
    key: str = ""  # its name in the journal


@dataclass(frozen=True)
class Destination:
    """What the user gave as -o."""

    path: Path
    is_folder: bool

    @classmethod
    def named(cls, name: str | Path) -> "Destination":
        """A folder is one that exists, or a name that ends in a slash."""
        destination = cls(Path(name), str(name).endswith(("/", os.sep)) or Path(name).is_dir())
        if not destination.is_folder:
            writers.format_for(destination.path)
        elif destination.path.exists() and not destination.path.is_dir():
            raise OnnxLossError(f"{destination.path} is a file, so it cannot hold shards. Choose another -o.")
        return destination

    @property
    def journal(self) -> Path:
        return sources.journal_of(self.path, self.is_folder)

    def neighbouring_journals(self) -> list[Path]:
        """Those of other runs, whose outputs are in the same folder as this one."""
        folder = self.path.absolute().parent
        found = [*folder.glob(f".*{JOURNAL_SUFFIX}"), *folder.glob(f"*/{JOURNAL_SUFFIX}")]
        return sorted(path for path in found if path.is_file() and path != self.journal.absolute())

    def files(self, inputs: Sequence[InputFile]) -> list[OutputFile]:
        paths = [file.path for file in inputs if file.path is not None]
        if not self.is_folder:
            if self.path.exists() and any(map(self.path.samefile, paths)):
                raise OnnxLossError(f"{self.path} is also an input, and is never overwritten. Choose another -o.")
            return [OutputFile(self.path, writers.format_for(self.path), range(len(inputs)))]
        if len(paths) < len(inputs) or not all(path.is_file() for path in paths):
            raise OnnxLossError("-o with a folder names each output after its input file. Give -o a file's name.")
        for path in paths:
            if path.resolve().is_relative_to(self.path.resolve()):
                raise OnnxLossError(f"{path} is an input, and lies in {self.path}. Choose another folder for -o.")
        return self._shards(inputs, paths)

    def warn_of_other_files(self, outputs: Sequence[OutputFile]) -> None:
        """Whoever reads the folder would take an earlier run's shards for this one's."""
        own = {output.path for output in outputs}
        found = self.path.rglob("[!.]*") if self.is_folder else ()
        if others := sorted(path for path in found if path not in own and sources.format_of(path) and path.is_file()):
            warn(f"{self.path} also holds {len(others):,} file(s) that this run does not write, such as {others[0]}.")

    def _shards(self, inputs: Sequence[InputFile], paths: Sequence[Path]) -> list[OutputFile]:
        """Names count from the deepest folder that holds all that the user named."""
        roots = [os.path.abspath(file.root or path.parent) for file, path in zip(inputs, paths, strict=True)]
        try:
            root = os.path.commonpath(roots) if roots else ""
        except ValueError:
            raise OnnxLossError(
                "The inputs are on several drives, so no folder holds them all for the outputs to be named from. "
                "Score each drive's with its own -o, or give -o a file's name."
            ) from None
        shards: dict[Path, OutputFile] = {}
        for index, (file, path) in enumerate(zip(inputs, paths, strict=True)):
            name = _writable_name(Path(os.path.relpath(path, root)))
            if name in shards:
                earlier = inputs[shards[name].inputs[0]].name
                raise OnnxLossError(f"Both {earlier} and {file.name} would go to {self.path / name}. Leave one out.")
            output_format = _form_of_json(file) if file.format == "json" else writers.format_for(name)
            shards[name] = OutputFile(self.path / name, output_format, range(index, index + 1), f"/{name.as_posix()}")
        return list(shards.values())


def _writable_name(name: Path) -> Path:
    """Plain text has no place for figures, and Arrow is not written. Parquet does its own compression."""
    input_format = sources.format_of(name)
    compression = name.suffix if sources.compression_of(name) else ""
    bare = name.with_suffix("") if compression else name
    if input_format in _SUFFIX_FOR_UNWRITABLE:
        stem = bare.name if input_format is None else bare.stem
        bare = bare.with_name(stem + _SUFFIX_FOR_UNWRITABLE[input_format])
    return bare if sources.format_of(bare) == "parquet" else bare.with_name(bare.name + compression)


def _form_of_json(file: InputFile) -> str:
    """An array stays one. Many corpora keep JSON Lines under the name .json."""
    with streams.open_bytes(file) as stream:
        return "json" if streams.opening(stream.peek(1)).startswith(b"[") else "jsonl"
