"""Four bits for each weight, in blocks of 32 along a product's input, with a scale and a zero point for each block.

As for int8, the product of x [tokens, in] and W [in, out] is first rewritten, exactly, as

    x @ W = (x / balance) @ (balance * W)  +  x[spiky] @ W[spiky]
                            '--- int4 ---'    '---- float32 ----'

A channel that is large in x is made large in its blocks, so it is rounded more finely. The `spiky` channels, which the
first term leaves out, are huge on a few tokens. ONNX Runtime rounds and packs the blocks, for its MatMulNBits.

The output projection is stored in tiles. If it is the embedding table too, the embeddings are read from those.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxloss.graph import cleanup, projection, weights
from onnxloss.graph.lowering.embeddings import looks_up_input_ids
from onnxloss.graph.ops import FLOAT, Ops, input_of, replace
from onnxloss.graph.precision.fp16 import halves
from onnxloss.graph.precision.int8.activations import ChannelStatistics
from onnxloss.graph.precision.int8.products import Product, products, weight_norms
from onnxloss.graph.precision.weight_format import Calibration

_BLOCK, _BITS = 32, 4
_UINT8 = ir.DataType.UINT8


@dataclass(frozen=True)
class _Packed:
    """A matrix [in, out]. Two numbers of four bits share a byte."""

    values: ir.Value  # uint8 [out, blocks, 16]
    scales: ir.Value  # [out, blocks]
    zero_points: ir.Value  # uint8 [out, blocks / 2]
    width: int
    columns: int


def convert(core: ir.Model, calibration: Calibration) -> ir.Model:
    by_activation, op = products(core), Ops(core.graph)
    lookups = list(filter(looks_up_input_ids, core.graph))
    samples = calibration.inputs_of([readers[0].weight_name for readers in by_activation.values()])
    tables: dict[str, tuple[list[_Packed], ir.Value | None]] = {}  # each one's tiles, and what undoes its balance
    for readers in by_activation.values():
        activation, name = input_of(readers[0].node, 0), readers[0].weight_name
        statistics = ChannelStatistics.of(samples.pop(name))
        sizes = np.hypot(statistics.spread, statistics.centre)
        balance = np.sqrt(sizes / (weight_norms(readers) + 1e-12)).astype(np.float32)
        factor = op.weight(f"{name}/factor", ir.tensor(1 / balance))
        balanced = op.Mul(activation, factor)
        for product in readers:
            if product.is_projection:
                result, tiles = _project(op, activation, factor, product, balance)
                tables[product.weight_name] = tiles, factor
            else:
                result = _multiply(op, activation, balanced, product, balance, statistics.spiky)
            replace(product.node.outputs[0], result)
    for node in lookups:
        table = input_of(node, 0)
        if table.name not in tables:
            tables[str(table.name)] = _table_in_tiles(op, table), None
        replace(node.outputs[0], _look_up(op, input_of(node, 1), *tables[str(table.name)]))
    return halves.narrow_embeddings(cleanup.finish(core))  # a table of positions


def _multiply(
    op: Ops, activation: ir.Value, balanced: ir.Value, product: Product, balance: np.ndarray, spiky: np.ndarray
) -> ir.Value:
    kept = balance.copy()
    kept[spiky] = 0
    name = product.weight_name
    result = _product(
        op, balanced, _pack(op, name, len(balance), product.columns, lambda: product.matrix() * kept[:, None])
    )
    if not len(spiky):
        return result
    rows = op.weight(
        f"{name}/exact", weights.lazy(FLOAT, (len(spiky), product.columns), lambda: product.matrix()[spiky])
    )
    return op.Add(result, op.MatMul(op.Gather(activation, spiky, axis=-1), rows))


def _project(
    op: Ops, activation: ir.Value, factor: ir.Value, product: Product, balance: np.ndarray
) -> tuple[ir.Value, list[_Packed]]:
    """The logits, in the form that graph/projection.py looks for, and the tiles that give them."""
    hidden = op.Identity(activation)
    hidden.name, hidden.type, hidden.shape = projection.STORED_HIDDEN_NAME, activation.type, activation.shape
    balanced = op.Reshape(op.Mul(hidden, factor), [-1, len(balance)])
    tiles = _pack_in_tiles(op, product.weight_name, product.data, balance)
    logits = op.Concat(*(_product(op, balanced, tile) for tile in tiles), axis=1)
    leading_sizes = op.slice(op.Shape(hidden), 0, -1, axis=0)
    return op.Reshape(logits, op.join(leading_sizes, [product.columns]), allowzero=1), tiles


def _product(op: Ops, x: ir.Value, matrix: _Packed) -> ir.Value:
    parts = (matrix.values, matrix.scales, matrix.zero_points)
    return op.contrib("MatMulNBits", x, *parts, K=matrix.width, N=matrix.columns, bits=_BITS, block_size=_BLOCK)


def _table_in_tiles(op: Ops, table: ir.Value) -> list[_Packed]:
    data = table.const_value
    assert data is not None
    return _pack_in_tiles(op, str(table.name), data, np.ones(data.shape.numpy()[1], np.float32))


def _look_up(op: Ops, ids: ir.Value, tiles: list[_Packed], factor: ir.Value | None) -> ir.Value:
    """A session joins the tiles once, as it loads."""
    values = op.Reshape(op.join(*(tile.values for tile in tiles)), [0, -1])
    scales, zero_points = op.join(*(tile.scales for tile in tiles)), op.join(*(tile.zero_points for tile in tiles))
    rows = op.contrib(
        "GatherBlockQuantized", values, ids, scales, zero_points, quantize_axis=1, bits=_BITS, block_size=_BLOCK
    )
    rows = op.slice(rows, 0, tiles[0].width, axis=-1)  # without what filled the last block
    return rows if factor is None else op.Mul(rows, factor)


def _pack_in_tiles(op: Ops, name: str, table: ir.TensorProtocol, balance: np.ndarray) -> list[_Packed]:
    """`table` is [vocabulary, width]."""

    def tile(start: int, stop: int) -> _Packed:
        return _pack(
            op, f"{name}/{start}", len(balance), stop - start, lambda: (weights.to_array(table)[start:stop] * balance).T
        )

    size, step = table.shape.numpy()[0], projection.STORED_TILE_WIDTH
    return [tile(start, min(start + step, size)) for start in range(0, size, step)]


def _pack(op: Ops, name: str, width: int, columns: int, matrix: Callable[[], np.ndarray]) -> _Packed:
    blocks = math.ceil(width / _BLOCK)

    def stored(index: int, part: str, dtype: ir.DataType, *sizes: int) -> ir.Value:
        shape = (columns, *sizes)
        return op.weight(f"{name}/{part}", weights.lazy(dtype, shape, lambda: _rounded(matrix)[index].reshape(shape)))

    values = stored(0, "int4", _UINT8, blocks, _BLOCK // 2)
    return _Packed(
        values,
        stored(1, "scales", FLOAT, blocks),
        stored(2, "zero_points", _UINT8, math.ceil(blocks / 2)),
        width,
        columns,
    )


@functools.lru_cache(maxsize=1)  # the parts of one matrix are written one after another
def _rounded(matrix: Callable[[], np.ndarray]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    from onnxruntime.quantization import matmul_nbits_quantizer as nbits

    settings = nbits.DefaultWeightOnlyQuantConfig(block_size=_BLOCK, is_symmetric=False)
    values, scales, zero_points = nbits.DefaultWeightOnlyQuantizer(settings).qbits_block_quant(
        np.ascontiguousarray(matrix(), np.float32)
    )
    return values, scales, zero_points
