"""A tokenizer.json as it is stored, with what the configs beside it add. This needs no transformers."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers

from onnxloss.errors import OnnxLossError, first_line
from onnxloss.store import model_config
from onnxloss.store.manifest import TOKENIZER_CONFIG_FILE

SPECIAL_TOKENS_FILE = "special_tokens_map.json"
_GENERIC_CLASSES = (None, "PreTrainedTokenizerFast", "TokenizersBackend")  # these take the file as it is


@dataclass(frozen=True)
class StoredTokenizer:
    backend: tokenizers.Tokenizer
    settings: dict[str, Any]  # `split_special_tokens`, and those special tokens that the configs name
    rebuilt_by: str | None  # the class with which transformers would build it anew from its vocabulary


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
    class_name = config.get("tokenizer_class")
    return StoredTokenizer(backend, settings, None if class_name in _GENERIC_CLASSES else class_name)
