"""FP8, FP4 or int8 with scales beside them, which several formats store alike. And the two that are transformers'."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onnxloss.exporters.load.quantised.scheme import (
    Matrices,
    Scheme,
    Settings,
    Tensors,
    UnreadableError,
    as_floats,
    each_layer,
    groups_of,
    in_groups,
)
from onnxloss.graph.precision.quantised.coded import Coded, Rows

_FP4_SIZES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
FP4_LEVELS = np.concatenate([_FP4_SIZES, -_FP4_SIZES])
_FP8_TYPES = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
_INT8_ZERO = 128


def fp8(settings: Settings) -> Scheme:
    """With a scale for each block, each row, or the whole matrix."""
    tiles = [block] if (block := settings.get("weight_block_size")) else []

    def with_scales(tensors: Tensors, part: str) -> Matrices:
        return each_layer(tensors, part, lambda own: of_bytes(own.take("weight"), as_floats(own.take(part)), tiles))

    def read(tensors: Tensors) -> Matrices:
        if packed := [name for name, tensor in tensors.items() if tensor.dtype == torch.int8]:
            raise UnreadableError(f"its settings say FP8, and {packed[0]} is in int8")
        yield from with_scales(tensors, "weight_scale_inv")  # in spite of its name, it is multiplied with
        yield from with_scales(tensors, "weight_scale")

    return Scheme("block FP8" if tiles else "FP8", read, "activations")


def mxfp4(settings: Settings) -> Scheme:
    """gpt-oss's experts: [experts, out, blocks, 16] bytes, where the model has [experts, in, out]."""

    def read(tensors: Tensors) -> Matrices:
        for name in [name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")]:
            pairs, exponents = tensors.pop(f"{name}_blocks"), tensors.pop(f"{name}_scales", None)
            if exponents is None or pairs.ndim != 4 or pairs.shape[:-1] != exponents.shape:
                raise UnreadableError(f"{name}_blocks has no {name}_scales that fit it")
            matrix = of_fp4(pairs.flatten(0, 1).flatten(1), as_floats(exponents.flatten(0, 1)))
            yield name, Rows.of(matrix, pairs.shape[:2]).T

    return Scheme("MXFP4", read)


def of_bytes(
    weight: Tensor,
    scales: np.ndarray,
    tiles: Sequence[Sequence[int]] = (),
    zeros: np.ndarray | None = None,
    groups: np.ndarray | None = None,
    **others: Any,
) -> Coded:
    """FP8 or int8. `tiles` are the shapes that the settings give for what shares a scale."""
    if weight.ndim != 2 or weight.dtype not in (torch.int8, *_FP8_TYPES):
        raise ValueError(f"it has scales, and its weight is {list(weight.shape)} of {weight.dtype}")
    scales = scales.reshape(len(scales) if scales.ndim else 1, -1)
    of_rows = groups_of(len(weight), len(scales), [tile[0] for tile in tiles])
    if groups is None:
        groups = groups_of(weight.shape[1], scales.shape[1], [tile[1] for tile in tiles])
    codes = weight.view(torch.uint8).numpy()
    if weight.dtype in _FP8_TYPES:
        if zeros is not None and zeros.any():
            raise ValueError("it is in FP8, and has zero points")
        levels = torch.arange(256, dtype=torch.uint8).view(weight.dtype).float().numpy()
        return in_groups(codes, scales[of_rows], 0, groups, levels=levels, **others)
    shifted = _INT8_ZERO if zeros is None else zeros.reshape(scales.shape)[of_rows] + _INT8_ZERO
    return in_groups(codes ^ _INT8_ZERO, scales[of_rows], shifted, groups, **others)


def of_fp4(pairs: Tensor, scales: np.ndarray, **others: Any) -> Coded:
    """Neighbours share a byte, the first in its lower half."""
    codes = torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(1).numpy()
    return in_groups(codes, scales, 0, groups_of(codes.shape[1], scales.shape[1]), levels=FP4_LEVELS, **others)
