"""Attention in which each row goes on from tokens that were run before, in standard operators.

The body takes each layer's earlier keys and values, [rows, kv_heads, capacity, size], and PAST_PLACES, which is
int64 [3, rows, capacity]: a start, an end and a depth for each earlier token. The token in column i sees it when
start <= i < end, as far back as its layer's span goes. So the texts of one row may each have a past of their own, or
share one. A token also sees its own ancestors in the batch, and its depth counts both kinds.

The body gives only the batch's own keys and values, and runtime/past.py files them. The scores for the past and for
the batch are computed apart, so that no step copies the past.
"""

import functools

import onnx_ir as ir

from onnxloss.graph import attention, marks
from onnxloss.graph.attention import Attention, Trees
from onnxloss.graph.contract import PAST_PLACES, PastTensor, Span
from onnxloss.graph.lowering import rotations
from onnxloss.graph.ops import END, FLOAT, INT64, Ops


class PastInputs:
    """Some models' later layers read the keys and values of an earlier one. Those are kept once."""

    def __init__(self, op: Ops) -> None:
        self._op = op
        self.places = op.input(PAST_PLACES, INT64, [3, "batch", "capacity"])
        self.tensors: list[PastTensor] = []
        self.inputs: dict[ir.Value, ir.Value] = {}  # by the traced value

    def of(self, traced: ir.Value, new: ir.Value, heads: int, size: int) -> ir.Value:
        """`new` is `traced` as the body computes it."""
        if traced not in self.inputs:
            tensor = PastTensor(str(len(self.tensors)), heads, size)
            self.tensors.append(tensor)
            self.inputs[traced] = self._op.input(tensor.input_name, FLOAT, ["batch", heads, "capacity", size])
            self._op.output(new, tensor.output_name, FLOAT)
        return self.inputs[traced]


def lower(op: Ops, fuse_rotations: bool) -> tuple[list[PastTensor], int]:
    """Replace every marked attention node. Returns what the body now takes, and the most heads that a layer has."""
    most_heads = max(Attention.of(node).heads for node in marks.find(op.graph, "Attention"))
    trees, past, rotary_kernel = Trees.add_to(op), PastInputs(op), rotations.Kernel(op, FLOAT)

    @functools.cache
    def bias(span: Span) -> ir.Value:
        """[rows, 1, queries, capacity + queries]"""
        starts, ends, depths = (op.Gather(past.places, index) for index in range(3))
        columns = op.unsqueeze(trees.columns, 0, 2)
        is_seen = op.And(op.GreaterOrEqual(columns, op.unsqueeze(starts, 1)), op.Less(columns, op.unsqueeze(ends, 1)))
        of_batch = op.unsqueeze(attention.to_bias(op, trees.visible(op, trees.columns, span)), 1)
        return op.Concat(attention.mask_to_bias(op, is_seen, span, trees.depths, depths), of_batch, axis=3)

    def lower_layer(op: Ops, node: ir.Node) -> ir.Value:
        layer = Attention.of(node)
        query, key = rotary_kernel.queries_and_keys(layer) if fuse_rotations else (layer.query, layer.key)
        past_keys = past.of(layer.key, key, layer.kv_heads, layer.head_size)
        past_values = past.of(layer.value, layer.value, layer.kv_heads, layer.value_size)

        stacked = attention.stack_heads(op, layer, op.Mul(query, layer.scale))
        scores = op.Concat(*(op.MatMul(stacked, op.Transpose(x, perm=[0, 1, 3, 2])) for x in (past_keys, key)), axis=3)
        shares = attention.shares_of(op, layer, attention.unstack_heads(op, layer, scores), bias(layer.span))
        shares, capacity = attention.stack_heads(op, layer, shares), op.sizes(past_keys, 2)
        of_past = op.MatMul(op.Slice(shares, [0], capacity, [3]), past_values)
        of_batch = op.MatMul(op.Slice(shares, capacity, [END], [3]), layer.value)
        result = attention.unstack_heads(op, layer, op.Add(of_past, of_batch))
        return op.Transpose(result, perm=attention.SWAP_HEADS_AND_SEQUENCE)

    marks.lower(op, "Attention", lower_layer)
    return past.tensors, most_heads
