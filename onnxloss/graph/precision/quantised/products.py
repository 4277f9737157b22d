"""Make a freshly traced core multiply with its source's own codes and scales, so that none is written in fp32.

The exception is a weight that the model reads in some other way than by a product or a look-up, as DoRA does.
"""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxloss.graph import cleanup, projection, weights
from onnxloss.graph.ops import Ops, input_of, replace
from onnxloss.graph.precision.bf16 import narrow
from onnxloss.graph.precision.quantised import stored
from onnxloss.graph.precision.quantised.coded import Rows
from onnxloss.graph.precision.quantised.stored import Stored
from onnxloss.store import cache

Coded = Mapping[ir.Value, Rows]  # the core's weights that are quantised


def convert(core: ir.Model) -> ir.Model:
    """A matrix that the source has in 16 bits stays so too."""
    op = Ops(core.graph)
    views: dict[ir.Value, Any] = {weight: weights.to_view(weight.const_value) for weight in narrow.matrices_of(core)}
    coded = {weight: view for weight, view in views.items() if isinstance(view, Rows)}
    for weight, view in views.items():
        if weight not in coded and view.itemsize == 2:
            narrow.store_as(op, weight, ir.DataType.from_numpy(view.dtype))
    found = projection.find_matrix(core.graph.outputs[0])

    @functools.cache
    def parts_of(weight: ir.Value) -> list[Stored]:
        """One for each of its sources. A tied table and projection share theirs."""
        sources = enumerate(coded[weight].by_source())
        return [stored.store(op, f"{weight.name}/{index}", source, rows) for index, (source, _, rows) in sources]

    for node in list(core.graph):
        if node.op_type == "MatMul" and (factor := _coded_factor(node, coded)) is not None:
            x, parts = input_of(node, 0), parts_of(factor)
            is_projection = found is not None and node is found.matmul and len(parts) == 1
            product = _project(op, x, parts[0]) if is_projection else _multiply(op, x, parts, coded[factor])
            replace(node.outputs[0], product)
        elif node.op_type == "Gather" and _reads_coded_table(node, coded):
            replace(node.outputs[0], parts_of(input_of(node, 0))[0].look_up(input_of(node, 1)))
    return cleanup.finish(core)


def _coded_factor(matmul: ir.Node, coded: Coded) -> ir.Value | None:
    """The weight, if it is a coded matrix with a row for each of the product's outputs."""
    factor = input_of(matmul, 1)
    is_turned = (transpose := factor.producer()) is not None and transpose.op_type == "Transpose"
    weight = input_of(transpose, 0) if transpose is not None and is_turned else factor
    return weight if weight in coded and coded[weight].is_transposed != is_turned else None


def _reads_coded_table(gather: ir.Node, coded: Coded) -> bool:
    rows = coded.get(input_of(gather, 0))
    if rows is None or rows.is_transposed or gather.attributes.get_int("axis"):
        return False
    return len(rows.sources) == 1 and rows.sources[0].order is None and rows.sources[0].input_scales is None


def _multiply(op: Ops, x: ir.Value, parts: list[Stored], rows: Rows) -> ir.Value:
    products = [part.multiplier(x)(0, part.row_count) for part in parts]
    joined = products[0] if len(products) == 1 else op.Concat(*products, axis=-1)
    outputs = np.concatenate([own for _, own, _ in rows.by_source()])
    if np.all(np.diff(outputs) == 1):
        return joined
    name = f"interleaved/{cache.digest(outputs.tobytes())}"  # as gpt-oss has its gates. All its experts share this one.
    return op.Gather(joined, op.weight(name, ir.tensor(np.argsort(outputs))), axis=-1)


def _project(op: Ops, activation: ir.Value, matrix: Stored) -> ir.Value:
    def tiles(hidden: ir.Value) -> list[ir.Value]:
        multiply, size, step = matrix.multiplier(hidden), matrix.row_count, projection.STORED_TILE_WIDTH
        return [multiply(start, min(start + step, size)) for start in range(0, size, step)]

    return projection.of_stored_tiles(op, activation, matrix.source.width, matrix.row_count, tiles)
