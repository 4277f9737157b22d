"""Convert a core to int4. As for int8, the product of x [tokens, in] and W [in, out] is first rewritten, exactly, as

    x @ W = (x - centre) / balance @ (balance * W)  +  (x - centre)[spiky] @ W[spiky]  +  centre @ W
                                     '--- int4 ---'    '---------- float32 ----------'    '- offset -'

A channel that varies much in x is made large in its blocks, so it is rounded more finely. The `spiky` channels, which
the first term leaves out, are huge on a few tokens.

The output projection and the embedding table are stored in tiles, once if they are tied. Their rows have much in
common, which would use up the four bits. So they are stored without their mean row, which is multiplied apart.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxloss.graph import cleanup, projection, weights
from onnxloss.graph.lowering.embeddings import looks_up_input_ids
from onnxloss.graph.ops import FLOAT, Ops, input_of, replace
from onnxloss.graph.precision.fp16 import halves
from onnxloss.graph.precision.int4 import packing
from onnxloss.graph.precision.int4.packing import Packed
from onnxloss.graph.precision.int8.activations import ChannelStatistics
from onnxloss.graph.precision.int8.products import Product, products, weight_norms
from onnxloss.graph.precision.weight_format import Calibration


@dataclass(frozen=True)
class _Channels:
    """How one activation is prepared for its products. Each array is [in]."""

    statistics: ChannelStatistics
    balance: np.ndarray
    centre: ir.Value
    factor: ir.Value  # 1 / balance


@dataclass(frozen=True)
class _Table:
    """A matrix [vocabulary, width]: row = packed row * factor + mean."""

    tiles: list[Packed]
    mean: ir.Value
    factor: ir.Value | None


def convert(core: ir.Model, calibration: Calibration) -> ir.Model:
    by_activation, op = products(core, calibration), Ops(core.graph)
    lookups = list(filter(looks_up_input_ids, core.graph))
    samples = calibration.inputs_of([readers[0].weight_name for readers in by_activation.values()])
    tables: dict[str, _Table] = {}
    for readers in by_activation.values():
        activation = input_of(readers[0].node, 0)
        channels = _channels(op, readers, samples.pop(readers[0].weight_name))
        centred = op.Sub(activation, channels.centre)
        balanced = op.Mul(centred, channels.factor)
        for product in readers:
            if product.is_projection:
                table = tables[product.weight_name] = _table(op, product.weight_name, product.data, channels)
                replace(product.node.outputs[0], _project(op, activation, channels, product, table))
            else:
                replace(product.node.outputs[0], _multiply(op, centred, balanced, channels, product))
    for node in lookups:
        name, data = str(input_of(node, 0).name), input_of(node, 0).const_value
        assert data is not None
        table = tables[name] = tables.get(name) or _table(op, name, data, None)
        rows = packing.look_up(op, table.tiles, input_of(node, 1))
        replace(node.outputs[0], op.Add(rows if table.factor is None else op.Mul(rows, table.factor), table.mean))
    return halves.narrow_embeddings(cleanup.finish(core))  # a table of positions


def _channels(op: Ops, readers: list[Product], sample: np.ndarray) -> _Channels:
    statistics, name = ChannelStatistics.of(sample), readers[0].weight_name
    norms = weight_norms(readers)
    balance = np.sqrt(statistics.spread / (norms + 1e-3 * norms.mean() + 1e-12)).astype(np.float32)
    centre = op.weight(f"{name}/centre", ir.tensor(statistics.centre))
    return _Channels(statistics, balance, centre, op.weight(f"{name}/factor", ir.tensor(1 / balance)))


def _multiply(op: Ops, centred: ir.Value, balanced: ir.Value, channels: _Channels, product: Product) -> ir.Value:
    name, spiky, kept = product.weight_name, channels.statistics.spiky, channels.balance.copy()
    kept[spiky] = 0
    packed = Packed.of(op, name, len(kept), product.columns, lambda: product.matrix() * kept[:, None])
    result = op.Add(packed.multiply(op, balanced), _offset(op, channels, product, 0, product.columns))
    if not len(spiky):
        return result
    rows = weights.lazy(FLOAT, (len(spiky), product.columns), lambda: product.matrix()[spiky])
    return op.Add(result, op.MatMul(op.Gather(centred, spiky, axis=-1), op.weight(f"{name}/exact", rows)))


def _offset(op: Ops, channels: _Channels, product: Product, start: int, stop: int) -> ir.Value:
    offset = weights.lazy(FLOAT, (stop - start,), lambda: channels.statistics.centre @ product.matrix()[:, start:stop])
    return op.weight(f"{product.weight_name}/{start}/offset", offset)


def _project(op: Ops, activation: ir.Value, channels: _Channels, product: Product, table: _Table) -> ir.Value:
    def tiles(hidden: ir.Value) -> Iterator[ir.Value]:
        centred = op.Sub(hidden, channels.centre)
        balanced, of_the_mean = op.Mul(centred, channels.factor), op.MatMul(centred, op.unsqueeze(table.mean, 1))
        for number, tile in enumerate(table.tiles):
            start = number * projection.STORED_TILE_WIDTH
            offset = _offset(op, channels, product, start, start + tile.columns)
            yield op.Add(op.Add(tile.multiply(op, balanced), offset), of_the_mean)

    return projection.of_stored_tiles(op, activation, len(channels.balance), product.columns, tiles)


def _table(op: Ops, name: str, data: ir.TensorProtocol, channels: _Channels | None) -> _Table:
    """One that is only looked up has no `channels`."""
    (size, width), step = data.shape.numpy(), projection.STORED_TILE_WIDTH
    mean = np.asarray(weights.to_array(data).mean(axis=0, dtype=np.float64), np.float32)
    balance = 1 if channels is None else channels.balance

    def tile(start: int, stop: int) -> Packed:
        def matrix() -> np.ndarray:
            return ((weights.to_array(data)[start:stop] - mean) * balance).T

        return Packed.of(op, f"{name}/{start}", width, stop - start, matrix)

    tiles = [tile(start, min(start + step, size)) for start in range(0, size, step)]
    return _Table(tiles, op.weight(f"{name}/mean", ir.tensor(mean)), None if channels is None else channels.factor)
