"""Facts about a model from its config.json, under the various names that makers give them."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from onnxloss.errors import OnnxLossError
from onnxloss.store.manifest import CONFIG

CONTEXT_NAMES = ("max_position_embeddings", "n_positions", "max_seq_len", "max_target_positions")


def read_json(path: Path | None) -> dict[str, Any]:
    if path is None or not path.is_file():
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError, OSError) as error:
        raise OnnxLossError(f"{path} is not a JSON object ({error}). Repair or remove it.") from error


def model_config(homes: Sequence[Path]) -> dict[str, Any]:
    """The decoder's settings from config.json and genai_config.json, as one flat mapping."""
    merged: dict[str, Any] = {}
    for home in reversed(homes):
        genai = read_json(home / "genai_config.json").get("model", {})
        config = read_json(home / CONFIG)
        merged |= {name: value for name, value in genai.items() if name != "decoder"}
        merged |= {**genai.get("decoder", {}), **config, **(config.get("text_config") or {})}
    return merged


def context(config: Mapping[str, Any]) -> int | None:
    return _first(config, *CONTEXT_NAMES, "context_length")


def length_switch(config: Mapping[str, Any]) -> int | None:
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if rope.get("rope_type", rope.get("type")) not in ("longrope", "su"):
        return None
    return _first({**config, **rope}, "original_max_position_embeddings")


def attention_sizes(config: Mapping[str, Any]) -> dict[str, int]:
    heads = _first(config, "num_attention_heads", "n_head", "num_heads")
    width = _first(config, "hidden_size", "n_embd", "d_model")
    sizes = {
        "heads": heads,
        "kv_heads": _first(config, "num_key_value_heads") or heads,
        "head_size": _first(config, "head_size", "head_dim") or (width // heads if width and heads else None),
    }
    return {name: size for name, size in sizes.items() if size}


def has_experts(config: Mapping[str, Any]) -> bool:
    return any(
        has_experts(value) if isinstance(value, Mapping) else name.endswith("experts") and bool(value)
        for name, value in config.items()
    )


def special_ids(config: Mapping[str, Any], vocab_size: int) -> list[int | None]:
    """The BOS and EOS ids."""
    found = []
    for name in ("bos_token_id", "eos_token_id"):
        value = config.get(name)
        value = value[0] if isinstance(value, list) and value else value
        found.append(value if isinstance(value, int) and 0 <= value < vocab_size else None)
    return found


def _first(config: Mapping[str, Any], *names: str) -> int | None:
    return next((value for name in names if isinstance(value := config.get(name), int) and value > 0), None)
