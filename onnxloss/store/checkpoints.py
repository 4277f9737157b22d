"""Where a transformers checkpoint or a LoRA adapter lies. This needs no torch."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from onnxloss.errors import OnnxLossError
from onnxloss.store import hub, layouts, model_config
from onnxloss.store.manifest import CONFIG_FILE, TOKENIZER_CONFIG_FILE, TOKENIZER_FILE

ADAPTER_CONFIG_FILE = "adapter_config.json"
_WEIGHT_PATTERNS = ("model*.safetensors", "pytorch_model*.bin")


@dataclass(frozen=True)
class Location:
    """A local folder or a repository on the Hub, and perhaps a folder inside it."""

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

    @property
    def root(self) -> "Location":
        return dataclasses.replace(self, subfolder=None)

    @property
    def recorded_name(self) -> str:
        """One that still finds it from another working folder."""
        return str(Path(self.name).resolve()) if self.is_local else self.name

    def fetch(self, file: str, optional: bool = False) -> Path | None:
        return hub.fetch(self.name, self._inside(file), self.revision, optional=optional)

    def already_here(self, file: str) -> Path | None:
        return hub.already_here(self.name, self._inside(file), self.revision)

    def fetch_optional(self, file: str) -> Path | None:
        """`fetch` for a file that few repositories have. The Hub is asked once for each commit, if it is in reach."""
        if self.is_local:
            return self.fetch(file)
        here = self.already_here(file)
        if here or hub.is_known_to_lack(self.name, self._inside(file), self.revision) or hub.out_of_reach(self.name):
            return here
        return self.fetch(file, optional=True)

    def config_file(self) -> Path:
        """A model's config or an adapter's. Refuses a place that holds neither."""
        # One that is here comes first. With no network, the Hub's client would wait and retry for the other.
        first, second = sorted((CONFIG_FILE, ADAPTER_CONFIG_FILE), key=lambda file: self.already_here(file) is None)
        path = self.fetch(first, optional=True) or self.fetch(second, optional=True)
        path = path or self.fetch(CONFIG_FILE)  # for the Hub's own error, if it has one
        if path is None:
            raise OnnxLossError(
                f"{self} has no {CONFIG_FILE}. Give an exported folder, an ONNX file, a transformers model or a LoRA "
                "adapter. If the model is in a folder inside it, name that with --subfolder."
            )
        return path

    def adapter_config_file(self) -> Path | None:
        self.config_file()  # it also learns the Hub's newest commit
        return self.fetch_optional(ADAPTER_CONFIG_FILE)

    def commit(self) -> str | None:
        """The commit that `revision` stands for now. None for a local folder."""
        if self.is_local:
            return None
        depth = len(PurePosixPath(self.subfolder or "").parts)
        return self.config_file().parents[depth].name  # the Hub's cache keeps files in snapshots/COMMIT/

    def has_weights_here(self) -> bool:
        """Whether its weights are on this machine, or at least some of their shards."""
        folder = self.config_file().parent
        return any(any(folder.glob(pattern)) for pattern in _WEIGHT_PATTERNS)

    def has_tokenizer(self) -> bool:
        if self.is_local:
            return bool(layouts.tokenizer_files(self.folder))
        return any(map(self.fetch_optional, (TOKENIZER_CONFIG_FILE, TOKENIZER_FILE)))

    def _inside(self, file: str) -> str:
        return str(PurePosixPath(self.subfolder or "", file))


@dataclass(frozen=True)
class Checkpoint:
    """A model's weights, and the adapter to apply to them, if any. A folder may hold both."""

    weights: Location
    adapter: Location | None = None

    def tokenizer_location(self) -> Location:
        """The nearest that has one: an adapter's own, and a subfolder's own, come first."""
        places = [self.adapter, self.weights] if self.adapter else [self.weights]
        *nearer, last = dict.fromkeys(location for place in places for location in (place, place.root))
        return next((location for location in nearer if location.has_tokenizer()), last)


def find(given: Location, base: Location | None = None) -> Checkpoint:
    """`base` stands in for the model that an adapter names."""
    adapter_config = given.adapter_config_file()
    if adapter_config is None:
        if base is not None:
            raise OnnxLossError(f"--base names the model under an adapter, and {given} is no adapter. Leave it out.")
        return Checkpoint(given)
    if given.is_local and given.has_weights_here() and base is None:
        return Checkpoint(given, given)
    if base is None:
        base = _named_base(given, adapter_config)
    if base != given and base.adapter_config_file() is not None:
        raise OnnxLossError(
            f"{base}, the base of {given}, is an adapter too. Merge that one with peft's merge_and_unload(), save it, "
            "and pass it as --base."
        )
    return Checkpoint(base, given)


def _named_base(adapter: Location, config_file: Path) -> Location:
    config = model_config.read_json(config_file)
    name = config.get("base_model_name_or_path")
    if not name or not isinstance(name, str):
        raise OnnxLossError(f"The adapter {adapter} does not name its base model. Name it with --base.")
    base = Location(name, None if Path(name).is_dir() else config.get("revision"))
    try:
        base.config_file()
    except OnnxLossError as error:
        raise OnnxLossError(
            f"The adapter {adapter} was made for {name}, which cannot be found. Say where it is with --base. {error}"
        ) from error
    return base
