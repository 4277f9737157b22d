"""compressed-tensors, which llm-compressor writes for vLLM. Its library reads the settings, and unpacks the words."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from onnxloss.errors import first_line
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
    library,
    what_is_rounded,
)
from onnxloss.graph.precision.quantised.coded import Coded

_TITLE = "compressed-tensors"
_FORMATS = (
    *("pack-quantized", "naive-quantized", "int-quantized", "float-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized", "mixed-precision"),
)


def scheme(settings: Settings) -> Scheme:
    groups = list((settings.get("config_groups") or {}).values())
    for form in (settings.get("format"), *(group.get("format") for group in groups if isinstance(group, dict))):
        if form is not None and form not in _FORMATS:
            raise UnreadableError(f"its format is {form}, and those that can be read are {', '.join(_FORMATS)}")
    if (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise UnreadableError("it is also stored as a sparse matrix, by its sparsity_config")
    if settings.get("transform_config"):
        _refuse_rotations_in_each_run(settings["transform_config"])
    try:
        schemes = [_read_group(name, group) for name, group in settings["config_groups"].items()]
    except (ValueError, KeyError) as error:
        raise UnreadableError(f"its config_groups are not valid ({first_line(error)})") from error
    forms = [own.weights for own in schemes if own.weights is not None]
    rounded = what_is_rounded(
        activations=any(own.input_activations or own.output_activations for own in schemes),
        cache=bool(settings.get("kv_cache_scheme")),
    )
    names = dict.fromkeys(f"{'int' if form.type == 'int' else 'FP'}{form.num_bits}" for form in forms)
    read = functools.partial(_read_layer, forms)
    return Scheme(
        f"{_TITLE} {' and '.join(names)}",
        lambda tensors: each_layer(tensors, "weight_scale", read),
        rounded,
    )


def _read_group(name: str, group: Any) -> Any:
    """A group may be just a preset's name, with a list of layers."""
    quantization = library("compressed_tensors.quantization", _TITLE)
    if isinstance(group, list):
        return quantization.preset_name_to_scheme(name, group)
    # The order of the columns is read from the tensors, and newer releases of the library refuse some of its names.
    weights = group.get("weights") and {key: value for key, value in group["weights"].items() if key != "actorder"}
    return quantization.QuantizationScheme.model_validate(group | {"weights": weights})


def _refuse_rotations_in_each_run(transforms: Settings) -> None:
    """One that was folded into the weights needs nothing more."""
    for group in (transforms.get("config_groups") or {}).values():
        for use in group.get("apply") or ():
            if not str(use.get("location")).startswith("weight_"):
                raise UnreadableError(f"its transform_config rotates each {use.get('location')} as it runs")


def _read_layer(forms: Sequence[Any], layer: Layer) -> Coded:
    """`forms` are the settings of the weights of each group of layers. The tensors' shapes say which this one has."""
    scales = as_floats(layer.take("weight_scale"))
    if "weight_global_scale" in layer:
        scales = scales / as_floats(layer.take("weight_global_scale"))
    zeros = layer.take("weight_zero_point") if "weight_zero_point" in layer else None
    if zeros is None and not any(form.symmetric for form in forms):
        raise UnreadableError(f"it lacks {layer.name}.weight_zero_point")
    groups = layer.take("weight_g_idx").numpy() if "weight_g_idx" in layer else None
    groups = None if groups is None or np.all(groups == -1) else groups
    tiles = [form.block_structure or (1, form.group_size) for form in forms]
    if "weight_packed" not in layer:
        return small_floats.of_bytes(
            layer.take("weight"), scales, tiles, None if zeros is None else as_floats(zeros), groups
        )
    words = layer.take("weight_packed")
    if words.dtype == torch.uint8:
        if zeros is not None and zeros.float().any():
            raise ValueError("it is in FP4, and has zero points")
        return small_floats.of_fp4(words, scales)

    rows, width = layer.take("weight_shape").tolist()
    fitting = {form.num_bits for form in forms if math.ceil(width * form.num_bits / 32) == words.shape[1]}
    if len(fitting) != 1:
        raise ValueError(f"{width} weights in {words.shape[1]} words")
    (bits,) = fitting
    unpack = library("compressed_tensors.compressors.pack_quantized.helpers", _TITLE).unpack_from_int32
    middle, scales = 2 ** (bits - 1), scales.reshape(len(scales) if scales.ndim else 1, -1)
    of_rows = groups_of(rows, len(scales), [tile[0] for tile in tiles])
    if zeros is not None and zeros.dtype == torch.int32:
        zeros = unpack(zeros, bits, scales.shape, packed_dim=0)
    codes = unpack(words, bits, (rows, width)).numpy().view(np.uint8) + middle
    shifted = middle if zeros is None else as_floats(zeros).reshape(scales.shape)[of_rows] + middle
    groups = groups_of(width, scales.shape[1], [tile[1] for tile in tiles]) if groups is None else groups
    return in_groups(codes, scales[of_rows], shifted, groups)
