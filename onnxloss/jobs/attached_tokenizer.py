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
from onnxloss.notices import warn
from onnxloss.store import chat_files, hub, layouts, tokenizer_files
from onnxloss.store.manifest import TOKENIZER_CONFIG_FILE, TOKENIZER_FILE


@dataclass(frozen=True)
class TokenizerFacts:
    size: int
    special_ids: dict[str, Any]  # `bos_token_id` and `eos_token_id`


def write(onnx_file: Path, chosen: Any, folder: Path, trust_remote_code: bool) -> TokenizerFacts:
    """`chosen` is what the user gave as the tokenizer, if anything."""
    if chosen is None:
        beside = [place for place in layouts.folders_beside(onnx_file) if layouts.tokenizer_files(place)]
        if not beside:
            raise OnnxLossError(f"There is no {TOKENIZER_FILE} beside {onnx_file}. Pass --tokenizer with its own.")
        chosen = next((place for place in beside if (place / TOKENIZER_FILE).exists()), beside[0])
    if importlib.util.find_spec("transformers") is None:
        return _copy(chosen, folder)

    from onnxloss.exporters import hf_tokenizer
    from onnxloss.exporters.origin import Origin
    from onnxloss.exporters.quiet import quiet

    with quiet():
        found = hf_tokenizer.load(Origin(onnx_file, trust_remote_code=trust_remote_code), chosen)
        if not found.can_be_saved:
            raise OnnxLossError(found.problem)
        hf_tokenizer.save(found.tokenizer, folder)
    return TokenizerFacts(len(found.tokenizer), hf_tokenizer.special_ids(found.tokenizer))


def _copy(chosen: Any, folder: Path) -> TokenizerFacts:
    path = _fetch(chosen)
    stored = tokenizer_files.read(path)
    if stored.rebuilt_by is not None:
        warn(
            f"{path} is used as it is. transformers would build it anew as a {stored.rebuilt_by}, which can split "
            "some text otherwise. To get just its ids, run `pip install transformers` and attach again."
        )
    shutil.copyfile(path, folder / TOKENIZER_FILE)
    templates = [{"name": name, "template": source} for name, source in chat_files.read(path.parent).items()]
    config = stored.settings | ({"chat_template": templates} if templates else {})
    (folder / TOKENIZER_CONFIG_FILE).write_text(json.dumps(config, indent=2) + "\n")
    named = [name for name in ("bos_token", "eos_token") if name in stored.settings]
    special_ids = {f"{name}_id": stored.backend.token_to_id(stored.settings[name]) for name in named}
    return TokenizerFacts(stored.backend.get_vocab_size(), special_ids)


def _fetch(chosen: Any) -> Path:
    """The tokenizer.json, with its configs beside it."""
    if not isinstance(chosen, str | Path):
        raise OnnxLossError("Without transformers, give the tokenizer as a Hub name, a folder or a tokenizer.json.")
    if Path(chosen).is_file():
        return Path(chosen)
    path = hub.fetch(str(chosen), TOKENIZER_FILE)
    if path is None:
        raise OnnxLossError(
            f"There is no {TOKENIZER_FILE} in {chosen}. Pass --tokenizer with one, or run `pip install transformers`, "
            "which reads other forms."
        )
    for name in (TOKENIZER_CONFIG_FILE, tokenizer_files.SPECIAL_TOKENS_FILE):
        hub.fetch(str(chosen), name)
    hub.fetch(str(chosen), chat_files.TEMPLATE_FILE, optional=True)
    return path
