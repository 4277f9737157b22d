"""int8 products with a scale for each token, so that a text's score does not depend on its neighbours.

Plain rounding is ruined by a few large channels. Three exact rewrites come first: activations are centred,
channels are rebalanced between activations and weights, and both are turned by a block Hadamard matrix.
Channels that spike on some tokens, as many do on a text's first, stay in float32.
"""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxloss.graph import files, half, head
from onnxloss.graph.ops import FLOAT, Ops, input_of, replace

_BLOCK = 32  # 64 is a tenth more exact, at twice the cost
_ROUTER = re.compile(r"router|\.gate\.weight|_gate\.weight")  # a flipped choice of expert is a large error
_ENOUGH_ROWS = 32
_SPIKE = 8  # times a typical token's largest value
_SPIKY_CHANNELS = 16


@dataclass(frozen=True, eq=False)
class Product:
    node: ir.Node
    name: str  # of its weight
    data: ir.TensorProtocol
    is_head: bool

    def matrix(self) -> np.ndarray:
        """The weight as [in, out]."""
        values = files.array(self.data)
        return values.T if self.is_head else values


@dataclass(frozen=True)
class Statistics:
    """Of one activation."""

    centre: np.ndarray  # of each channel
    spread: np.ndarray
    spiky: np.ndarray  # the indices of channels that spike

    @classmethod
    def of(cls, rows: np.ndarray) -> "Statistics":
        width, spiky = rows.shape[1], np.zeros(0, np.int64)
        if len(rows) < _ENOUGH_ROWS:
            return cls(np.zeros(width, np.float32), np.ones(width, np.float32), spiky)
        centre = np.median(rows, axis=0)
        sizes = np.abs(rows - centre)
        if sizes.max() > _SPIKE * np.median(sizes.max(axis=1)):
            spiky = np.argsort(-sizes.max(axis=0))[: min(_SPIKY_CHANNELS, width // 8)].astype(np.int64)
        energy = np.square(sizes).mean(axis=1)
        spread = np.sqrt(np.square(sizes[energy <= 10 * np.median(energy)]).mean(axis=0))
        return cls(centre, spread + 0.2 * np.median(spread) + 1e-12, spiky)


@dataclass(frozen=True, eq=False)
class _Rounded:
    """An activation as uint8 [tokens, in], and what its products need to undo that."""

    values: ir.Value
    step: ir.Value  # [tokens, 1]
    exact: ir.Value | None  # the spiky channels
    stats: Statistics
    balance: np.ndarray  # multiplies each row of a weight; 0 for the spiky ones


def products(core: ir.Model) -> dict[ir.Value, list[Product]]:
    """The products to quantise, by the activation that they read."""
    found = head.find(core.graph.outputs[0])
    result: dict[ir.Value, list[Product]] = {}
    for node in core.graph:
        is_head = found is not None and node is found.matmul
        if node.op_type != "MatMul":
            continue
        weight = found.weight if found is not None and is_head else input_of(node, 1)
        name, data = str(weight.name), weight.const_value
        if data is None or not weight.is_initializer() or data.dtype != FLOAT or len(data.shape) != 2:
            continue
        if (is_head or len(weight.uses()) == 1) and not _ROUTER.search(name):
            result.setdefault(input_of(node, 0), []).append(Product(node, name, data, is_head))
    return result


def convert(core: ir.Model, statistics: Mapping[str, Statistics]) -> ir.Model:
    """`statistics` is keyed by the name of the first weight that reads each activation."""
    op = Ops(core.graph)
    for x, readers in products(core).items():
        source = op.Identity(x)
        source.name = head.QUANTISED_HIDDEN if any(product.is_head for product in readers) else None
        source.type, source.shape = x.type, x.shape
        rounded = _round(op, source, readers, statistics[readers[0].name])
        leading = op.slice(op.Shape(source), 0, -1, 0)
        for product in readers:
            width = product.matrix().shape[1]
            size = head.TILE if product.is_head else width
            parts = [_multiply(op, rounded, product, at, min(at + size, width)) for at in range(0, width, size)]
            joined = op.Concat(*parts, axis=1) if product.is_head else parts[0]
            replace(product.node.outputs[0], op.Reshape(joined, op.join(leading, [width]), allowzero=1))
    return half.convert(files.finish(core), only="Gather")


def _round(op: Ops, x: ir.Value, readers: list[Product], stats: Statistics) -> _Rounded:
    name, width = readers[0].name, len(stats.centre)
    norms = np.sqrt(sum(np.einsum("ij,ij->i", m := product.matrix(), m) for product in readers))
    balance = np.sqrt(stats.spread / (norms + 1e-12)).astype(np.float32)
    inverse = 1 / balance
    balance[stats.spiky] = inverse[stats.spiky] = 0
    turn = _hadamard(width)

    centred = op.Reshape(op.Sub(x, op.weight(f"{name}/centre", ir.tensor(stats.centre))), [-1, width])
    blocks = op.Reshape(op.Mul(centred, op.weight(f"{name}/balance", ir.tensor(inverse))), [-1, len(turn)])
    turned = op.Reshape(op.MatMul(blocks, op.weight(f"hadamard{len(turn)}", ir.tensor(turn))), [-1, width])
    step = op.Max(op.Div(op.reduce("ReduceMax", op.Abs(turned), 1, keep=True), 127.0), 1e-20)
    values = op.QuantizeLinear(op.Div(turned, step), 1.0, np.uint8(128))
    exact = op.Gather(centred, stats.spiky, axis=1) if len(stats.spiky) else None
    return _Rounded(values, step, exact, stats, balance)


def _multiply(op: Ops, x: _Rounded, product: Product, start: int, stop: int) -> ir.Value:
    """Some columns of the product."""

    def stored(part: str, dtype: ir.DataType, *rows: int) -> ir.Value:
        data = files.lazy(dtype, (*rows, stop - start), lambda: _quantise(x, product, start, stop)[part])
        return op.weight(f"{product.name}/{start}/{part}", data)

    weight, scale = stored("int8", ir.DataType.INT8, len(x.balance)), stored("scale", FLOAT)
    result = op.contrib("MatMulIntegerToFloat", x.values, weight, x.step, scale, np.uint8(128))
    if x.exact is not None:
        result = op.Gemm(x.exact, stored("exact", FLOAT, len(x.stats.spiky)), result)
    return op.Add(result, stored("offset", FLOAT))


@functools.lru_cache(maxsize=1)  # its parts are written one after another
def _quantise(x: _Rounded, product: Product, start: int, stop: int) -> dict[str, np.ndarray]:
    matrix = product.matrix()[:, start:stop]
    turn = _hadamard(len(matrix))
    turned = (turn @ (matrix * x.balance[:, None]).reshape(-1, len(turn), stop - start)).reshape(matrix.shape)
    # Without VNNI, x86 adds the products of two neighbouring rows in 16 bits. With activations up to 255,
    # that cannot overflow while each such pair of weights sums to at most 128.
    even = len(turned) // 2 * 2
    pairs = np.abs(turned[0:even:2] + turned[1:even:2]).max(axis=0, initial=0)
    scale = np.maximum(np.maximum(np.abs(turned).max(axis=0), pairs) / 127, 1e-20).astype(np.float32)
    return {
        "int8": np.rint(turned / scale).astype(np.int8),
        "scale": scale,
        "offset": x.stats.centre @ matrix,
        "exact": np.array(matrix[x.stats.spiky]),
    }


def _hadamard(width: int) -> np.ndarray:
    """The orthonormal Hadamard matrix of the largest size up to _BLOCK that divides `width`."""
    matrix = np.ones((1, 1), np.float32)
    while len(matrix) < _BLOCK and width % (2 * len(matrix)) == 0:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return matrix / np.float32(np.sqrt(len(matrix)))
