"""Facts about a model from its config.json, under the various names that makers give them."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from onnxloss.errors import OnnxLossError
from onnxloss.store.manifest import CONFIG_FILE, GENERATION_CONFIG_FILE

Config = Mapping[str, Any]
CONTEXT_LENGTH_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "max_target_positions")
# Where older quantisers put their settings, each with the `quant_method` that it stands for.
QUANTISATION_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}
GREEDY_DEFAULTS: dict[str, Any] = {  # the settings of transformers' `generate` that can change a greedy text
    "eos_token_id": None,
    "repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "num_beams": 1,
    "bad_words_ids": [],
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "sequence_bias": [],
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "exponential_decay_length_penalty": None,
    "guidance_scale": 1,
    "penalty_alpha": 0,
    "stop_strings": [],
    "token_healing": False,
    "watermarking_config": None,
}
SAMPLING_DEFAULTS: dict[str, Any] = {  # those that can change only a sampled one
    "top_k": 50,
    "top_p": 1,
    "min_p": 0,
    "typical_p": 1,
    "top_h": None,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
}


def read_json(path: Path | None) -> dict[str, Any]:
    """The object in a JSON file, or an empty one if there is no such file."""
    if path is None or not path.is_file():
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError, OSError) as error:
        raise OnnxLossError(f"{path} is not a JSON object ({error}). Repair or remove it.") from error


def read(folders: Sequence[Path]) -> dict[str, Any]:
    """The decoder's settings from config.json and genai_config.json, as one flat mapping. The first folder wins."""
    merged: dict[str, Any] = {}
    for folder in reversed(folders):
        genai = dict(read_json(folder / "genai_config.json").get("model", {}))
        genai_decoder = genai.pop("decoder", {})
        config = read_json(folder / CONFIG_FILE)
        text_config = config.get("text_config") or {}  # the decoder of a multimodal model
        merged |= {**genai, **genai_decoder, **config, **text_config}
    return merged


def context_length(config: Config) -> int | None:
    return _first_size(config, *CONTEXT_LENGTH_KEYS, "context_length")


def length_switch(config: Config) -> int | None:
    """The length past which LongRoPE takes its other set of frequencies."""
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if rope.get("rope_type", rope.get("type")) not in ("longrope", "su"):
        return None
    return _first_size({**config, **rope}, "original_max_position_embeddings")


def width(config: Config) -> int | None:
    return _first_size(config, "hidden_size", "n_embd", "d_model")


def attention_sizes(config: Config) -> dict[str, int]:
    """`heads`, `kv_heads` and `head_size`, as far as the config gives them."""
    heads = _first_size(config, "num_attention_heads", "n_head", "num_heads", "n_heads", "decoder_attention_heads")
    kv_heads = _first_size(config, "num_key_value_heads") or heads
    head_size = _first_size(config, "head_size", "head_dim")
    if head_size is None and heads:
        head_size = (width(config) or 0) // heads
    sizes = {"heads": heads, "kv_heads": kv_heads, "head_size": head_size}
    return {name: size for name, size in sizes.items() if size}


def special_ids(of_tokenizer: Config, config: Config, vocab_size: int) -> tuple[int | None, int | None]:
    """BOS and EOS. The tokenizer's count, as they do in lm-eval. The model's config serves only if it names neither."""
    for source in (of_tokenizer, config):
        bos_id, eos_id = (_token_id(source.get(name), vocab_size) for name in ("bos_token_id", "eos_token_id"))
        if bos_id is not None or eos_id is not None:
            break
    return bos_id, eos_id


def generation_settings(folders: Sequence[Path]) -> dict[str, Any]:
    """Those that can change a text. generation_config.json has them, or else config.json."""
    files = (folder / GENERATION_CONFIG_FILE for folder in folders)
    settings = next(filter(None, map(read_json, files)), None) or read(folders)
    defaults = GREEDY_DEFAULTS | SAMPLING_DEFAULTS
    return {name: settings[name] for name in defaults if settings.get(name) not in (None, defaults[name])}


def _token_id(value: Any, vocab_size: int) -> int | None:
    """A config's `bos_token_id` or `eos_token_id`, if it is in the vocabulary. Of a list, the first."""
    if isinstance(value, list) and value:
        value = value[0]
    return value if isinstance(value, int) and 0 <= value < vocab_size else None


def _first_size(config: Config, *names: str) -> int | None:
    """The first of these settings that is a positive whole number."""
    return next((value for value in map(config.get, names) if isinstance(value, int) and value > 0), None)
