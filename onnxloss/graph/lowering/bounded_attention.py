"""Attention in standard operators, in which no tensor of scores is larger than one of the device's buffers may be.

The runner passes QUERY_BLOCKS, int64 [blocks, queries]: a row's columns in equal blocks, with the last column repeated
to fill the last block. runtime/blocks.py chooses them. An If then picks one of two forms:

- With one block, the rows are taken whole, a few heads at a time.
- With several, a Scan takes one block at a time, against the keys up to its last query. WebGPU has no kernel for any
  loop, so there the products run on the device, and each block's result passes through the CPU's memory.

WebGPU's fused kernels are not used. In its plugin 0.4, a causal MultiHeadAttention gives wrong numbers, and
GroupQueryAttention ignores a soft cap, both without an error.
"""

import functools
import math

import onnx_ir as ir

from onnxloss.graph import attention, marks
from onnxloss.graph.attention import Attention, Trees
from onnxloss.graph.contract import HEADS_AT_A_TIME, QUERY_BLOCKS, Span
from onnxloss.graph.ops import FLOAT, INT32, INT64, Ops, tensor

_RANK_3 = [None] * 3


def lower(op: Ops) -> int:
    """Replace every marked attention node. Returns the most heads that one has."""
    most_heads = max(Attention.of(node).heads for node in marks.find(op.graph, "Attention"))
    trees = Trees.add_to(op).in_int32(op)  # WebGPU would leave int64, and so the masks, to the CPU
    query_blocks = op.input(QUERY_BLOCKS, INT64, ["blocks", "queries"])
    is_one_block = op.Equal(op.sizes(query_blocks, 0), 1)

    @functools.cache
    def bias_of_first_block(span: Span) -> ir.Value:
        return _bias(op, trees, op.Gather(query_blocks, 0), span)

    def lower_layer(op: Ops, node: ir.Node) -> ir.Value:
        layer, whole, in_blocks = Attention.of(node), op.subgraph("whole"), op.subgraph("in_blocks")
        groups = math.ceil(layer.heads / HEADS_AT_A_TIME)
        by_head = attention.in_groups_of_heads(whole, layer, bias_of_first_block(layer.span), groups)
        whole.result(whole.Reshape(by_head, [0, 0, -1]), FLOAT, _RANK_3)
        in_blocks.result(_in_blocks(in_blocks, layer, trees, query_blocks), FLOAT, _RANK_3)
        result = op.If(is_one_block, then_branch=whole.graph, else_branch=in_blocks.graph)
        return attention.split_heads(op, layer, result)

    marks.lower(op, "Attention", lower_layer)
    return most_heads


def _in_blocks(op: Ops, layer: Attention, trees: Trees, query_blocks: ir.Value) -> ir.Value:
    queries = tensor("query_columns", INT64, [None])
    block = op.subgraph("block", [queries])
    keys = block.arange(block.Add(block.Gather(queries, [-1]), 1))
    query = block.Mul(block.Gather(layer.query, queries, axis=2), layer.scale)
    key, value = (block.Gather(x, keys, axis=2) for x in (layer.key, layer.value))

    def to_scores(stacked: ir.Value) -> ir.Value:
        return block.MatMul(stacked, block.Transpose(key, perm=[0, 1, 3, 2]))

    bias = _bias(block, trees, queries, layer.span, keys)
    by_head = attention.with_stacked_heads(block, layer, query, to_scores, value, bias)
    block.result(block.Reshape(by_head, [0, 0, -1]), FLOAT, _RANK_3)
    return attention.scan_blocks(op, block, query_blocks, op.sizes(layer.query, 2))


def _bias(op: Ops, trees: Trees, queries: ir.Value, span: Span, keys: ir.Value | None = None) -> ir.Value:
    return op.unsqueeze(attention.to_bias(op, trees.visible(op, op.cast(queries, INT32), span, keys)), 1)
