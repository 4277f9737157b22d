"""Load and name the models of a comparison, whatever the user gave for each."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxloss.checks.compare.comparison import Description
from onnxloss.checks.compare.saved_base import SavedBase
from onnxloss.errors import OnnxLossError
from onnxloss.exporters.load.origin import Origin
from onnxloss.jobs.load import find_folder, load_model
from onnxloss.notices import Notice, warn
from onnxloss.options.models import LoadOptions
from onnxloss.scoring import tasks
from onnxloss.scoring.model import Model
from onnxloss.store import layouts
from onnxloss.store.gguf_location import GgufLocation


@dataclass(frozen=True)
class Side:
    """One of the models, as the user named it."""

    model: Any
    loading: LoadOptions

    @property
    def _origin(self) -> Origin:
        return Origin.of(self.model, dataclasses.replace(self.loading, base=None))

    @property
    def is_exported(self) -> bool:
        if self._origin.is_live:
            return isinstance(self.model, Model)
        return layouts.our_folder(self._origin.path) is not None

    @property
    def is_onnx(self) -> bool:
        return self.is_exported or (not self._origin.is_live and layouts.onnx_file(self._origin.path) is not None)

    @property
    def is_adapter(self) -> bool:
        origin = self._origin
        return not origin.is_live and not self.is_onnx and origin.location.adapter_config_file() is not None

    @property
    def lacks_tokenizer(self) -> bool:
        """Quantisers write a bare ONNX file, and trainers often save only the weights."""
        origin = self._origin
        if origin.is_live or not origin.path.exists() or self.loading.tokenizer or self.is_exported or self.is_adapter:
            return False
        if isinstance(origin.location, GgufLocation):
            return False
        file = layouts.onnx_file(origin.path)
        folders = [origin.path, origin.location.root.folder] if file is None else layouts.folders_beside(file)
        return not any(folder.is_dir() and layouts.tokenizer_files(folder) for folder in folders)

    def load(self, borrowed_tokenizer: Path | None = None) -> Model:
        """Every side is given the one tokenizer, precision and base for an adapter. Each takes what it can use."""
        if isinstance(self.model, Model):
            return self.model
        tokenizer = None if self.is_exported else self.loading.tokenizer or borrowed_tokenizer
        base = self.loading.base if self.is_adapter else None
        precision = None if self.is_onnx else self.loading.precision
        model = load_model(
            self.model, dataclasses.replace(self.loading, tokenizer=tokenizer, base=base, precision=precision)
        )
        model.engine.runner.close()  # a device has opened it, to prove itself
        return model


@dataclass(frozen=True)
class LoadedSide:
    description: Description
    model: Model
    notices: list[Notice]  # about this model alone


def load_all(base: Side, others: Sequence[Side]) -> tuple[LoadedSide, list[LoadedSide]]:
    _refuse_unused_options([base, *others])
    base_model = base.load()
    models = [base_model, *(other.load(base_model.folder if other.lacks_tokenizer else None) for other in others)]
    names = _names([base, *others], models)
    first = LoadedSide(Description.of(names[0], base_model, not base.is_onnx), base_model, base_model.notices)
    return first, _beside(names[0], base_model.task, others, models[1:], names[1:])


def load_others(base: SavedBase, others: Sequence[Side]) -> list[LoadedSide]:
    _refuse_unused_options(others)
    models = [other.load(base.lend_tokenizer() if other.lacks_tokenizer else None) for other in others]
    return _beside(base.description.name, base.run.manifest.model.task, others, models, _names(others, models))


def _beside(
    base_name: str, base_task: str, sides: Sequence[Side], models: Sequence[Model], names: Sequence[str]
) -> list[LoadedSide]:
    borrowed = Notice("borrowed-tokenizer", f"There is no tokenizer beside it, so it was given that of {base_name}.")
    loaded = []
    for side, model, name in zip(sides, models, names, strict=True):
        if model.task != base_task:
            raise OnnxLossError(
                f"{base_name} is {tasks.named(base_task).title} and {name} {model.engine.task.title}. Their figures "
                "measure different things, and do not compare. Give models of one task."
            )
        notices = [*model.notices, borrowed] if side.lacks_tokenizer else model.notices
        loaded.append(LoadedSide(Description.of(name, model, not side.is_onnx), model, notices))
    return loaded


def _names(sides: Sequence[Side], models: Sequence[Model]) -> list[str]:
    """The last part of each path, or as many parts as it takes to tell the models apart."""
    paths = [
        Path(side.model if isinstance(side.model, str | Path) else model.folder)
        for side, model in zip(sides, models, strict=True)
    ]

    def name(path: Path, side: Side, part_count: int) -> str:
        tail = str(Path(*path.parts[-part_count:]))
        return " ".join(filter(None, (tail, side.loading.subfolder, side.loading.revision)))

    for part_count in range(1, max(len(path.parts) for path in paths) + 1):
        names = [name(path, side, part_count) for path, side in zip(paths, sides, strict=True)]
        if len(set(names)) == len(names):
            return names
    return [name(path, side, 1) for path, side in zip(paths, sides, strict=True)]  # one model is named twice


def _refuse_unused_options(sides: Sequence[Side]) -> None:
    loading = sides[0].loading
    if loading.tokenizer is not None and all(side.is_exported for side in sides):
        raise OnnxLossError("The models are exported folders, with their own tokenizers. Leave out --tokenizer.")
    if loading.precision is not None and all(side.is_onnx and not isinstance(side.model, Model) for side in sides):
        for side in sides:
            find_folder(side.model, dataclasses.replace(side.loading, base=None), loading.run)  # refuses another one
    if loading.base is not None and not any(side.is_adapter for side in sides):
        raise OnnxLossError("No model here is an adapter. Leave out --adapter-base.")
    if all(isinstance(side.model, Model) for side in sides) and loading != LoadOptions():
        warn("The models are loaded already, so the keywords for `load` have no effect.")
