"""Attention for `export --long`: a loop over blocks of queries, each against only the keys that it can see.

It holds scores of [heads, one block, sequence]. A row's real tokens come first, so a token's column is its depth.
graph/attention.py has the formula.
"""

import onnx_ir as ir

from onnxloss.graph import attention
from onnxloss.graph.attention import Attention
from onnxloss.graph.contract import Span
from onnxloss.graph.ops import Ops

_BLOCK = 128  # queries


def lower(op: Ops, node: ir.Node) -> ir.Value:
    layer = Attention.of(node)
    length = op.sizes(layer.query, 2)
    queries, keys = op.Mul(layer.query, layer.scale), op.Transpose(layer.key, perm=[0, 1, 3, 2])
    reach = min(filter(None, (layer.span.window, layer.span.chunk)), default=None)  # no query sees further back

    def attend(loop: Ops, number: ir.Value) -> ir.Value:
        start = loop.Mul(number, [_BLOCK])
        stop = loop.Min(loop.Add(start, _BLOCK), length)
        first_key = loop.constant([0]) if reach is None else loop.Max(loop.Sub(start, reach - 1), 0)
        query = loop.Slice(queries, start, stop, [2])
        key, value = loop.Slice(keys, first_key, stop, [3]), loop.Slice(layer.value, first_key, stop, [2])
        bias = _bias(loop, start, first_key, stop, layer.span)
        return attention.with_stacked_heads(loop, layer, query, lambda own: loop.MatMul(own, key), value, bias)

    return op.joined_loop(op.Reshape(op.Div(op.Add(length, _BLOCK - 1), _BLOCK), []), attend, axis=1)


def _bias(op: Ops, first_query: ir.Value, first_key: ir.Value, stop: ir.Value, span: Span) -> ir.Value:
    """[1, 1, queries, keys], from three int64 [1]."""
    queries, keys = (op.Range(op.Reshape(first, []), op.Reshape(stop, []), 1) for first in (first_query, first_key))
    visible = attention.causal_mask(op, queries, keys)
    return attention.mask_to_bias(op, visible, span, op.unsqueeze(queries, 0), op.unsqueeze(keys, 0))
