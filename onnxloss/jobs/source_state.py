"""What the cache of exports is keyed by. Each source has a name, and a state that changes when any result could.

A source that an earlier release could key rightly keeps its key, so that its entry and its unfinished runs stay.
"""

import dataclasses
import importlib.util
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from onnxloss.errors import require_torch
from onnxloss.exporters.origin import Origin
from onnxloss.store import cache, chat_files, hub, layouts, model_config
from onnxloss.store.checkpoints import Location
from onnxloss.store.manifest import CONFIG_FILE, TOKENIZER_CONFIG_FILE, TOKENIZER_FILE, Source

NameAndState = tuple[str, object]


def of_named_model(origin: Origin) -> NameAndState:
    """A Hub name or a folder, of a checkpoint or of an adapter."""
    given, checkpoint = origin.location, origin.checkpoint
    name, state = _of_location(given)
    if checkpoint.weights != given:
        base_name, base_state = _of_location(checkpoint.weights)
        name, state = f"{name}+{cache.digest(base_name)[:8]}", (state, base_state)
    # A repository's own code can compute otherwise than the class that transformers has for it.
    if origin.trust_remote_code and any(map(_has_own_code, (given, checkpoint.weights))):
        name += "+code"
    return name, state


def _of_location(location: Location) -> NameAndState:
    name = str(dataclasses.replace(location, name=location.recorded_name))
    if not location.is_local:
        return name if location.revision is None else f"{name}@{location.revision}", location.commit()
    state = _stamp_of_folders([location.folder])
    if location.subfolder:  # the tokenizer may be the one above it
        state = (state, cache.stamp(layouts.tokenizer_files(location.root.folder)))
    return name, state


def of_live_model(model: Any, with_own_tokenizer: bool) -> NameAndState:
    """Its state is in its name too, or two of one class would evict each other."""
    require_torch("Exporting")
    from onnxloss.exporters import behaviour, inspection, loading

    origin = Origin(model)
    module = loading.load(origin)
    digests = (inspection.fingerprint, inspection.buffers_digest, inspection.settings_digest, behaviour.probe_digest)
    state: list[object] = [digest(module) for digest in digests]
    if with_own_tokenizer and origin.name is not None and Path(origin.name).is_dir():
        state.append(cache.stamp(layouts.tokenizer_files(Path(origin.name))))
    state.append(origin.name)
    return f"{type(module).__name__}-{cache.digest(state)[:8]}", state


def of_onnx_file(file: Path) -> object:
    """Where transformers is installed, it builds the tokenizer."""
    return _stamp_of_folders(layouts.folders_beside(file)), importlib.util.find_spec("transformers") is not None


def has_changed(source: Source) -> bool:
    """Only its graph says which files hold an ONNX model's weights, so those are listed when it is attached."""
    files = list(map(Path, source.files))
    return bool(files) and (not all(map(Path.exists, files)) or cache.stamp(files) != source.state)


def has_another_template(cached: Path, sources: Sequence[Path], tokenizer: Any) -> bool:
    """Whether a chat template's file has been edited. It is in no key, since earlier releases' keys lack it.

    `sources` are the local folders where the model's own tokenizer may be, the nearest first.
    """
    if tokenizer is not None:
        chosen = Path(tokenizer) if isinstance(tokenizer, str | Path) else None
        sources = [] if chosen is None else [chosen.parent if chosen.name == TOKENIZER_FILE else chosen]
    source = next((folder for folder in sources if folder.is_dir() and layouts.tokenizer_files(folder)), None)
    templates = chat_files.in_own_files(source) if source and (cached / TOKENIZER_FILE).exists() else {}
    return bool(templates) and templates != chat_files.read(cached)


def of_tokenizer(tokenizer: Any) -> NameAndState:
    """The one that the user chose, if any."""
    if tokenizer is None:
        return str(None), None
    if not isinstance(tokenizer, str | Path):
        from onnxloss.exporters import hf_tokenizer

        own = hf_tokenizer.load(Origin(None), tokenizer).tokenizer
        return hf_tokenizer.digest(own), own.chat_template or None
    path = Path(tokenizer)
    if path.is_dir():
        return str(tokenizer), cache.stamp(layouts.model_files(path))
    if path.is_file():
        configs = [*layouts.tokenizer_files(path.parent), *path.parent.glob(CONFIG_FILE)]
        return str(tokenizer), cache.stamp([path, *configs])
    return str(tokenizer), hub.tokenizer_commit(str(tokenizer))


def _stamp_of_folders(folders: list[Path]) -> object:
    """generation_config.json counts only for what it says beyond config.json."""
    stamp = cache.stamp(file for folder in folders for file in layouts.model_files(folder))
    config = model_config.read(folders)
    settings = model_config.generation_settings(folders)
    beyond_config = {name: value for name, value in settings.items() if value != config.get(name)}
    return (stamp, beyond_config) if beyond_config else stamp


def _has_own_code(location: Location) -> bool:
    configs = map(location.already_here, (CONFIG_FILE, TOKENIZER_CONFIG_FILE))
    return any("auto_map" in model_config.read_json(config) for config in configs)
