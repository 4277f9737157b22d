"""model.onnx's attention: a block of queries at a time, against only the keys that it can see.

A row's real tokens come first, so a token's column is its depth. graph/attention.py has the formula.
"""

import functools
from dataclasses import dataclass

import onnx_ir as ir

from onnxloss.graph import attention, marks
from onnxloss.graph.attention import Attention
from onnxloss.graph.contract import Span
from onnxloss.graph.ops import Ops

_UNROLLED_BLOCKS = 4
_QUERIES_IN_A_STEP = 128


@dataclass(frozen=True)
class _Block:
    """Its queries are the columns from `start` to `stop`, and its keys those from `first_key`. Each is int64 [1]."""

    start: ir.Value
    stop: ir.Value
    first_key: ir.Value
    bias: ir.Value  # [1, 1, queries, keys]

    @classmethod
    def of(cls, op: Ops, start: ir.Value, stop: ir.Value, span: Span) -> "_Block":
        reach = min(filter(None, (span.window, span.chunk)), default=None)  # no query sees further back
        first_key = op.constant([0]) if reach is None else op.Max(op.Sub(start, reach - 1), 0)
        queries, keys = (op.Range(op.Reshape(first, []), op.Reshape(stop, []), 1) for first in (start, first_key))
        visible = attention.causal_mask(op, queries, keys)
        bias = attention.mask_to_bias(op, visible, span, op.unsqueeze(queries, 0), op.unsqueeze(keys, 0))
        return cls(start, stop, first_key, bias)

    def attend(self, op: Ops, layer: Attention, scaled_queries: ir.Value, transposed_keys: ir.Value) -> ir.Value:
        query = op.Slice(scaled_queries, self.start, self.stop, [2])
        key = op.Slice(transposed_keys, self.first_key, self.stop, [3])
        value = op.Slice(layer.value, self.first_key, self.stop, [2])
        return attention.with_stacked_heads(op, layer, query, lambda own: op.MatMul(own, key), value, self.bias)


def lower_unrolled(op: Ops, length: ir.Value) -> None:
    """With no control flow. It holds a fixed share of the scores, whose number is the square of the length."""
    size = op.Div(op.Add(length, _UNROLLED_BLOCKS - 1), _UNROLLED_BLOCKS)

    @functools.cache
    def block(number: int, span: Span) -> _Block:
        """Some runtimes take no empty tensor. So a block past the row's end repeats its last query, and is cut off."""
        start = op.Min(op.Mul(size, number), op.Sub(length, 1))
        return _Block.of(op, start, op.Min(op.Mul(size, number + 1), length), span)

    def lower(op: Ops, node: ir.Node) -> ir.Value:
        layer = Attention.of(node)
        factors = _factors(op, layer)
        results = [block(number, layer.span).attend(op, layer, *factors) for number in range(_UNROLLED_BLOCKS)]
        return op.Slice(op.Concat(*results, axis=1), [0], length, [1])

    marks.lower(op, "Attention", lower)


def lower_to_loops(op: Ops, length: ir.Value) -> None:
    """It holds scores of [heads, one step's queries, length]."""
    steps = op.Reshape(op.Div(op.Add(length, _QUERIES_IN_A_STEP - 1), _QUERIES_IN_A_STEP), [])

    def lower(op: Ops, node: ir.Node) -> ir.Value:
        layer = Attention.of(node)
        factors = _factors(op, layer)

        def step(loop: Ops, number: ir.Value) -> ir.Value:
            start = loop.Mul(number, [_QUERIES_IN_A_STEP])
            stop = loop.Min(loop.Add(start, _QUERIES_IN_A_STEP), length)
            return _Block.of(loop, start, stop, layer.span).attend(loop, layer, *factors)

        return op.joined_loop(steps, step, axis=1)

    marks.lower(op, "Attention", lower)


def _factors(op: Ops, layer: Attention) -> tuple[ir.Value, ir.Value]:
    return op.Mul(layer.query, layer.scale), op.Transpose(layer.key, perm=[0, 1, 3, 2])
