"""A model's place, which is a local folder or a repository on the Hub, and the files there. This needs no torch."""

import dataclasses
import functools
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from onnxloss.errors import OnnxLossError
from onnxloss.store import cache, hub, layouts, model_config
from onnxloss.store.manifest import CONFIG_FILE, GENERATION_CONFIG_FILE, TOKENIZER_CONFIG_FILE, TOKENIZER_FILE

ADAPTER_CONFIG_FILE = "adapter_config.json"
# transformers reads the first of these that a model has.
WEIGHT_FORMS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_TOKENIZER_FILES = (TOKENIZER_FILE, TOKENIZER_CONFIG_FILE, "special_tokens_map.json", "added_tokens.json")
_VOCABULARY_SUFFIXES = (".txt", ".model", ".spm", ".tiktoken", ".codes", ".tokenizer", "vocab.json", "emoji.json")


@dataclass(frozen=True)
class Location:
    """Perhaps a folder inside the place. On the Hub, it stays with the commit that it first sees.

    Each `with_` method gives a local Location that holds what transformers needs for that purpose.
    """

    name: str
    revision: str | None = None
    subfolder: str | None = None

    def __str__(self) -> str:
        return f"{self.name}/{self.subfolder}" if self.subfolder else self.name

    @property
    def is_local(self) -> bool:
        return Path(self.name).is_dir()

    @property
    def folder(self) -> Path:
        """Of a local one."""
        return Path(self.name, self.subfolder or "")

    @functools.cached_property
    def root(self) -> "Location":
        return dataclasses.replace(self, subfolder=None) if self.subfolder else self

    @property
    def recorded_name(self) -> str:
        """One that still finds it from another working folder."""
        return str(Path(self.name).resolve()) if self.is_local else self.name

    @property
    def files(self) -> set[str]:
        """The names of those directly inside it, and of its further chat templates. Nothing is downloaded."""
        if self.is_local:
            return {file.relative_to(self.folder).as_posix() for file in layouts.files_in(self.folder)}
        folder = PurePosixPath(self.subfolder or "")
        paths = (path for path in map(PurePosixPath, self._repository.paths) if path.is_relative_to(folder))
        names = (str(path.relative_to(folder)) for path in paths)
        return {name for name in names if "/" not in name or layouts.is_chat_template(name)}

    def commit(self) -> str | None:
        """None for a local folder."""
        return None if self.is_local else self._repository.commit

    def state(self) -> object:
        """Changes whenever the model or its tokenizer does, and when the Hub lists a file that was not known of."""
        if self.is_local:
            return cache.stamp(layouts.model_files(self.folder))
        settings = {CONFIG_FILE, ADAPTER_CONFIG_FILE, GENERATION_CONFIG_FILE, *self._tokenizer_files()}
        return self.commit(), sorted(settings & self.files)

    def tokenizer_state(self) -> object:
        """As `state`, but a local folder's weights may change."""
        if not self.is_local:
            return self.state()
        names = filter(layouts.is_tokenizer_file, self.files)
        files = (self.folder / name for name in {CONFIG_FILE, *self._tokenizer_files(), *names})
        return cache.stamp(file for file in files if file.exists())

    def fetch(self, file: str) -> Path | None:
        """The file's local path. None only if there is no such file."""
        path = self._holding([file]).folder / file
        return path if path.is_file() else None

    def config_file(self) -> Path:
        """A model's config or an adapter's. Refuses a place that holds neither."""
        path = self.fetch(CONFIG_FILE) or self.fetch(ADAPTER_CONFIG_FILE)
        if path is None:
            self._ensure_sure_of(CONFIG_FILE)
            if ggufs := sorted(name for name in self.files if name.lower().endswith(".gguf")):
                raise OnnxLossError(
                    f"{self} holds GGUF files: {', '.join(ggufs)}. Name one by its type, as in {self.name}:Q4_0."
                )
            raise OnnxLossError(
                f"{self} has no {CONFIG_FILE}. Give an exported folder, an ONNX file, a transformers model or a LoRA "
                "adapter. If the model is in a folder inside it, name that with --subfolder."
            )
        return path

    def adapter_config_file(self) -> Path | None:
        self.config_file()
        return self.fetch(ADAPTER_CONFIG_FILE)

    def has_weights_here(self) -> bool:
        """Whether its weights are on this machine, or at least some of their shards."""
        folder = self.config_file().parent
        return any(any(folder.glob(pattern)) for pattern in ("model*.safetensors", "pytorch_model*.bin"))

    def has_tokenizer(self) -> bool:
        if any(map(layouts.is_tokenizer_file, self.files)):
            return True
        self._ensure_sure_of(TOKENIZER_CONFIG_FILE)
        return False

    def with_config(self, with_code: bool) -> "Location":
        if with_code:
            self._download_code(CONFIG_FILE)
        return self._holding([CONFIG_FILE])

    def with_weights(self, with_code: bool) -> "Location":
        here = self.with_config(with_code)
        if self.is_local:
            return here
        named = model_config.read_json(here.folder / CONFIG_FILE).get("transformers_weights")
        weights = named or next((name for name in WEIGHT_FORMS if name in self.files), None)
        if weights is None:
            self._ensure_sure_of(WEIGHT_FORMS[0])
            return here
        index = model_config.read_json(self.fetch(weights)) if weights.endswith(".json") else {}
        shards = sorted(set(index.get("weight_map", {}).values()))
        for shard in set(shards) - self.files:
            self._ensure_sure_of(shard)
        return self._holding([GENERATION_CONFIG_FILE, weights, *shards])

    def with_tokenizer(self, with_code: bool) -> "Location":
        """Most tokenizers need only tokenizer.json and its settings. For the others there is `with_vocabularies`."""
        self._ensure_sure_of(TOKENIZER_CONFIG_FILE)
        self.with_config(with_code)
        if with_code:
            self._download_code(TOKENIZER_CONFIG_FILE)
        if TOKENIZER_FILE not in self.files:
            if not any(map(_is_vocabulary, self.files)):
                self._ensure_sure_of(TOKENIZER_FILE)
            self.with_vocabularies()
        return self._holding(self._tokenizer_files())

    def with_vocabularies(self) -> "Location":
        return self._holding(filter(_is_vocabulary, self.files))

    @functools.cached_property
    def _repository(self) -> hub.Repository:
        return self.root._repository if self.subfolder else hub.repository(self.name, self.revision)

    def _holding(self, files: Iterable[str]) -> "Location":
        """A local one with those of `files` that exist."""
        if self.is_local:
            return self
        self._repository.download(map(self._inside, files))
        return Location(str(self._repository.snapshot), None, self.subfolder)

    def _tokenizer_files(self) -> list[str]:
        return [*_TOKENIZER_FILES, *filter(layouts.is_chat_template, self.files)]

    def _download_code(self, file: str) -> None:
        """The modules that `file` names, and those that they name. transformers looks for them at the top."""
        path = None if self.is_local else self.fetch(file)
        if path is None:
            return
        unread, seen = [path], set[str]()
        while unread:
            text = unread.pop().read_text(encoding="utf-8", errors="replace")
            named = {name for name in self.root.files - seen if name.endswith(".py") and name[:-3] in text}
            seen |= named
            unread += filter(None, map(self.root.fetch, sorted(named)))

    def _ensure_sure_of(self, file: str) -> None:
        """With the Hub out of reach, a file that was never downloaded may still exist."""
        if not self.is_local and self._repository.is_unsure_of(self._inside(file)):
            raise hub.no_answer(self.name, f"{self._inside(file)} has not been downloaded")

    def _inside(self, file: str) -> str:
        return str(PurePosixPath(self.subfolder or "", file))


def _is_vocabulary(name: str) -> bool:
    is_other = name in _TOKENIZER_FILES or name.lower().startswith(("licen", "notice", "readme", "requirements"))
    return not is_other and (layouts.is_tokenizer_file(name) or name.endswith(_VOCABULARY_SUFFIXES))
