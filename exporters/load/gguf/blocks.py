"""Take the codes and the scales out of ggml's quantised blocks, with no unpacking of our own.

The `gguf` package gives only their product. So it is asked again about blocks that we have changed:

- with every scale set to 1, and every offset to 0, it gives the levels;
- with every bit of the codes set, and no offsets, it gives each scale times a level that is known;
- with the scales set to 0, it gives the offsets.

All that must be known of a type is which of its bits are scales.
"""

from dataclasses import dataclass, field

import gguf
import numpy as np

from onnxloss.exporters.load.gguf.file import Kind
from onnxloss.graph.precision.quantised.coded import Coded

_NUMBERS_AT_A_TIME = 2**19
_ONE, _FOUR, _EIGHT, _ZERO = (np.float16(number).tobytes() for number in (1, 4, 8, 0))
_SIGNED, _SIGNED_NIBBLE = 128, 8


@dataclass(frozen=True)
class _Layout:
    """Places are those of bytes in one of ggml's blocks. A negative one counts from its end."""

    sharing: int  # this many weights have one scale
    unit: dict[int, bytes]  # the bytes of the scales, as they are when each is 1 and there are no offsets
    zero: int = _SIGNED  # added to a level to make a code
    shared_bytes: dict[int, int] = field(default_factory=dict)  # in these, only the bits of this mask are a scale's
    factors_at: int | None = None  # of a type with offsets: the fp16 factor of its scales, and then that of its offsets
    levels: tuple[int, ...] = ()  # where there are 16 uneven ones


_K_SCALES = _ONE + _ZERO + b"\1\1\1\1\0\0\0\0\1\1\1\1"
_FP4, _IQ4 = gguf.quants.MXFP4.kvalues, gguf.quants.IQ4_NL.kvalues
_LAYOUTS = {
    "Q4_0": _Layout(32, {0: _ONE}, _SIGNED_NIBBLE),
    "Q5_0": _Layout(32, {0: _ONE}),
    "Q8_0": _Layout(32, {0: _ONE}),
    "Q4_1": _Layout(32, {0: _ONE + _ZERO}, 0, factors_at=0),
    "Q5_1": _Layout(32, {0: _ONE + _ZERO}, 0, factors_at=0),
    "Q2_K": _Layout(16, {0: b"\1" * 16, -4: _ONE + _ZERO}, 0, factors_at=80),
    "Q3_K": _Layout(16, {-14: b"\x11" * 8 + b"\xaa" * 4 + _ONE}, _SIGNED_NIBBLE),
    "Q4_K": _Layout(32, {0: _K_SCALES}, 0, factors_at=0),
    "Q5_K": _Layout(32, {0: _K_SCALES}, 0, factors_at=0),
    "Q6_K": _Layout(16, {-18: b"\1" * 16 + _ONE}),
    "TQ1_0": _Layout(256, {-2: _ONE}, _SIGNED_NIBBLE),
    "TQ2_0": _Layout(256, {-2: _ONE}, _SIGNED_NIBBLE),
    "MXFP4": _Layout(32, {0: b"\x80"}, levels=_FP4),
    "NVFP4": _Layout(16, {0: b"\x40" * 4}, levels=_FP4),
    "IQ4_NL": _Layout(32, {0: _ONE}, levels=_IQ4),
    "IQ4_XS": _Layout(32, {0: _ONE + b"\xaa" * 2 + b"\x11" * 4}, levels=_IQ4),
    "IQ3_S": _Layout(32, {0: _ONE, -4: bytes(4)}),
    "IQ3_XXS": _Layout(32, {0: _FOUR}, shared_bytes=dict.fromkeys(range(69, 98, 4), 0xF0)),
    "IQ2_S": _Layout(16, {0: _EIGHT, -8: bytes(8)}),
    "IQ2_XS": _Layout(16, {0: _EIGHT, -8: bytes(8)}),
    "IQ2_XXS": _Layout(32, {0: _EIGHT}, shared_bytes=dict.fromkeys(range(9, 66, 8), 0xF0)),
    "IQ1_S": _Layout(32, {0: _EIGHT}, shared_bytes=dict.fromkeys(range(35, 50, 2), 0x70)),
    "IQ1_M": _Layout(16, {-8: bytes(5) + b"\x80\0\x40"}),  # the upper four bits of each word make an fp16 of 8
}


def can_read(kind: Kind) -> bool:
    return kind.name in _LAYOUTS


def to_coded(data: np.ndarray, kind: Kind) -> Coded:
    """`data` is uint8 [..., bytes of a row]. Raises ValueError unless its first rows come out as the package's do."""
    layout, (block, block_bytes) = _LAYOUTS[kind.name], gguf.GGML_QUANT_SIZES[kind]
    data = data.reshape(-1, data.shape[-1])
    width = data.shape[1] // block_bytes * block
    is_scale, unit = _masks(layout, block_bytes)

    def values(blocks: np.ndarray) -> np.ndarray:
        return gguf.dequantize(blocks.reshape(-1), kind)

    def without(blocks: np.ndarray, factor: int) -> np.ndarray:
        if layout.factors_at is not None:
            blocks[:, layout.factors_at + 2 * factor :][:, :2] = 0
        return blocks

    full_levels = values(unit | ~is_scale)[:: layout.sharing]
    code_of = np.arange(256, dtype=np.uint8)
    code_of[np.array(layout.levels, int) + _SIGNED] = range(len(layout.levels))
    codes = np.empty((len(data), width), np.uint8)
    scales = np.empty((len(data), width // layout.sharing), np.float32)
    offsets = None if layout.factors_at is None else np.empty_like(scales)
    step = max(_NUMBERS_AT_A_TIME // width, 1)
    for start in range(0, len(data), step):
        rows = slice(start, start + step)
        blocks = data[rows].reshape(-1, block_bytes)
        shifted = (values(blocks & ~is_scale | unit) + layout.zero).astype(np.uint8).reshape(-1, width)
        codes[rows] = code_of.take(shifted) if layout.levels else shifted
        scaled = values(without(blocks | ~is_scale, factor=1))[:: layout.sharing]
        scales[rows] = (scaled.reshape(len(blocks), -1) / full_levels).reshape(-1, scales.shape[1])
        if offsets is not None:
            offsets[rows] = values(without(blocks.copy(), factor=0))[:: layout.sharing].reshape(-1, scales.shape[1])

    levels = np.array(layout.levels, np.float32) if layout.levels else None
    coded = Coded(codes, scales, 0 if layout.levels else layout.zero, levels, offsets)
    first = np.arange(min(step, len(data)))
    if not np.array_equal(coded.values(first).reshape(-1), values(data[first])):
        raise ValueError("its scales are not all finite, or this release of gguf lays them out otherwise")
    return coded


def _masks(layout: _Layout, block_bytes: int) -> tuple[np.ndarray, np.ndarray]:
    """For one block: the bits that belong to scales, and what they are when each scale is 1."""
    is_scale, unit = np.zeros((2, block_bytes), np.uint8)
    for start, content in layout.unit.items():
        places = np.arange(start, start + len(content))
        is_scale[places], unit[places] = 0xFF, list(content)
    is_scale[list(layout.shared_bytes)] = list(layout.shared_bytes.values())
    return is_scale, unit
