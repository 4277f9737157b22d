"""A tokenizer.json as it is stored, with what the configs beside it add. This needs no transformers."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers

from onnxloss.errors import OnnxLossError, first_line
from onnxloss.store import chat_files, model_config
from onnxloss.store.manifest import TOKENIZER_CONFIG_FILE

SPECIAL_TOKENS_FILE = "special_tokens_map.json"
DOES_NOT_LOAD = "The tokenizer does not load."  # begins each reason that can pass, as when a library is installed
_GENERIC_CLASSES = (None, "PreTrainedTokenizerFast", "TokenizersBackend")  # these take the file as it is


@dataclass(frozen=True)
class StoredTokenizer:
    backend: tokenizers.Tokenizer
    settings: dict[str, Any]  # `split_special_tokens`, the chat templates, and the special tokens that the configs name
    rebuilt_by: str | None  # the class with which transformers would build it anew from its vocabulary
    overridden: list[str]  # the settings that this class would take from the config, where the file says otherwise


def read(path: Path) -> StoredTokenizer:
    try:
        backend = tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
    except Exception as error:  # tokenizers raises plain Exception
        raise OnnxLossError(f"{path} is not a tokenizer ({first_line(error)}). Pass --tokenizer.") from error
    config = model_config.read_json(path.with_name(TOKENIZER_CONFIG_FILE))
    if "added_tokens_decoder" not in config:  # transformers reads the older file only then, and prefers it
        config |= model_config.read_json(path.with_name(SPECIAL_TOKENS_FILE))

    settings: dict[str, Any] = {"split_special_tokens": bool(config.get("split_special_tokens"))}
    for name in ("bos_token", "eos_token", "pad_token", "unk_token"):  # a chat template may write any of them
        token = config.get(name)
        if isinstance(token, dict):  # older configs store an AddedToken
            token = token.get("content")
        if isinstance(token, str) and backend.token_to_id(token) is not None:
            settings[name] = token
    if templates := chat_files.read(path.parent):
        settings["chat_template"] = [{"name": name, "template": source} for name, source in templates.items()]
    class_name = config.get("tokenizer_class")
    if class_name in _GENERIC_CLASSES:
        return StoredTokenizer(backend, settings, None, [])
    return StoredTokenizer(backend, settings, class_name, _overridden(backend, config))


def _overridden(backend: tokenizers.Tokenizer, config: dict[str, Any]) -> list[str]:
    normaliser = backend.normalizer
    in_file = {"do_lower_case": normaliser is not None and "A" not in normaliser.normalize_str("A")}
    if isinstance(backend.pre_tokenizer, tokenizers.pre_tokenizers.ByteLevel):
        in_file["add_prefix_space"] = backend.pre_tokenizer.add_prefix_space
    return [name for name, value in in_file.items() if config.get(name) not in (None, value)]
