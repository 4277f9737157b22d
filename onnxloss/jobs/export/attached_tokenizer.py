"""Put the tokenizer of somebody else's ONNX model into our folder.

Where transformers is installed, it builds the tokenizer, as it does for an export. Otherwise the files are copied.
"""

import importlib.util
import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxloss.errors import OnnxLossError
from onnxloss.notices import refuse_unless_allowed
from onnxloss.store import layouts, model_config, tokenizer_files
from onnxloss.store.location import Location
from onnxloss.store.manifest import CONFIG_FILE, TOKENIZER_CONFIG_FILE, TOKENIZER_FILE


@dataclass(frozen=True)
class TokenizerFacts:
    size: int
    special_ids: dict[str, Any]  # `bos_token_id` and `eos_token_id`
    max_length: int | None  # its `model_max_length`
    config: model_config.Config  # of the model that it lies beside, if any


def write(onnx_file: Path, chosen: Any, folder: Path, trust_remote_code: bool) -> TokenizerFacts:
    """`chosen` is what the user gave as the tokenizer, if anything."""
    if chosen is None:
        beside = [place for place in layouts.folders_beside(onnx_file) if layouts.tokenizer_files(place)]
        if not beside:
            raise OnnxLossError(f"There is no {TOKENIZER_FILE} beside {onnx_file}. Pass --tokenizer with its own.")
        chosen = next((place for place in beside if (place / TOKENIZER_FILE).exists()), beside[0])
    if importlib.util.find_spec("transformers") is None:
        return _copy(chosen, folder)

    from onnxloss.exporters.load import hf_tokenizer
    from onnxloss.exporters.load.origin import Origin
    from onnxloss.exporters.quiet import quiet

    with quiet():
        found = hf_tokenizer.load(Origin(onnx_file, trust_remote_code=trust_remote_code), chosen)
        if not found.can_be_saved:
            raise OnnxLossError(found.problem)
        hf_tokenizer.save(found.tokenizer, folder)
    special_ids, max_length = hf_tokenizer.special_ids(found.tokenizer), found.tokenizer.model_max_length
    return TokenizerFacts(len(found.tokenizer), special_ids, max_length, _config_beside(chosen))


def _config_beside(chosen: Any) -> model_config.Config:
    if not isinstance(chosen, str | Path):
        return {}
    file = Location(str(Path(chosen).parent if Path(chosen).is_file() else chosen)).fetch(CONFIG_FILE)
    return model_config.read([] if file is None else [file.parent])


def _copy(chosen: Any, folder: Path) -> TokenizerFacts:
    path = _fetch(chosen)
    stored = tokenizer_files.read(path)
    if stored.overridden:
        refuse_unless_allowed(
            "guessed-tokenizer",
            f"{path} and its config disagree on {' and '.join(stored.overridden)}, and only the first can be followed "
            "without transformers.",
            "Run `pip install transformers`.",
        )
    shutil.copyfile(path, folder / TOKENIZER_FILE)
    (folder / TOKENIZER_CONFIG_FILE).write_text(json.dumps(stored.settings, indent=2) + "\n")
    named = [name for name in ("bos_token", "eos_token") if name in stored.settings]
    special_ids = {f"{name}_id": stored.backend.token_to_id(stored.settings[name]) for name in named}
    max_length = model_config.read_json(path.with_name(TOKENIZER_CONFIG_FILE)).get("model_max_length")
    return TokenizerFacts(stored.backend.get_vocab_size(), special_ids, max_length, model_config.read([path.parent]))


def _fetch(chosen: Any) -> Path:
    """The tokenizer.json, with its configs beside it."""
    if not isinstance(chosen, str | Path):
        raise OnnxLossError("Without transformers, give the tokenizer as a Hub name, a folder or a tokenizer.json.")
    if Path(chosen).is_file():
        return Path(chosen)
    path = Location(str(chosen)).with_tokenizer(with_code=False).fetch(TOKENIZER_FILE)
    if path is None:
        raise OnnxLossError(
            f"There is no {TOKENIZER_FILE} in {chosen}. Pass --tokenizer with one, or run `pip install transformers`, "
            "which reads other forms."
        )
    return path
