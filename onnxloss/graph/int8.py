"""int8 products with a scale for each token, so that a text's score does not depend on its neighbours.

Plain rounding is ruined by a few large channels. Three exact rewrites come first: activations are centred,
channels are rebalanced between activations and weights, and both are turned by a block Hadamard matrix.
"""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxloss.graph import files, half, head
from onnxloss.graph.ops import FLOAT, Ops, input_of, replace

_BLOCK = 64
_ROUTER = re.compile(r"router|\.gate\.weight|_gate\.weight")  # a flipped choice of expert is a large error
_ENOUGH_ROWS = 32


@dataclass(frozen=True)
class Product:
    node: ir.Node
    weight: ir.Value
    is_head: bool

    def matrix(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Some columns of the weight, as [in, out]."""
        values = files.array(self.weight.const_value)
        return (values.T if self.is_head else values)[:, start:stop]


@dataclass(frozen=True)
class Statistics:
    """Of one activation, for each channel."""

    centre: np.ndarray
    spread: np.ndarray

    @classmethod
    def of(cls, rows: np.ndarray) -> "Statistics":
        """Medians, because a text's first token has activations a thousand times the others'."""
        if len(rows) < _ENOUGH_ROWS:
            return cls(np.zeros(rows.shape[1], np.float32), np.ones(rows.shape[1], np.float32))
        centre = np.median(rows, axis=0)
        squares = np.square(rows - centre)
        sizes = squares.mean(axis=1)
        spread = np.sqrt(squares[sizes <= 10 * np.median(sizes)].mean(axis=0))
        return cls(centre, spread + 0.2 * np.median(spread) + 1e-12)


def products(core: ir.Model) -> dict[ir.Value, list[Product]]:
    """The products to quantise, by the activation that they read."""
    found = head.find(core.graph.outputs[0])
    result: dict[ir.Value, list[Product]] = {}
    for node in core.graph:
        if found is not None and node is found.matmul:
            product = Product(node, found.weight, True)
        elif node.op_type == "MatMul" and input_of(node, 1).is_initializer():
            product = Product(node, input_of(node, 1), False)
        else:
            continue
        data = product.weight.const_value
        assert data is not None
        once = product.is_head or len(product.weight.uses()) == 1
        if (
            data.dtype == FLOAT
            and len(data.shape) == 2
            and once
            and not _ROUTER.search(str(product.weight.name))
        ):
            result.setdefault(input_of(node, 0), []).append(product)
    return result


def convert(core: ir.Model, statistics: Mapping[str, Statistics]) -> ir.Model:
    """`statistics` is keyed by the name of the first weight that reads each activation."""
    op = Ops(core.graph)
    for x, readers in products(core).items():
        name = str(readers[0].weight.name)
        stats = statistics[name]
        squares = sum(_row_squares(product) for product in readers)
        balance = np.sqrt(stats.spread / (np.sqrt(squares) + 1e-12)).astype(np.float32)
        source = op.Identity(x)
        source.name = head.QUANTISED_HIDDEN if any(product.is_head for product in readers) else None
        source.type, source.shape = x.type, x.shape
        centred = op.Sub(source, op.weight(f"{name}/centre", ir.tensor(stats.centre)))
        flat = op.Mul(
            op.Reshape(centred, [-1, len(balance)]), op.weight(f"{name}/balance", ir.tensor(1 / balance))
        )
        turn = _hadamard(len(balance))
        turned = op.MatMul(
            op.Reshape(flat, [-1, len(turn)]), op.weight(f"hadamard{len(turn)}", ir.tensor(turn))
        )
        turned = op.Reshape(turned, [-1, len(balance)])
        step = op.Max(op.Div(op.reduce("ReduceMax", op.Abs(turned), 1, keep=True), 127.0), 1e-20)
        rounded = op.QuantizeLinear(op.Div(turned, step), 1.0, np.uint8(128))
        leading = op.slice(op.Shape(source), 0, -1, 0)
        for product in readers:
            width = product.matrix().shape[1]
            size = head.TILE if product.is_head else width
            parts = [
                _product(op, product, (start, min(start + size, width)), rounded, step, balance, stats.centre)
                for start in range(0, width, size)
            ]
            joined = op.Concat(*parts, axis=1) if product.is_head else parts[0]
            replace(product.node.outputs[0], op.Reshape(joined, op.join(leading, [width]), allowzero=1))
    return half.convert(files.finish(core), only="Gather")


def _product(
    op: Ops,
    product: Product,
    columns: tuple[int, int],
    rounded: ir.Value,
    step: ir.Value,
    balance: np.ndarray,
    centre: np.ndarray,
) -> ir.Value:
    name = f"{product.weight.name}/{columns[0]}"
    width = columns[1] - columns[0]
    parts = {
        "int8": (ir.DataType.INT8, (len(balance), width)),
        "scale": (FLOAT, (width,)),
        "offset": (FLOAT, (width,)),
    }
    job = _Job(product, columns, balance, centre)
    weight, scale, offset = (
        op.weight(f"{name}/{part}", files.lazy(dtype, shape, lambda index=index: _quantise(job)[index]))
        for index, (part, (dtype, shape)) in enumerate(parts.items())
    )
    return op.Add(op.contrib("MatMulIntegerToFloat", rounded, weight, step, scale, np.uint8(128)), offset)


@dataclass(frozen=True, eq=False)
class _Job:
    product: Product
    columns: tuple[int, int]
    balance: np.ndarray
    centre: np.ndarray


@functools.lru_cache(maxsize=1)  # its three results are written one after another
def _quantise(job: _Job) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    matrix = job.product.matrix(*job.columns)
    turn = _hadamard(len(matrix))
    turned = (turn @ (matrix * job.balance[:, None]).reshape(-1, len(turn), matrix.shape[1])).reshape(
        matrix.shape
    )
    # Without VNNI, x86 adds the products of two neighbouring rows in 16 bits. With activations up to 255,
    # that cannot overflow while each such pair of weights sums to at most 128.
    even = len(turned) // 2 * 2
    pairs = np.abs(turned[0:even:2] + turned[1:even:2]).max(axis=0, initial=0)
    scale = np.maximum(np.maximum(np.abs(turned).max(axis=0), pairs) / 127, 1e-20)
    return np.rint(turned / scale).astype(np.int8), scale.astype(np.float32), job.centre @ matrix


def _row_squares(product: Product) -> np.ndarray:
    matrix = product.matrix()
    return np.einsum("ij,ij->i", matrix, matrix)


def _hadamard(width: int) -> np.ndarray:
    """The orthonormal Hadamard matrix of the largest size up to _BLOCK that divides `width`."""
    matrix = np.ones((1, 1), np.float32)
    while len(matrix) < _BLOCK and width % (2 * len(matrix)) == 0:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return matrix / np.float32(np.sqrt(len(matrix)))
