"""Find the vocabulary matmul behind the logits, and rebuild it for fewer positions or in tiles.

Between the matmul and the logits there may be a tail of elementwise nodes (bias, scale, soft cap, casts)
whose other inputs are constants. Anything else means that there is no head to rebuild, and callers work on
the logits themselves.
"""

from dataclasses import dataclass

import onnx_ir as ir

from onnxloss.graph import files
from onnxloss.graph.ops import FLOAT, Ops, input_of, producer

TILE = 2048
QUANTISED_HIDDEN = "onnxloss.hidden"  # what an int8 head reads; part of format 1
_ELEMENTWISE = {"Add", "Sub", "Mul", "Div", "Tanh", "Sigmoid", "Cast", "Identity", "Clip"}


@dataclass(frozen=True)
class Head:
    """logits = tail(hidden @ weight.T), with the weight stored [vocabulary, width] so that it can be tied."""

    hidden: ir.Value
    weight: ir.Value
    matmul: ir.Node
    tail: tuple[ir.Node, ...]


def find(logits: ir.Value) -> Head | None:
    product, tail = strip_tail(logits)
    matmul = product.producer()
    if matmul is None or matmul.op_type != "MatMul":
        return None
    transpose = input_of(matmul, 1).producer()
    if transpose is None or transpose.op_type != "Transpose":
        return None
    weight = input_of(transpose, 0)
    if not weight.is_initializer() or weight.shape is None or len(weight.shape) != 2:
        return None
    return Head(input_of(matmul, 0), weight, matmul, tail)


def strip_tail(logits: ir.Value) -> tuple[ir.Value, tuple[ir.Node, ...]]:
    """The value before the elementwise tail, and the tail in running order."""
    tail: list[ir.Node] = []
    while (node := logits.producer()) is not None and node.domain == "" and node.op_type in _ELEMENTWISE:
        varying = [value for value in node.inputs if value is not None and not _is_row_constant(value)]
        if len(varying) != 1:
            break
        tail.insert(0, node)
        logits = varying[0]
    return logits, tuple(tail)


def tiles(op: Ops, head: Head, hidden: ir.Value) -> list[ir.Value]:
    """Float32 logits for `hidden` [positions, width], TILE columns at a time."""
    data = head.weight.const_value
    assert data is not None
    result = []
    for start in range(0, data.shape.numpy()[0], TILE):
        weight = op.weight(f"{head.weight.name}/tile{start}", files.row_range(data, start, start + TILE))
        result.append(_apply_tail(op, head.tail, op.Gemm(hidden, weight, transB=1), start))
    return result


def quantised_hidden(graph: ir.Graph) -> ir.Value | None:
    return next((value for node in graph for value in node.outputs if value.name == QUANTISED_HIDDEN), None)


def quantised_tiles(op: Ops, logits: ir.Value) -> list[ir.Value]:
    """An int8 head is stored in tiles already: tail(Reshape(Concat(tiles)))."""
    joined, tail = strip_tail(logits)
    concat = producer(input_of(producer(joined), 0))
    return [_apply_tail(op, tail, input_of(concat, i), i * TILE) for i in range(len(concat.inputs))]


def _apply_tail(op: Ops, tail: tuple[ir.Node, ...], x: ir.Value, start: int) -> ir.Value:
    """The tail, on the tile `x` that begins at column `start`."""
    for node in tail:
        inputs: list[ir.Value | None] = []
        for value in node.inputs:
            if value is not None and (data := ir.convenience.get_const_tensor(value)) is not None:
                wide = data.size > 1
                inputs.append(op.slice(op.Reshape(value, [-1]), start, start + TILE, 0) if wide else value)
            else:
                inputs.append(value and x)
        x = op.node(node.op_type, inputs, dict(node.attributes))[0]
    return op.cast(x, FLOAT)


def _is_row_constant(value: ir.Value) -> bool:
    """A scalar, or one number for each column."""
    data = ir.convenience.get_const_tensor(value)
    return data is not None and len(data.shape) <= 1
