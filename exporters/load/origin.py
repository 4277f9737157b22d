"""Where a model comes from, as the user said it. This needs no torch."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxloss.errors import OnnxLossError
from onnxloss.options.models import SourceOptions
from onnxloss.scoring import tasks
from onnxloss.store import checkpoints, hub
from onnxloss.store.checkpoints import Checkpoint
from onnxloss.store.gguf_location import locate
from onnxloss.store.location import Location


@dataclass(frozen=True)
class Origin:
    model: Any  # a Hub name, a folder or a torch module
    revision: str | None = None
    subfolder: str | None = None
    base: Location | None = None  # in place of the one that an adapter names
    trust_remote_code: bool = False
    task: str | None = None  # None leaves it to the checkpoint

    def __post_init__(self) -> None:
        if self.task is not None:
            tasks.named(self.task)
        if self.revision is not None and hub.is_local(self.model):
            raise OnnxLossError("--revision picks a commit on the Hub, and this model is not from there. Leave it out.")
        if self.is_live and (self.subfolder or self.base):
            raise OnnxLossError("subfolder and base are for a name or a folder, and this model is loaded already.")
        if self.subfolder and (Path(self.subfolder).is_absolute() or ".." in Path(self.subfolder).parts):
            raise OnnxLossError(f"--subfolder names a folder inside the model's, and {self.subfolder} is not one.")
        if self.subfolder and Path(self.model).exists() and not self.path.is_dir():
            raise OnnxLossError(f"{self.model} has no folder {self.subfolder}. Check --subfolder.")

    @classmethod
    def of(cls, model: Any, options: SourceOptions) -> "Origin":
        subfolder, base = Path(options.subfolder or ""), None if options.base is None else locate(str(options.base))
        inside = subfolder.as_posix() if subfolder.parts else None
        return cls(model, options.revision, inside, base, options.trust_remote_code, options.task)

    @property
    def is_live(self) -> bool:
        return not isinstance(self.model, str | Path)

    @property
    def name(self) -> str | None:
        """For a live model, the name that it was loaded from, whatever has happened to it since."""
        name = getattr(self.model, "name_or_path", None) if self.is_live else self.model
        return (Location(str(name)) if self.is_live else self.location).recorded_name if name else None

    @functools.cached_property
    def location(self) -> Location:
        """A live model has no `location`, `path` or `checkpoint`."""
        return locate(str(self.model), self.revision, self.subfolder)

    @property
    def path(self) -> Path:
        """Where it would be on this machine."""
        return self.location.folder

    @functools.cached_property
    def checkpoint(self) -> Checkpoint:
        return checkpoints.find(self.location, self.base)
