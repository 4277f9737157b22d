"""Attention for a CPU: a loop over blocks of queries, each against only the keys that it can see.

graph/attention.py has the formula, and runtime/blocks.py cuts the blocks.

ONNX Runtime's GroupQueryAttention is no faster, and takes no packed rows. Masking only the edge keys, with
ScatterElements, wins a tenth at 8,192 tokens and loses half at 1,024.
"""

from dataclasses import dataclass

import onnx_ir as ir

from onnxloss.graph import attention, marks
from onnxloss.graph.attention import Attention
from onnxloss.graph.contract import Span
from onnxloss.graph.lowering import rotations
from onnxloss.graph.ops import FLOAT, INT64, Ops, tensor_sequence


@dataclass(frozen=True)
class _BlockInputs:
    """Four body inputs, each a list with one tensor for each block. runtime/blocks.py explains and fills them."""

    queries: ir.Value
    open_range: ir.Value
    edge_keys: ir.Value
    edge_bias: ir.Value

    @classmethod
    def add_to(cls, graph: ir.Graph, span: Span) -> "_BlockInputs":
        types = {"queries": INT64, "open_range": INT64, "edge_keys": INT64, "edge_bias": FLOAT}
        inputs = {part: tensor_sequence(span.input_name(part), dtype) for part, dtype in types.items()}
        graph.inputs.extend(inputs.values())
        return cls(**inputs)


def lower(op: Ops, fuse_rotations: bool) -> list[Span]:
    """Replace every marked attention node. Returns the spans whose blocks the body now takes."""
    blocks_by_span: dict[Span, _BlockInputs] = {}
    rotary_kernel = rotations.Kernel(op, FLOAT)

    def lower_layer(op: Ops, node: ir.Node) -> ir.Value:
        layer = Attention.of(node)
        if layer.span not in blocks_by_span:
            blocks_by_span[layer.span] = _BlockInputs.add_to(op.graph, layer.span)
        queries, keys = rotary_kernel.queries_and_keys(layer) if fuse_rotations else (layer.query, layer.key)
        return _loop(op, layer, queries, keys, blocks_by_span[layer.span])

    marks.lower(op, "Attention", lower_layer)
    return list(blocks_by_span)


def _loop(op: Ops, layer: Attention, queries: ir.Value, keys: ir.Value, blocks: _BlockInputs) -> ir.Value:
    def attend(loop: Ops, number: ir.Value) -> ir.Value:
        query_columns, key_columns, bias = _read_block(loop, blocks, number)
        query = loop.Gather(queries, query_columns, axis=2)
        key, value = (loop.Gather(x, key_columns, axis=2) for x in (keys, layer.value))

        def to_scores(stacked: ir.Value) -> ir.Value:
            return loop.contrib("FusedMatMul", stacked, key, transB=1, alpha=layer.scale)

        return attention.with_stacked_heads(loop, layer, query, to_scores, value, bias)

    return attention.split_heads(op, layer, op.joined_loop(op.SequenceLength(blocks.queries), attend, axis=1))


def _read_block(op: Ops, blocks: _BlockInputs, number: ir.Value) -> tuple[ir.Value, ir.Value, ir.Value]:
    """One block's query columns, its key columns, and its bias [batch, 1, queries, keys].

    The open keys come first. Every query sees them, so their bias is the zeros that Pad puts in front.
    """
    open_range = op.SequenceAt(blocks.open_range, number)
    open_keys = op.Range(op.Gather(open_range, 0), op.Gather(open_range, 1), 1)
    key_columns = op.join(open_keys, op.SequenceAt(blocks.edge_keys, number))
    padding_before_and_after = op.join([0, 0, 0], op.Shape(open_keys), [0, 0, 0, 0])
    bias = op.Pad(op.SequenceAt(blocks.edge_bias, number), padding_before_and_after)
    return op.SequenceAt(blocks.queries, number), key_columns, bias
