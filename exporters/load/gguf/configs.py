"""The transformers config of a GGUF file. What llama.cpp takes for granted of an architecture is set here too."""

from collections.abc import Callable
from typing import Any

import transformers

from onnxloss.exporters.load.gguf import rotary
from onnxloss.exporters.load.gguf.file import GgufFile
from onnxloss.exporters.load.gguf.metadata import Settings

Config = dict[str, Any]

_SLIDING, _FULL = "sliding_attention", "full_attention"
_SOFTMAX = 1  # as an expert_gating_func


def of(file: GgufFile) -> Any:
    settings, kind = Settings(file), file.metadata.get("general.type", "model")
    if kind != "model":
        raise file.cannot_read(f"it is no whole model: its general.type is {kind}", "Give the language model's file.")
    if settings.architecture not in _BY_ARCHITECTURE:
        known = ", ".join(_BY_ARCHITECTURE)
        raise file.cannot_read(f"its architecture is {settings.architecture}, and those that can be read are {known}")
    if "token_embd.weight" not in file.tensors:
        raise file.cannot_read("it has no tensor token_embd.weight")
    vocab_size = file.tensors["token_embd.weight"].shape[0]
    settings.expect("vocab_size", vocab_size)
    settings.expect("attention.causal", True)
    settings.expect("pooling_type", 0)  # any other is an embedding model's
    shared = {
        "vocab_size": vocab_size,
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "bos_token_id": file.metadata.get("tokenizer.ggml.bos_token_id"),
        "eos_token_id": file.metadata.get("tokenizer.ggml.eos_token_id"),
        "pad_token_id": None,
    }
    own = _BY_ARCHITECTURE[settings.architecture](settings)
    settings.refuse_unread()
    return transformers.AutoConfig.for_model(**shared, **own)


def _gpt2(settings: Settings) -> Config:
    heads = settings.get("attention.head_count")
    settings.expect("attention.head_count_kv", heads)
    return {
        "model_type": "gpt2",
        "n_positions": settings.get("context_length"),
        "n_embd": settings.get("embedding_length"),
        "n_layer": settings.get("block_count"),
        "n_head": heads,
        "n_inner": settings.get("feed_forward_length"),
        "layer_norm_epsilon": settings.get("attention.layer_norm_epsilon"),
    }


def _decoder(settings: Settings, model_type: str) -> Config:
    """What Llama shares with the others."""
    width, heads = settings.get("embedding_length"), settings.get("attention.head_count")
    head_size = settings.get("attention.key_length", width // heads)
    settings.expect("attention.value_length", head_size)
    return {
        "model_type": model_type,
        "max_position_embeddings": settings.get("context_length"),
        "hidden_size": width,
        "num_hidden_layers": settings.get("block_count"),
        "intermediate_size": settings.get("feed_forward_length", 0),
        "num_attention_heads": heads,
        "num_key_value_heads": settings.get("attention.head_count_kv", heads),
        "head_dim": head_size,
        "rms_norm_eps": settings.get("attention.layer_norm_rms_epsilon"),
        "rope_parameters": rotary.parameters(settings, head_size, may_be_partial=model_type == "phi3"),
    }


def _has(settings: Settings, part: str) -> bool:
    return f"blk.0.{part}" in settings.file.tensors


def _experts(settings: Settings, count_name: str, width_name: str) -> Config:
    settings.expect("expert_gating_func", _SOFTMAX)
    stacked = settings.file.tensors.get("blk.0.ffn_down_exps.weight")
    if stacked is None:
        raise settings.file.cannot_read("it has no tensor blk.0.ffn_down_exps.weight", "Convert it again.")
    settings.expect("expert_feed_forward_length", stacked.shape[-1])
    return {
        count_name: settings.get("expert_count"),
        "num_experts_per_tok": settings.get("expert_used_count"),
        width_name: stacked.shape[-1],
    }


def _llama(settings: Settings) -> Config:
    """Mistral and Mixtral are stored as this too, without their windows."""
    if settings.get("expert_count", 0):
        return _decoder(settings, "mixtral") | _experts(settings, "num_local_experts", "intermediate_size")
    settings.expect("expert_used_count", 0)
    biases = {"attention_bias": _has(settings, "attn_q.bias"), "mlp_bias": _has(settings, "ffn_up.bias")}
    return _decoder(settings, "llama") | biases


def _qwen2_moe(settings: Settings) -> Config:
    config = _decoder(settings, "qwen2_moe") | _experts(settings, "num_experts", "moe_intermediate_size")
    shared_width = settings.get("expert_shared_feed_forward_length", config["intermediate_size"])
    biases = {"qkv_bias": _has(settings, "attn_q.bias")}
    return config | biases | {"shared_expert_intermediate_size": shared_width, "norm_topk_prob": False}


def _qwen3_moe(settings: Settings) -> Config:
    experts = _experts(settings, "num_experts", "moe_intermediate_size")
    settings.expect("expert_shared_feed_forward_length", 0)
    return _decoder(settings, "qwen3_moe") | experts | {"norm_topk_prob": True}


def _windows(settings: Settings, window: int, usual_period: int) -> Config:
    """The last layer of each period attends to everything."""
    layers = range(settings.get("block_count"))
    pattern = settings.as_stored("attention.sliding_window_pattern", usual_period)
    is_sliding = pattern if isinstance(pattern, list) else [not pattern or (layer + 1) % pattern for layer in layers]
    kinds = [_SLIDING if window and own else _FULL for own in is_sliding]
    return {"sliding_window": window or settings.get("context_length"), "layer_types": kinds}


def _gemma(settings: Settings, model_type: str, layers_of_27b: int) -> Config:
    """No file says how queries are scaled. The 27B models differ in that, and llama.cpp knows them by their depth."""
    config = _decoder(settings, model_type)
    is_27b = config["num_hidden_layers"] == layers_of_27b
    scalar = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
    return config | {"query_pre_attn_scalar": scalar}


def _gemma2(settings: Settings) -> Config:
    config = _gemma(settings, "gemma2", layers_of_27b=46)
    settings.expect("rope.freq_base_swa", config["rope_parameters"]["rope_theta"])
    config["attn_logit_softcapping"] = settings.get("attn_logit_softcapping", 50.0)
    config["final_logit_softcapping"] = settings.get("final_logit_softcapping", 30.0)
    return config | _windows(settings, settings.get("attention.sliding_window", 4096), usual_period=2)


def _gemma3(settings: Settings) -> Config:
    config = _gemma(settings, "gemma3_text", layers_of_27b=62)
    in_windows = {"rope_type": "default", "rope_theta": settings.get("rope.freq_base_swa", 10_000.0)}
    config["rope_parameters"] = {_FULL: config["rope_parameters"], _SLIDING: in_windows}
    config["final_logit_softcapping"] = settings.get("final_logit_softcapping", None) or None
    return config | _windows(settings, settings.get("attention.sliding_window", 0), usual_period=6)


def _phi3(settings: Settings) -> Config:
    config = _decoder(settings, "phi3")
    original = settings.get("rope.scaling.original_context_length", config["max_position_embeddings"])
    window = settings.get("attention.sliding_window", 0)
    is_ever_reached = 0 < window < config["max_position_embeddings"]
    return config | {
        "original_max_position_embeddings": original,
        "sliding_window": window if is_ever_reached else None,
    }


def _gpt_oss(settings: Settings) -> Config:
    config = _decoder(settings, "gpt_oss") | _experts(settings, "num_local_experts", "intermediate_size")
    settings.expect("rope.freq_base_swa", config["rope_parameters"]["rope_theta"])
    return config | _windows(settings, settings.get("attention.sliding_window"), usual_period=2)


_BY_ARCHITECTURE: dict[Any, Callable[[Settings], Config]] = {
    "llama": _llama,
    "mistral3": _llama,
    "qwen2": lambda settings: _decoder(settings, "qwen2"),
    "qwen2moe": _qwen2_moe,
    "qwen3": lambda settings: _decoder(settings, "qwen3"),
    "qwen3moe": _qwen3_moe,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "phi3": _phi3,
    "gpt-oss": _gpt_oss,
    "gpt2": _gpt2,
}
