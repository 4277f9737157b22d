"""NVIDIA's Model Optimizer. Its older checkpoints have their settings in hf_quant_config.json alone."""

import functools
from collections.abc import Mapping
from typing import Any

import torch

from onnxloss.exporters.load.quantised import small_floats
from onnxloss.exporters.load.quantised.scheme import (
    Layer,
    Scheme,
    Settings,
    UnreadableError,
    as_floats,
    each_layer,
    groups_of,
    in_groups,
    what_is_rounded,
)
from onnxloss.graph.precision.quantised.coded import Coded

_WEIGHTS_ONLY = ("W4A16_AWQ", "W8A16", "W4A16_NVFP4", "W4A16_MXFP4", "FP8_PB_WO")
_WITH_ACTIVATIONS = (
    *("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "MXFP8", "W8A8_SQ_PER_CHANNEL"),
    *("NVFP4", "NVFP4_AWQ", "MXFP4", "W4A8_NVFP4_FP8", "W4A8_MXFP4_FP8"),
)
_INT4_ZERO = 8


def scheme(settings: Settings) -> Scheme:
    details = settings.get("quantization") or settings
    name, by_layer = details.get("quant_algo"), details.get("quantized_layers") or {}
    algorithms = {own.get("quant_algo") for own in by_layer.values()} if name == "MIXED_PRECISION" else {name}
    if unknown := algorithms - {*_WEIGHTS_ONLY, *_WITH_ACTIVATIONS}:
        known = ", ".join((*_WEIGHTS_ONLY, *_WITH_ACTIVATIONS))
        raise UnreadableError(f"its quant_algo is {unknown.pop()}, and those that can be read are {known}")
    rounded = what_is_rounded(
        activations=not algorithms.isdisjoint(_WITH_ACTIVATIONS),
        cache=bool(details.get("kv_cache_quant_algo") or details.get("kv_cache_scheme")),
    )
    read = functools.partial(_read_layer, details, by_layer)
    return Scheme(f"ModelOpt {name}", lambda tensors: each_layer(tensors, "weight_scale", read), rounded)


def _read_layer(details: Settings, by_layer: Mapping[str, Any], layer: Layer) -> Coded:
    own = by_layer.get(layer.name) or details
    weight, stored_scales = layer.take("weight"), layer.take("weight_scale")
    scales = as_floats(stored_scales)
    if "weight_scale_2" in layer:
        scales = scales * as_floats(layer.take("weight_scale_2"))
    smoothing = as_floats(layer.take("pre_quant_scale")).reshape(-1) if "pre_quant_scale" in layer else None
    group = own.get("group_size") or 0
    if weight.dtype != torch.uint8:
        return small_floats.of_bytes(weight, scales, [(1, group), (group, group)], input_scales=smoothing)
    if stored_scales.itemsize == 1:
        return small_floats.of_fp4(weight, scales, input_scales=smoothing)
    # In int4, two rows share their bytes.
    codes = (torch.stack([weight & 15, weight >> 4], dim=1).flatten(0, 1) ^ _INT4_ZERO).numpy()
    return in_groups(
        codes, scales, _INT4_ZERO, groups_of(codes.shape[1], scales.shape[1], [group]), input_scales=smoothing
    )
