"""The marked attention node in standard operators. graph/lowering has it for a CPU, for CUDA and for WebGPU.

Each form computes, for every head,

    softmax(softcap(scale * query @ key.T) + bias) @ value

where the bias is 0 for a key that the query may see and HIDDEN_KEY for the rest, and softcap(x) = cap * tanh(x / cap).
A sink is one more score in the softmax, which takes its share and has no value.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxloss.graph import matching
from onnxloss.graph.contract import HIDDEN_KEY, Span
from onnxloss.graph.ops import BATCH_SEQUENCE, INT32, INT64, Ops, input_of

SWAP_HEADS_AND_SEQUENCE = [0, 2, 1, 3]
_GROUPS_OF_HEADS = 4


@dataclass(frozen=True)
class Attention:
    """The inputs and attributes of one marked node. Its result is [batch, sequence, heads, value_size]."""

    query: ir.Value  # [batch, heads, sequence, head_size]
    key: ir.Value  # [batch, kv_heads, sequence, head_size]
    value: ir.Value  # [batch, kv_heads, sequence, value_size]
    sinks: ir.Value | None  # [heads]
    span: Span
    scale: float
    softcap: float  # 0 for none
    heads: int
    kv_heads: int
    head_size: int
    value_size: int

    @classmethod
    def of(cls, node: ir.Node) -> "Attention":
        attributes = {name: attribute.value for name, attribute in node.attributes.items()}
        span = Span(attributes.pop("window"), attributes.pop("chunk"))
        sinks = node.inputs[3] if len(node.inputs) > 3 else None
        return cls(input_of(node, 0), input_of(node, 1), input_of(node, 2), sinks, span, **attributes)

    @property
    def kv_head_of_each_head(self) -> np.ndarray:
        return np.arange(self.heads, dtype=np.int64) // (self.heads // self.kv_heads)


@dataclass(frozen=True)
class Trees:
    """The two body inputs that say which tokens of a packed row see one another. See runtime/batch.py."""

    subtree_ends: ir.Value
    depths: ir.Value
    columns: ir.Value  # 0, 1, ... for a whole row
    integer: type = np.int64  # the type of all three

    @classmethod
    def add_to(cls, op: Ops) -> "Trees":
        subtree_ends = op.input("subtree_ends", INT64, BATCH_SEQUENCE)
        depths = op.input("depths", INT64, BATCH_SEQUENCE)
        return cls(subtree_ends, depths, op.arange(op.sizes(depths, 1)))

    def in_int32(self, op: Ops) -> "Trees":
        subtree_ends, depths, columns = (op.cast(x, INT32) for x in (self.subtree_ends, self.depths, self.columns))
        return Trees(subtree_ends, depths, columns, np.int32)

    def visible(self, op: Ops, query_columns: ir.Value, span: Span, keys: ir.Value | None = None) -> ir.Value:
        """[batch, queries, keys]: query i sees key j when j <= i < subtree_ends[j], and j is within `span`.

        `keys` lists their columns, if they are not all of the row's.
        """
        key_columns, ends, depths = (
            x if keys is None else op.Gather(x, keys, axis=-1) for x in (self.columns, self.subtree_ends, self.depths)
        )
        before_end = op.Less(op.unsqueeze(query_columns, 0, 2), op.unsqueeze(ends, 1))
        is_ancestor = op.And(causal_mask(op, query_columns, key_columns), before_end)
        return _within_span(op, is_ancestor, span, op.Gather(self.depths, query_columns, axis=1), depths, self.integer)


def causal_mask(op: Ops, query_columns: ir.Value, key_columns: ir.Value) -> ir.Value:
    """[1, queries, keys]: whether the key is not after the query, for two vectors of columns."""
    return op.GreaterOrEqual(op.unsqueeze(query_columns, 0, 2), op.unsqueeze(key_columns, 0, 1))


def mask_to_bias(op: Ops, visible: ir.Value, span: Span, query_depths: ir.Value, key_depths: ir.Value) -> ir.Value:
    """The bias [batch, 1, queries, keys] that hides the keys which are not `visible`, or lie outside `span`.

    `visible` is [batch, queries, keys]. The depths, [batch, queries] and [batch, keys], count the tokens before
    each one in its own text. Any `batch` may be 1.
    """
    return op.unsqueeze(to_bias(op, _within_span(op, visible, span, query_depths, key_depths)), 1)


def to_bias(op: Ops, visible: ir.Value) -> ir.Value:
    return op.Where(visible, 0.0, HIDDEN_KEY)


def _within_span(
    op: Ops, visible: ir.Value, span: Span, query_depths: ir.Value, key_depths: ir.Value, integer: type = np.int64
) -> ir.Value:
    query_depths = op.unsqueeze(query_depths, 2)
    key_depths = op.unsqueeze(key_depths, 1)
    if span.window:
        in_window = op.Less(op.Sub(query_depths, integer(span.window)), key_depths)
        visible = op.And(visible, in_window)
    if span.chunk:
        in_chunk = op.Equal(op.Div(query_depths, integer(span.chunk)), op.Div(key_depths, integer(span.chunk)))
        visible = op.And(visible, in_chunk)
    return visible


def with_standard_operators(op: Ops, attention: Attention, bias: ir.Value) -> ir.Value:
    """Whole rows at once, in operators that every runtime has."""
    key, value = _key_and_value_for_every_head(op, attention)
    return softmax_attention(op, attention, attention.query, key, value, bias)


def in_groups_of_heads(op: Ops, attention: Attention, bias: ir.Value, groups: int = _GROUPS_OF_HEADS) -> ir.Value:
    """The same, holding the scores of only some heads at a time.

    Blocks of queries would be faster. But a static quantiser gives each block its own scales, and a token's loss would
    then depend on the length of its row.
    """
    results = []
    for heads in np.array_split(np.arange(attention.heads, dtype=np.int64), min(attention.heads, groups)):
        query = op.Gather(attention.query, heads, axis=1)
        kv_heads = attention.kv_head_of_each_head[heads]
        key, value = (op.Gather(x, kv_heads, axis=1) for x in (attention.key, attention.value))
        group = (
            attention
            if attention.sinks is None
            else dataclasses.replace(attention, sinks=op.Gather(attention.sinks, heads))
        )
        results.append(softmax_attention(op, group, query, key, value, bias))
    return op.Concat(*results, axis=2)


def softmax_attention(
    op: Ops, attention: Attention, query: ir.Value, key: ir.Value, value: ir.Value, bias: ir.Value
) -> ir.Value:
    """The inputs are [batch, heads, queries or keys, size], and the result is [batch, queries, heads, size]."""
    scores = op.MatMul(op.Mul(query, attention.scale), op.Transpose(key, perm=[0, 1, 3, 2]))
    shares = shares_of(op, attention, scores, bias)
    return op.Transpose(op.MatMul(shares, value), perm=SWAP_HEADS_AND_SEQUENCE)


def with_stacked_heads(
    op: Ops,
    layer: Attention,
    query: ir.Value,
    to_scores: Callable[[ir.Value], ir.Value],
    value: ir.Value,
    bias: ir.Value,
) -> ir.Value:
    """As `softmax_attention`, but no key or value is repeated: the heads that share one become one taller matrix.

    `to_scores` multiplies such queries, [batch, kv_heads, queries of all those heads, size], with the keys.
    """
    scores = unstack_heads(op, layer, to_scores(stack_heads(op, layer, query)))
    shares = stack_heads(op, layer, shares_of(op, layer, scores, bias))
    return op.Transpose(unstack_heads(op, layer, op.MatMul(shares, value)), perm=SWAP_HEADS_AND_SEQUENCE)


def stack_heads(op: Ops, layer: Attention, x: ir.Value) -> ir.Value:
    """[batch, heads, queries, any] to [batch, kv_heads, the queries of all that share one, any]."""
    return op.Reshape(x, [0, layer.kv_heads, -1, 0])


def unstack_heads(op: Ops, layer: Attention, x: ir.Value) -> ir.Value:
    return op.Reshape(x, [0, layer.heads, -1, 0])


def shares_of(op: Ops, attention: Attention, scores: ir.Value, bias: ir.Value) -> ir.Value:
    """From scaled scores to the share that each query gives each key. Both are [batch, heads, queries, keys]."""
    if attention.softcap:
        scores = op.Mul(op.Tanh(op.Div(scores, attention.softcap)), attention.softcap)
    scores = op.Add(scores, bias)
    if attention.sinks is None:
        return op.Softmax(scores, axis=-1)
    zero_column = op.full(op.join(op.sizes(scores, 0, 1, 2), [1]), np.float32(0))
    sink_column = op.Add(zero_column, op.Reshape(attention.sinks, [1, -1, 1, 1]))
    shares_with_sink = op.Softmax(op.Concat(scores, sink_column, axis=3), axis=-1)
    return op.slice(shares_with_sink, 0, -1, axis=3)


def _key_and_value_for_every_head(op: Ops, attention: Attention) -> tuple[ir.Value, ir.Value]:
    """With grouped heads, repeat each key and value head for the query heads that share it."""
    if attention.heads == attention.kv_heads:
        return attention.key, attention.value
    key = op.Gather(attention.key, attention.kv_head_of_each_head, axis=1)
    value = op.Gather(attention.value, attention.kv_head_of_each_head, axis=1)
    return key, value


def scan_blocks(op: Ops, block: Ops, query_blocks: ir.Value, width: ir.Value) -> ir.Value:
    """Run `block` on each row of `query_blocks`, and join its results [batch, queries, size] into rows of `width`."""
    by_block = op.Scan(query_blocks, body=block.graph, num_scan_inputs=1)  # [blocks, batch, queries, size]
    joined = op.Reshape(op.Transpose(by_block, perm=[1, 0, 2, 3]), op.join([0, -1], op.sizes(by_block, 3)))
    return op.Slice(joined, [0], width, [1])


def swap_heads_and_sequence(op: Ops, x: ir.Value) -> ir.Value:
    """Most models have just done the same, and then that is left out."""
    return matching.before_transpose(x, SWAP_HEADS_AND_SEQUENCE) or op.Transpose(x, perm=SWAP_HEADS_AND_SEQUENCE)


def merge_heads(op: Ops, x: ir.Value) -> ir.Value:
    """[batch, heads, sequence, size] to [batch, sequence, heads * size]."""
    return op.Reshape(op.Transpose(x, perm=SWAP_HEADS_AND_SEQUENCE), [0, 0, -1])


def split_heads(op: Ops, attention: Attention, x: ir.Value) -> ir.Value:
    """[batch, sequence, ...] to [batch, sequence, heads, value_size]."""
    return op.Reshape(x, [0, 0, attention.heads, attention.value_size])
