"""Three ways to compute the marked attention node: standard operators, one masked kernel, and blocks.

Each computes, for every head,

    softmax(softcap(scale * query @ key.T) + bias) @ value

where the bias is 0 for a key that the query may see and MASKED for the rest, and softcap(x) = cap * tanh(x / cap).
A sink is one more score in the softmax, which takes its share and has no value.
"""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxloss.graph.contract import MASKED, Span
from onnxloss.graph.ops import BOOL, FLOAT, HALF, INT64, Ops, input_of, tensor, tensor_sequence

_SWAP_HEADS_AND_SEQUENCE = [0, 2, 1, 3]
_MASKED_IN_FP16 = -6e4  # MASKED itself would become -inf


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
    def has_kernel(self) -> bool:
        """Whether ONNX Runtime's MultiHeadAttention can compute this."""
        return self.sinks is None and not self.softcap and self.head_size == self.value_size


@dataclass(frozen=True)
class BlockInputs:
    """Four body inputs, each a list with one tensor for each block. runtime/blocks.py explains and fills them."""

    queries: ir.Value
    open_range: ir.Value
    edge_keys: ir.Value
    edge_bias: ir.Value

    @classmethod
    def add_to(cls, graph: ir.Graph, span: Span) -> "BlockInputs":
        types = {"queries": INT64, "open_range": INT64, "edge_keys": INT64, "edge_bias": FLOAT}
        inputs = {part: tensor_sequence(span.input_name(part), dtype) for part, dtype in types.items()}
        graph.inputs.extend(inputs.values())
        return cls(**inputs)


def causal_mask(op: Ops, query_columns: ir.Value, key_columns: ir.Value) -> ir.Value:
    """[1, queries, keys]: whether the key is not after the query, for two vectors of columns."""
    return op.GreaterOrEqual(op.unsqueeze(query_columns, 0, 2), op.unsqueeze(key_columns, 0, 1))


def mask_to_bias(op: Ops, visible: ir.Value, span: Span, query_depths: ir.Value, key_depths: ir.Value) -> ir.Value:
    """The bias [batch, 1, queries, keys] that hides the keys which are not `visible`, or lie outside `span`.

    `visible` is [batch, queries, keys]. The depths, [batch, queries] and [batch, keys], count the tokens before
    each one in its own text. Any `batch` may be 1.
    """
    query_depths = op.unsqueeze(query_depths, 2)
    key_depths = op.unsqueeze(key_depths, 1)
    if span.window:
        in_window = op.Less(op.Sub(query_depths, key_depths), span.window)
        visible = op.And(visible, in_window)
    if span.chunk:
        in_chunk = op.Equal(op.Div(query_depths, span.chunk), op.Div(key_depths, span.chunk))
        visible = op.And(visible, in_chunk)
    return op.unsqueeze(op.Where(visible, 0.0, MASKED), 1)


def with_standard_operators(op: Ops, attention: Attention, bias: ir.Value) -> ir.Value:
    """Whole rows at once, in operators that every runtime has."""
    key, value = _key_and_value_for_every_head(op, attention)
    return _softmax_attention(op, attention, attention.query, key, value, bias)


def with_masked_kernel(op: Ops, attention: Attention, bias: ir.Value, in_fp16: bool) -> ir.Value:
    """Whole rows at once, in one MultiHeadAttention, which suits a GPU."""
    if not attention.has_kernel:
        return with_standard_operators(op, attention, bias)
    key, value = _key_and_value_for_every_head(op, attention)
    query, key, value = (_merge_heads(op, x) for x in (attention.query, key, value))
    if in_fp16:
        query, key, value = (op.cast(x, HALF) for x in (query, key, value))
        bias = op.cast(op.Max(bias, _MASKED_IN_FP16), HALF)
    result = _kernel(op, attention, query, key, value, bias)
    if in_fp16:
        result = op.cast(result, FLOAT)
    return _split_heads(op, attention, result)


def in_blocks(op: Ops, attention: Attention, blocks: BlockInputs, use_kernel: bool) -> ir.Value:
    """A loop over blocks of queries, each against only the keys that it can see, which suits a CPU."""
    use_kernel = use_kernel and attention.has_kernel
    all_queries = _merge_heads(op, attention.query) if use_kernel else attention.query
    all_keys, all_values = _key_and_value_for_every_head(op, attention)

    number = tensor("block", INT64, [])
    keep_going = tensor("keep_going", BOOL, [])
    results_so_far = tensor_sequence("results_so_far", FLOAT)
    loop = op.subgraph("attention", [number, keep_going, results_so_far])
    query_columns, key_columns, bias = _read_block(loop, blocks, number)
    key = loop.Gather(all_keys, key_columns, axis=2)
    value = loop.Gather(all_values, key_columns, axis=2)
    if use_kernel:
        query = loop.Gather(all_queries, query_columns, axis=1)
        result = _kernel(loop, attention, query, key, value, bias)
    else:
        query = loop.Gather(all_queries, query_columns, axis=2)
        result = _softmax_attention(loop, attention, query, key, value, bias)
    with_this_result = loop.SequenceInsert(results_so_far, result)
    with_this_result.type = results_so_far.type
    loop.output(keep_going, "still_going", BOOL, [])
    loop.graph.outputs.append(with_this_result)

    results = op.Loop(op.SequenceLength(blocks.queries), True, op.SequenceEmpty(), body=loop.graph)
    return _split_heads(op, attention, op.ConcatFromSequence(results, axis=1))


def _read_block(op: Ops, blocks: BlockInputs, number: ir.Value) -> tuple[ir.Value, ir.Value, ir.Value]:
    """One block's query columns, its key columns, and its bias [batch, 1, queries, keys].

    The open keys come first. Every query sees them, so their bias is the zeros that Pad puts in front.
    """
    open_range = op.SequenceAt(blocks.open_range, number)
    open_keys = op.Range(op.Gather(open_range, 0), op.Gather(open_range, 1), 1)
    key_columns = op.join(open_keys, op.SequenceAt(blocks.edge_keys, number))
    padding_before_and_after = op.join([0, 0, 0], op.Shape(open_keys), [0, 0, 0, 0])
    bias = op.Pad(op.SequenceAt(blocks.edge_bias, number), padding_before_and_after)
    return op.SequenceAt(blocks.queries, number), key_columns, bias


def _kernel(op: Ops, attention: Attention, query: ir.Value, key: ir.Value, value: ir.Value, bias: ir.Value) -> ir.Value:
    """The query and the result are [batch, queries, heads * size]."""
    input_bias = padding_mask = None
    inputs = (query, key, value, input_bias, padding_mask, bias)
    return op.contrib("MultiHeadAttention", *inputs, num_heads=attention.heads, scale=attention.scale)


def _softmax_attention(
    op: Ops, attention: Attention, query: ir.Value, key: ir.Value, value: ir.Value, bias: ir.Value
) -> ir.Value:
    """The inputs are [batch, heads, queries or keys, size], and the result is [batch, queries, heads, size]."""
    scores = op.MatMul(op.Mul(query, attention.scale), op.Transpose(key, perm=[0, 1, 3, 2]))
    if attention.softcap:
        scores = op.Mul(op.Tanh(op.Div(scores, attention.softcap)), attention.softcap)
    scores = op.Add(scores, bias)
    if attention.sinks is None:
        shares = op.Softmax(scores, axis=-1)
    else:
        zero_column = op.full(op.join(op.sizes(scores, 0, 1, 2), [1]), np.float32(0))
        sink_column = op.Add(zero_column, op.Reshape(attention.sinks, [1, -1, 1, 1]))
        shares_with_sink = op.Softmax(op.Concat(scores, sink_column, axis=3), axis=-1)
        shares = op.slice(shares_with_sink, 0, -1, axis=3)
    return op.Transpose(op.MatMul(shares, value), perm=_SWAP_HEADS_AND_SEQUENCE)


def _key_and_value_for_every_head(op: Ops, attention: Attention) -> tuple[ir.Value, ir.Value]:
    """With grouped heads, repeat each key and value head for the query heads that share it."""
    if attention.heads == attention.kv_heads:
        return attention.key, attention.value
    kv_head_of_each_head = np.arange(attention.heads, dtype=np.int64) // (attention.heads // attention.kv_heads)
    key = op.Gather(attention.key, kv_head_of_each_head, axis=1)
    value = op.Gather(attention.value, kv_head_of_each_head, axis=1)
    return key, value


def _merge_heads(op: Ops, x: ir.Value) -> ir.Value:
    """[batch, heads, sequence, size] to [batch, sequence, heads * size]."""
    return op.Reshape(op.Transpose(x, perm=_SWAP_HEADS_AND_SEQUENCE), [0, 0, -1])


def _split_heads(op: Ops, attention: Attention, x: ir.Value) -> ir.Value:
    """[batch, sequence, ...] to [batch, sequence, heads, value_size]."""
    return op.Reshape(x, [0, 0, attention.heads, attention.value_size])
