"""A GGUF file's rotary embedding, as transformers' `rope_parameters`. Some of it is in tensors."""

import math
from typing import Any

import numpy as np

from onnxloss.exporters.load.gguf.metadata import Settings

_LLAMA_3, _LONG, _SHORT = TENSORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
_LLAMA_3_LENGTH = 8192
_USUAL_BOUNDS = (1.0, 4.0)


def parameters(settings: Settings, head_size: int, may_be_partial: bool = False) -> dict[str, Any]:
    if not may_be_partial:
        settings.expect("rope.dimension_count", head_size)
    settings.get("rope.scaling.finetuned", None)  # only a note
    rotated, context = settings.get("rope.dimension_count", head_size), settings.get("context_length")
    base, kind = settings.get("rope.freq_base", 10_000.0), settings.get("rope.scaling.type", "linear")
    factor = settings.get("rope.scaling.factor", None) or settings.get("rope.scale_linear", None) or 1.0
    original = {"original_max_position_embeddings": settings.get("rope.scaling.original_context_length", context)}
    tables = {name: settings.file.tensors[name].data for name in TENSORS if name in settings.file.tensors}
    is_scaled = kind != "none" and factor != 1
    if kind not in ("none", "linear", "yarn", "longrope") or (is_scaled and (tables or kind == "longrope")):
        raise settings.file.cannot_read(f"its rope.scaling.type is {kind}, with a factor of {factor:g}")
    if list(tables) not in ([], [_LLAMA_3], [_LONG, _SHORT]) or any(
        t.shape != (rotated // 2,) for t in tables.values()
    ):
        raise settings.file.cannot_read(f"its {' and '.join(tables)} do not fit its rotary embedding")

    scaling: dict[str, Any] = {"rope_type": "default"}
    if _LONG in tables:
        scaling = {
            "rope_type": "longrope",
            "factor": context / original["original_max_position_embeddings"],
            **original,
        }
        scaling |= {"long_factor": tables[_LONG].tolist(), "short_factor": tables[_SHORT].tolist()}
        scaling["attention_factor"] = settings.get("rope.scaling.attn_factor", 1.0)
    elif is_scaled and kind == "yarn":
        scaling = _yarn(settings, factor) | original
    else:
        settings.expect("rope.scaling.attn_factor", 1.0)
        if is_scaled:
            scaling = {"rope_type": "linear", "factor": factor}
        elif _LLAMA_3 in tables:
            scaling = _llama_3(settings, tables[_LLAMA_3], base)
    partial = (
        {"partial_rotary_factor": (rotated + 0.5) / head_size} if rotated != head_size else {}
    )  # it is rounded down
    return {"rope_theta": base, **partial, **scaling}


def _yarn(settings: Settings, factor: float) -> dict[str, Any]:
    settings.expect("rope.scaling.yarn_ext_factor", 1.0)
    settings.expect("rope.scaling.yarn_log_multiplier", 0.0)
    growth = settings.get("rope.scaling.yarn_attn_factor", 1 + 0.1 * math.log(max(factor, 1)))
    return {
        "rope_type": "yarn",
        "factor": factor,
        "attention_factor": growth * settings.get("rope.scaling.attn_factor", 1.0),
        "beta_fast": settings.get("rope.scaling.yarn_beta_fast", 32.0),
        "beta_slow": settings.get("rope.scaling.yarn_beta_slow", 1.0),
        "truncate": settings.get("rope.scaling.yarn_truncate", True),
    }


def _llama_3(settings: Settings, divisors: np.ndarray, base: float) -> dict[str, Any]:
    """The file has only what each frequency is divided by. Find the settings that give that:

    1 / divisor = (1 - share) / factor + share, where share = clip((turns in 8,192 tokens - low) / (high - low), 0, 1)
    """
    factor = float(divisors.max())
    if np.all(divisors == 1):
        return {"rope_type": "default"}
    turns = _LLAMA_3_LENGTH / (2 * math.pi) * base ** -(np.arange(len(divisors)) / len(divisors))
    candidates, between = [_USUAL_BOUNDS], (divisors > 1) & (divisors < factor)
    if between.sum() > 1:
        shares = (factor / divisors[between].astype(np.float64) - 1) / (factor - 1)
        rise, low = np.polyfit(shares, turns[between], 1).tolist()
        candidates.append((low, low + rise))
    for low, high in candidates:
        shares = np.clip((turns - low) / (high - low), 0, 1)
        if low > 0 and np.allclose(1 / divisors, (1 - shares) / factor + shares, rtol=1e-5, atol=0):
            bounds = {"low_freq_factor": low, "high_freq_factor": high}
            return {
                "rope_type": "llama3",
                "factor": factor,
                "original_max_position_embeddings": _LLAMA_3_LENGTH,
            } | bounds
    raise settings.file.cannot_read(f"its {_LLAMA_3} is not of Llama 3's kind")
