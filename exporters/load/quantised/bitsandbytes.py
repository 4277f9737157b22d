"""bitsandbytes: NF4 and FP4, whose scales may be quantised in turn, and LLM.int8. Its library reads the scales."""

import math

import numpy as np
import torch

from onnxloss.exporters.load.quantised import small_floats
from onnxloss.exporters.load.quantised.scheme import Layer, Matrices, Scheme, Settings, Tensors, each_layer, library
from onnxloss.graph.precision.quantised.coded import Coded


def scheme(settings: Settings) -> Scheme:
    if settings.get("load_in_8bit"):
        return Scheme("bitsandbytes int8", lambda tensors: each_layer(tensors, "SCB", _int8_layer), "activations")
    library("bitsandbytes", "bitsandbytes")

    def read(tensors: Tensors) -> Matrices:
        return each_layer(tensors, "weight.absmax", _four_bit_layer)

    return Scheme(f"bitsandbytes {str(settings.get('bnb_4bit_quant_type') or 'fp4').upper()}", read)


def _int8_layer(layer: Layer) -> Coded:
    if "weight_format" in layer and layer.take("weight_format").any():
        raise ValueError("its rows were reordered for a GPU")
    return small_floats.of_bytes(layer.take("weight"), layer.take("SCB").float().numpy() / 127)


def _four_bit_layer(layer: Layer) -> Coded:
    """The whole matrix is one run of blocks, so a block can reach from one row into the next."""
    functional = library("bitsandbytes.functional", "bitsandbytes")
    parts = [name.removeprefix(f"{layer.name}.") for name in layer.tensors if name.startswith(f"{layer.name}.weight.")]
    state = functional.QuantState.from_dict({part: layer.take(part) for part in parts}, "cpu")
    scales = (
        functional.dequantize_blockwise(state.absmax, state.state2) + state.offset if state.nested else state.absmax
    )
    (rows, width), pairs = state.shape, layer.take("weight").reshape(-1).view(torch.uint8)
    codes = torch.stack([pairs >> 4, pairs & 15], dim=-1).reshape(-1)[: rows * width].reshape(rows, width)
    starts = np.arange(0, rows * width, math.gcd(width, state.blocksize))
    own_scales = scales.float().numpy()[starts // state.blocksize].reshape(rows, -1)
    return Coded(codes.numpy(), own_scales, levels=state.code.float().numpy())
