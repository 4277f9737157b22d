"""GPTQ and AWQ, which pack small whole numbers into 32-bit words. weight = (code - zero) * scale, in groups of inputs.

             qweight                     qzeros                       scales
    GPTQ     [inputs * bits / 32, out]   [groups, out * bits / 32]    [groups, out]
    AWQ      [inputs, out * bits / 32]   the same                     the same

A layer's bits follow from those shapes, so a checkpoint may mix them.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onnxloss.exporters.load.quantised.scheme import (
    Layer,
    Scheme,
    Settings,
    UnreadableError,
    as_floats,
    each_layer,
    groups_of,
    in_groups,
)
from onnxloss.graph.precision.quantised.coded import Coded

_WORD = 32
_GPTQ_BITS = (2, 3, 4, 8)
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # the field of a word that holds each of its eight outputs

Zeros = Callable[[Tensor, int], np.ndarray]  # from `qzeros` and the bits


def gptq(settings: Settings) -> Scheme:
    form = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    form = "marlin" if settings.get("is_marlin_format") else str(form).lower()
    if form not in ("gptq", "gptq_v2"):
        raise UnreadableError(f"its checkpoint_format is {form}, and those that can be read are gptq and gptq_v2")
    is_by_gptqmodel = "gptqmodel" in str((settings.get("meta") or {}).get("quantizer"))
    zeros = _fields if form == "gptq_v2" else _each_word_less_one if is_by_gptqmodel else _each_field_less_one
    return _scheme("GPTQ", settings, functools.partial(_gptq_layer, zeros))


def awq(settings: Settings) -> Scheme:
    form = str(settings.get("version") or settings.get("checkpoint_format") or settings.get("format") or "gemm").lower()
    if form != "gemm" or settings.get("backend") == "llm-awq":
        raise UnreadableError(f"it is packed for {settings.get('backend') or 'AWQ'}'s {form} kernel, and not for gemm")
    return _scheme("AWQ", settings, _awq_layer)


def auto_round(settings: Settings) -> Scheme:
    """Its own format is one of the others' under another name."""
    readers: dict[Any, Callable[[set[int], Layer], Coded]] = {
        "auto_round:auto_gptq": functools.partial(_gptq_layer, _each_field_less_one),
        "auto_round:auto_awq": _awq_layer,
        "auto_round:gptqmodel": functools.partial(_gptq_layer, _fields),
        "auto_round": functools.partial(_gptq_layer, _fields),
    }
    form = settings.get("packing_format") or settings.get("backend")
    if form not in readers:
        raise UnreadableError(f"its packing_format is {form}, and those that can be read are {', '.join(readers)}")
    return _scheme("AutoRound", settings, readers[form])


def _scheme(title: str, settings: Settings, read: Callable[[set[int], Layer], Coded]) -> Scheme:
    group_lengths = {*_values_of("group_size", settings), *_values_of("q_group_size", settings)}
    read_layer = functools.partial(read, group_lengths)
    rounds_inputs = any(bits < 16 for bits in _values_of("act_bits", settings))
    return Scheme(
        f"{title} int{settings.get('bits') or settings.get('w_bit') or 4}",
        lambda tensors: each_layer(tensors, "qweight", read_layer),
        "activations" if rounds_inputs else None,
    )


def _values_of(key: str, settings: Any) -> Iterator[int]:
    """At any depth, since single layers may have settings of their own."""
    for name, value in settings.items():
        if isinstance(value, dict):
            yield from _values_of(key, value)
        elif name == key and isinstance(value, int):
            yield value


def _gptq_layer(read_zeros: Zeros, group_lengths: set[int], layer: Layer) -> Coded:
    words, zero_words, scales = layer.take("qweight"), layer.take("qzeros"), as_floats(layer.take("scales")).T
    bits = _bits(layer, zero_words, len(scales), _GPTQ_BITS)
    codes = _fields(words.T, bits)
    has_groups = "g_idx" in layer
    groups = layer.take("g_idx").numpy() if has_groups else groups_of(codes.shape[1], scales.shape[1], group_lengths)
    return in_groups(codes, scales, read_zeros(zero_words, bits).T, groups)


def _awq_layer(group_lengths: set[int], layer: Layer) -> Coded:
    words, zero_words, scales = layer.take("qweight"), layer.take("qzeros"), as_floats(layer.take("scales")).T
    bits = _bits(layer, zero_words, len(scales), (4,))
    codes, zeros = (_fields(own, bits).reshape(len(own), -1, 8)[..., _AWQ_ORDER] for own in (words, zero_words))
    codes, zeros = (own.reshape(len(own), -1).T for own in (codes, zeros))
    return in_groups(codes, scales, zeros, groups_of(codes.shape[1], scales.shape[1], group_lengths))


def _bits(layer: Layer, zero_words: Tensor, outputs: int, known: tuple[int, ...]) -> int:
    bits = _WORD * zero_words.shape[1] / outputs
    if zero_words.dtype != torch.int32 or bits not in known:
        raise UnreadableError(f"{layer.name} is not in {' or '.join(map(str, known))} bits, packed into int32")
    return int(bits)


def _fields(words: Tensor, bits: int) -> np.ndarray:
    """uint8 [rows, words * 32 / bits]. A row of words is one stream of bits, lowest first."""
    stream = words.contiguous().numpy().view(np.uint8)
    if 8 % bits == 0:
        of_each_byte = [(stream >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
        return np.stack(of_each_byte, axis=-1).reshape(len(words), -1)
    single_bits = np.unpackbits(stream, axis=1, bitorder="little").reshape(len(words), -1, bits)
    return np.packbits(single_bits, axis=2, bitorder="little")[..., 0]


def _each_field_less_one(words: Tensor, bits: int) -> np.ndarray:
    """Version 1 stores each zero point less one, so that of 0 is stored as all ones."""
    return (_fields(words, bits) + 1) & (2**bits - 1)


def _each_word_less_one(words: Tensor, bits: int) -> np.ndarray:
    """GPTQModel takes the ones from a whole word at once, so a zero point of 0 has borrowed from its neighbour."""
    if _WORD % bits:
        return _each_field_less_one(words, bits)
    return _fields(words + sum(1 << shift for shift in range(0, _WORD, bits)), bits)
