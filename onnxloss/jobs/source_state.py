"""What the cache of exports is keyed by. Each source has a name, and a state that changes when any result could."""

import importlib.util
from pathlib import Path
from typing import Any

from onnxloss.errors import require_torch
from onnxloss.exporters.load.origin import Origin
from onnxloss.store import cache, layouts, model_config, tokenizer_files
from onnxloss.store.gguf_location import GgufLocation, locate
from onnxloss.store.location import Location
from onnxloss.store.manifest import CONFIG_FILE, TOKENIZER_CONFIG_FILE, Manifest, Source

NameAndState = tuple[str, object]


def of_named_model(origin: Origin) -> NameAndState:
    """A Hub name or a folder, of a checkpoint or of an adapter."""
    given, checkpoint = origin.location, origin.checkpoint
    name, state = _of_location(given)
    if checkpoint.weights != given:
        base_name, base_state = _of_location(checkpoint.weights)
        name, state = f"{name}+{cache.digest(base_name)[:8]}", (state, base_state)
    # A repository's own code can compute otherwise than the class that transformers has for it.
    if origin.trust_remote_code and any(map(_has_own_code, (given, given.root, checkpoint.weights))):
        name += "+code"
    return name, state


def _of_location(location: Location) -> NameAndState:
    name = str(Location(location.recorded_name, subfolder=location.subfolder))
    if location.revision is not None:
        name += f"@{location.revision}"
    return name, (location.state(), location.root.tokenizer_state())  # a subfolder may take the tokenizer above it


def of_live_model(model: Any, with_own_tokenizer: bool) -> NameAndState:
    """Its state is in its name too, or two of one class would evict each other."""
    require_torch("Exporting")
    from onnxloss.exporters.load import behaviour, inspection, loading

    origin = Origin(model)
    module = loading.load(origin)
    digests = (inspection.fingerprint, inspection.buffers_digest, inspection.settings_digest, behaviour.probe_digest)
    state: list[object] = [digest(module) for digest in digests]
    if with_own_tokenizer and origin.name is not None and Path(origin.name).is_dir():
        state.append(Location(origin.name).tokenizer_state())
    state.append(origin.name)
    return f"{type(module).__name__}-{cache.digest(state)[:8]}", state


def of_onnx_file(file: Path) -> object:
    """Where transformers is installed, it builds the tokenizer."""
    return [Location(str(folder)).state() for folder in layouts.folders_beside(file)], _has_transformers()


def has_changed(source: Source) -> bool:
    """Only its graph says which files hold an ONNX model's weights, so those are listed when it is attached."""
    files = list(map(Path, source.files))
    return bool(files) and (not all(map(Path.exists, files)) or cache.stamp(files) != source.state)


def has_tokenizer_now(stored: Manifest, origin: Origin) -> bool:
    """Whether a tokenizer that failed to load for this export loads now, as after `pip install sentencepiece`."""
    if not str(stored.model.why_no_tokenizer).startswith(tokenizer_files.DOES_NOT_LOAD) or not _has_transformers():
        return False
    from onnxloss.exporters.load import hf_tokenizer
    from onnxloss.exporters.quiet import quiet

    with quiet():
        return hf_tokenizer.load(origin).tokenizer is not None


def of_tokenizer(tokenizer: Any, trust_remote_code: bool) -> NameAndState:
    """The one that the user chose, if any."""
    if tokenizer is None:
        return str(None), None
    if not isinstance(tokenizer, str | Path):
        from onnxloss.exporters.load import hf_tokenizer

        own = hf_tokenizer.load(Origin(None), tokenizer).tokenizer
        return hf_tokenizer.digest(own), own.chat_template or None
    path = Path(tokenizer)
    location = locate(str(tokenizer))
    if path.is_file() and not isinstance(location, GgufLocation):
        location = Location(str(path.parent))
    name = f"{tokenizer}+code" if trust_remote_code and _has_own_code(location) else str(tokenizer)
    return name, (location.tokenizer_state(), cache.stamp([path] if path.is_file() else []))


def _has_transformers() -> bool:
    return importlib.util.find_spec("transformers") is not None


def _has_own_code(location: Location) -> bool:
    configs = map(location.fetch, (CONFIG_FILE, TOKENIZER_CONFIG_FILE))
    return any("auto_map" in model_config.read_json(config) for config in configs)
