"""A matrix in four bits, as MatMulNBits takes it: blocks of 32 along its input, each with a scale and a zero point."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxloss.graph import weights
from onnxloss.graph.ops import FLOAT, Ops

_BLOCK, _BITS = 32, 4
_UINT8 = ir.DataType.UINT8


@dataclass(frozen=True)
class Packed:
    """Of a matrix [width, columns]. Two numbers share a byte."""

    values: ir.Value  # uint8 [columns, blocks, 16]
    scales: ir.Value  # [columns, blocks]
    zero_points: ir.Value  # uint8 [columns, blocks / 2]
    width: int
    columns: int

    @classmethod
    def of(cls, op: Ops, name: str, width: int, columns: int, matrix: Callable[[], np.ndarray]) -> "Packed":
        """`matrix` is called when the weights are written."""

        def stored(index: int, part: str, dtype: ir.DataType) -> ir.Value:
            shape = _shapes(width, columns)[index]
            return op.weight(f"{name}/{part}", weights.lazy(dtype, shape, lambda: _rounded(matrix)[index]))

        return cls(
            stored(0, "int4", _UINT8), stored(1, "scales", FLOAT), stored(2, "zero_points", _UINT8), width, columns
        )

    def multiply(self, op: Ops, x: ir.Value) -> ir.Value:
        parts = (self.values, self.scales, self.zero_points)
        return op.contrib("MatMulNBits", x, *parts, K=self.width, N=self.columns, bits=_BITS, block_size=_BLOCK)


def look_up(op: Ops, tiles: Sequence[Packed], ids: ir.Value) -> ir.Value:
    """[..., width]: some columns of the matrix that `tiles` make. A session joins those once, as it loads."""
    values = op.Reshape(op.join(*(tile.values for tile in tiles)), [0, -1])
    scales, zero_points = op.join(*(tile.scales for tile in tiles)), op.join(*(tile.zero_points for tile in tiles))
    found = op.contrib(
        "GatherBlockQuantized", values, ids, scales, zero_points, quantize_axis=1, bits=_BITS, block_size=_BLOCK
    )
    return op.slice(found, 0, tiles[0].width, axis=-1)  # without what fills the last block


def _shapes(width: int, columns: int) -> list[tuple[int, ...]]:
    blocks = math.ceil(width / _BLOCK)
    return [(columns, blocks, _BLOCK // 2), (columns, blocks), (columns, math.ceil(blocks / 2))]


@functools.lru_cache(maxsize=1)  # the parts of one matrix are written one after another
def _rounded(matrix: Callable[[], np.ndarray]) -> list[np.ndarray]:
    """By the function behind ONNX Runtime's quantiser, whose own module would set up the user's root logger."""
    from onnxruntime.capi._pybind_state import quantize_matmul_4bits

    numbers = np.ascontiguousarray(matrix(), np.float32)
    width, columns = numbers.shape
    types = (np.uint8, np.float32, np.uint8)
    values, scales, zero_points = (np.zeros(*own) for own in zip(_shapes(width, columns), types, strict=True))
    is_symmetric = False
    quantize_matmul_4bits(values, numbers, scales, zero_points, _BLOCK, columns, width, is_symmetric)
    return [values, _best_scales(numbers, values, zero_points), zero_points]


def _best_scales(numbers: np.ndarray, values: np.ndarray, zero_points: np.ndarray) -> np.ndarray:
    """The quantiser's scale spans a block's range. Given the whole numbers that it chose, least squares does better."""
    columns, blocks, _ = values.shape
    steps = _unpacked(values) - _unpacked(zero_points)[:, :blocks, None]
    steps.reshape(columns, -1)[:, len(numbers) :] = 0  # what fills the last block
    wanted = np.pad(numbers.T, [(0, 0), (0, blocks * _BLOCK - len(numbers))]).reshape(columns, blocks, _BLOCK)
    return np.einsum("cbi,cbi->cb", steps, wanted) / np.maximum(np.einsum("cbi,cbi->cb", steps, steps), 1)


def _unpacked(pairs: np.ndarray) -> np.ndarray:
    return np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(*pairs.shape[:-1], -1).astype(np.float32)
