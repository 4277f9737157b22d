"""Where a GGUF model lies: in a file here, or as `PLACE:TYPE` in a repository or a folder. This needs no torch."""

import functools
import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from onnxloss.errors import OnnxLossError
from onnxloss.store import cache, hub
from onnxloss.store.location import Location

_SUFFIX = ".gguf"
_WITH_TYPE = re.compile(r"(?P<place>..+):(?P<type>[\w./-]+)")  # so not a drive of Windows
_PART = re.compile(r"-\d{5}-of-(?P<count>\d{5})(?=\.gguf$)", re.IGNORECASE)


def locate(name: str, revision: str | None = None, subfolder: str | None = None) -> Location:
    """The place that a user's name for a model stands for, whether that is a GGUF model or not."""
    path = Path(name)
    if path.is_file():
        is_gguf = name.lower().endswith(_SUFFIX) or _begins_as_gguf(path)  # Ollama's files have no suffix
    else:
        is_gguf = not path.is_dir() and (name.lower().endswith(_SUFFIX) or _WITH_TYPE.fullmatch(name) is not None)
    return (GgufLocation if is_gguf else Location)(name, revision, subfolder)


def _begins_as_gguf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


@dataclass(frozen=True)
class GgufLocation(Location):
    """Its config and its tokenizer are inside it, so it has no other files."""

    @property
    def is_local(self) -> bool:
        return self._type is None or Path(self._place).is_dir()

    @property
    def root(self) -> Location:
        return self

    @property
    def files(self) -> set[str]:
        return set()

    @property
    def recorded_name(self) -> str:
        return str(self._first.absolute()) if self.is_local else self.name

    def state(self) -> object:
        return cache.stamp(self.parts()) if self.is_local else (self.commit(), str(self._first))

    def tokenizer_state(self) -> object:
        return self.state()

    def fetch(self, file: str) -> None:
        return None

    def adapter_config_file(self) -> None:
        return None

    def has_weights_here(self) -> bool:
        return True  # its config cannot be read without them

    def has_tokenizer(self) -> bool:
        return True

    def parts(self) -> list[Path]:
        """Its file, or all those of a split one, on this machine."""
        paths = [self._first]
        if split := _PART.search(self._first.name):
            names = (f"-{number + 1:05}-of-{split['count']}" for number in range(int(split["count"])))
            paths = [self._first.with_name(_PART.sub(name, self._first.name)) for name in names]
        if not self.is_local:
            self._repository.download(path.as_posix() for path in paths)
            paths = [self._repository.snapshot / path for path in paths]
        for path in paths:
            if not path.is_file():
                fix = (
                    "Put all its parts in one folder." if split else "Check the path. On the Hub, name it as REPO:TYPE."
                )
                raise OnnxLossError(f"{path} does not exist. {fix}")
        return paths

    @functools.cached_property
    def _repository(self) -> hub.Repository:
        return hub.repository(self._place, self.revision)

    @property
    def _type(self) -> str | None:
        named = None if Path(self.name).exists() else _WITH_TYPE.fullmatch(self.name)
        return named["type"] if named else None

    @property
    def _place(self) -> str:
        return self.name.rpartition(":")[0]

    @functools.cached_property
    def _first(self) -> Path:
        """Any one of its parts. On the Hub, by its path inside the repository."""
        if self._type is None:
            return Path(self.name)
        if not self.is_local:
            return Path(self._chosen_among(set(self._repository.paths)))
        folder = Path(self._place)
        return folder / self._chosen_among({file.relative_to(folder).as_posix() for file in folder.rglob("*")})

    def _chosen_among(self, paths: set[str]) -> str:
        """By its type, which ends its name, or by its whole name. An mmproj file is a model's part for images."""
        inside = (path for path in paths if PurePosixPath(path).is_relative_to(self.subfolder or ""))
        models = {_PART.sub("", path): path for path in sorted(inside, reverse=True) if path.lower().endswith(_SUFFIX)}
        wanted = _PART.sub("", str(self._type)).lower().removesuffix(_SUFFIX)
        ending = re.compile(rf"(^|[-_./]){re.escape(wanted)}\.gguf$")
        fitting = [name for name in models if ending.search(name.lower()) and "mmproj" not in name.lower()]
        fitting = [name for name in fitting if name.lower() == wanted + _SUFFIX] or fitting
        if len(fitting) == 1:
            return models[fitting[0]]
        if not models:
            raise OnnxLossError(f"{self._place} holds no GGUF file. Leave out :{self._type}, or check the name.")
        fault = "several GGUF files" if fitting else "no GGUF file"
        raise OnnxLossError(
            f"{self._place} has {fault} of type {self._type}. After the colon, name one of these, or the end of its "
            f"name: {', '.join(sorted(fitting or models))}."
        )
