"""Some rows of a coded matrix as a graph's weights, and the nodes that multiply with them or look them up.

Evenly spaced codes of up to four bits are stored as MatMulNBits takes them. All others are unpacked by standard
operators, in each run and just before their product. For eight bits, that is faster than MatMulNBits too.
"""

import functools
import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from onnxloss.graph import weights
from onnxloss.graph.ops import FLOAT, INT32, Ops
from onnxloss.graph.precision import just_in_time
from onnxloss.graph.precision.quantised.coded import Coded

_UINT8 = ir.DataType.UINT8
_NIBBLE = 16
_SHORTEST_BLOCK, _LONGEST_BLOCK = 16, 128  # of MatMulNBits, which takes the powers of two
_DEFAULT_ZERO = 8
_IN_FP32 = 1  # its accuracy level

Select = Callable[[ir.Value], ir.Value]  # from a weight with an entry for each row, to those of the wanted rows


def store(op: Ops, name: str, source: Coded, rows: np.ndarray) -> "Stored":
    is_even = source.levels is None and source.block % _SHORTEST_BLOCK == 0
    is_narrow = is_even and source.highest_code < _NIBBLE
    return (_InNibbles if is_narrow else _InBytes)(op, name, source, rows)


class Stored:
    def __init__(self, op: Ops, name: str, source: Coded, rows: np.ndarray) -> None:
        self.op, self._name, self.source, self._rows = op, name, source, rows
        self.row_count, self._blocks = len(rows), source.scales.shape[1]

    def multiplier(self, x: ir.Value) -> Callable[[int, int], ir.Value]:
        """For x [..., width], a function that gives x @ matrix[start:stop].T

        Offsets cost one narrow product more: each is multiplied with the sum of its block's inputs.
        """
        op, source = self.op, self.source
        if source.input_scales is not None:
            x = op.Mul(x, op.weight(f"{self._name}/input_scales", ir.tensor(np.array(source.input_scales))))
        if source.order is not None:
            x = op.Gather(x, op.weight(f"{self._name}/order", ir.tensor(np.array(source.order))), axis=-1)

        @functools.cache
        def sums() -> ir.Value:
            in_blocks = op.join(op.slice(op.Shape(x), 0, -1, axis=0), [self._blocks, source.block])
            return op.reduce("ReduceSum", op.Reshape(x, in_blocks, allowzero=1), axis=-1)

        def multiply(start: int, stop: int) -> ir.Value:
            def select(weight: ir.Value) -> ir.Value:
                return weight if stop - start == self.row_count else op.slice(weight, start, stop, axis=0)

            product = self._product(x, select, stop - start)
            if source.offsets is None:
                return product
            return op.Add(product, op.MatMul(sums(), op.Transpose(select(self._offsets()), perm=[1, 0])))

        return multiply

    def look_up(self, ids: ir.Value) -> ir.Value:
        """[..., width]"""
        op = self.op

        def select(weight: ir.Value) -> ir.Value:
            return op.flatten_batch(op.Gather(weight, op.Reshape(ids, [1, -1])))

        rows = self._unpacked(select)
        if self.source.offsets is not None:
            in_blocks = op.Reshape(rows, [-1, self._blocks, self.source.block])
            rows = op.Add(in_blocks, op.unsqueeze(select(self._offsets()), 2))
        return op.Reshape(rows, op.join(op.Shape(ids), [self.source.width]))

    def _product(self, x: ir.Value, select: Select, row_count: int) -> ir.Value:
        """Without the offsets."""
        raise NotImplementedError

    def _unpacked(self, select: Select) -> ir.Value:
        """[rows, blocks, block], without the offsets."""
        raise NotImplementedError

    def _offsets(self) -> ir.Value:
        return self._weight("offsets", FLOAT, [self._blocks], self.source.offsets)

    def _weight(
        self,
        part: str,
        dtype: ir.DataType,
        row_shape: list[int],
        whole: np.ndarray | int | None,
        rearrange: Callable[[np.ndarray], np.ndarray] = np.asarray,
    ) -> ir.Value:
        """Our rows of one of the source's arrays. They are read when the weight is written."""

        def compute() -> np.ndarray:
            assert whole is not None
            own = np.full((self.row_count, self._blocks), whole) if isinstance(whole, int) else whole[self._rows]
            return rearrange(own).reshape(-1, *row_shape)

        return self.op.weight(f"{self._name}/{part}", weights.lazy(dtype, [self.row_count, *row_shape], compute))


class _InNibbles(Stored):
    """Neighbours share a byte, the first in its lower half. A long block is cut into several with the same scale."""

    @property
    def _block(self) -> int:
        return math.gcd(self.source.block, _LONGEST_BLOCK)

    def _parts(self) -> list[ir.Value]:
        """The codes, the scales and perhaps the zeros."""
        source, blocks = self.source, self.source.width // self._block
        repeated = functools.partial(np.repeat, repeats=blocks // self._blocks, axis=1)
        parts = [
            self._weight("codes", _UINT8, [blocks, self._block // 2], source.codes, _paired),
            self._weight("scales", FLOAT, [blocks], source.scales, repeated),
        ]
        if isinstance(source.zeros, int) and source.zeros == _DEFAULT_ZERO:
            return parts
        zeros = self._weight("zeros", _UINT8, [math.ceil(blocks / 2)], source.zeros, lambda z: _paired(repeated(z)))
        return [*parts, zeros]

    def _product(self, x: ir.Value, select: Select, row_count: int) -> ir.Value:
        sizes = {"K": self.source.width, "N": row_count, "block_size": self._block}
        return self.op.contrib("MatMulNBits", x, *map(select, self._parts()), bits=4, accuracy_level=_IN_FP32, **sizes)

    def _unpacked(self, select: Select) -> ir.Value:
        op, blocks = self.op, self.source.width // self._block

        def apart(pairs: ir.Value) -> ir.Value:
            both = op.unsqueeze(op.cast(pairs, FLOAT), -1)
            upper = op.Floor(op.Mul(both, 1 / _NIBBLE))
            return op.Reshape(op.Concat(op.Sub(both, op.Mul(upper, float(_NIBBLE))), upper, axis=-1), [0, -1])

        codes, scales, *zeros = map(select, self._parts())
        zero = op.unsqueeze(op.slice(apart(zeros[0]), 0, blocks, axis=1), 2) if zeros else float(_DEFAULT_ZERO)
        return op.Mul(op.Sub(op.Reshape(apart(codes), [-1, blocks, self._block]), zero), op.unsqueeze(scales, 2))


class _InBytes(Stored):
    """A byte for each code. With 16 levels, a code of a row's first half shares it with one of the second."""

    def _product(self, x: ir.Value, select: Select, row_count: int) -> ir.Value:
        op = self.op
        matrix = self._unpacked(select, lambda codes: just_in_time.after(op, x, codes))
        return op.MatMul(x, op.Transpose(op.Reshape(matrix, [row_count, self.source.width]), perm=[1, 0]))

    def _unpacked(self, select: Select, delay: Select = lambda codes: codes) -> ir.Value:
        op, source = self.op, self.source
        if source.levels is not None and len(source.levels) == _NIBBLE and source.width % 2 == 0:
            pairs = delay(select(self._weight("codes", _UINT8, [source.width // 2], source.codes, _halves_paired)))
            tables = (np.tile(source.levels, _NIBBLE), np.repeat(source.levels, _NIBBLE))
            levels = op.Concat(*self._looked_up(pairs, *tables), axis=1)
        else:
            codes = delay(select(self._weight("codes", _UINT8, [source.width], source.codes)))
            levels = op.cast(codes, FLOAT) if source.levels is None else self._looked_up(codes, source.levels)[0]
        levels = op.Reshape(levels, [-1, self._blocks, source.block])
        if not isinstance(source.zeros, int):
            zeros = select(self._weight("zeros", _UINT8, [self._blocks, 1], source.zeros))
            levels = op.Sub(levels, op.cast(zeros, FLOAT))
        elif source.zeros:
            levels = op.Sub(levels, float(source.zeros))
        return op.Mul(levels, select(self._weight("scales", FLOAT, [self._blocks, 1], source.scales)))

    def _looked_up(self, codes: ir.Value, *tables: np.ndarray) -> list[ir.Value]:
        """GatherElements is five times as fast as Gather, which copies each number with a call of its own."""
        op = self.op
        indices = op.cast(op.Reshape(codes, [-1]), INT32)
        return [op.Reshape(op.GatherElements(np.array(table), indices), op.Shape(codes)) for table in tables]


def _paired(codes: np.ndarray) -> np.ndarray:
    codes = np.pad(codes, [(0, 0), (0, 1)]) if codes.shape[1] % 2 else codes
    return codes[:, ::2] | codes[:, 1::2] << 4


def _halves_paired(codes: np.ndarray) -> np.ndarray:
    first, second = np.hsplit(codes, 2)
    return first | second << 4
