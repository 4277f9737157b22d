"""Three lowerings of the marked attention node: standard operators, causal blocks, one masked kernel."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxloss.graph.names import MASKED, Span
from onnxloss.graph.ops import BOOL, FLOAT, HALF, INT64, Ops, input_of, tensor

_SWAP = [0, 2, 1, 3]  # between [batch, heads, sequence, size] and [batch, sequence, heads, size]


@dataclass(frozen=True)
class Attention:
    query: ir.Value
    key: ir.Value
    value: ir.Value
    sinks: ir.Value | None
    span: Span
    scale: float
    softcap: float
    heads: int
    kv_heads: int
    head_size: int
    value_size: int

    @classmethod
    def of(cls, node: ir.Node) -> "Attention":
        given = {name: attribute.value for name, attribute in node.attributes.items()}
        span = Span(given.pop("window"), given.pop("chunk"))
        sinks = node.inputs[3] if len(node.inputs) > 3 else None
        return cls(input_of(node, 0), input_of(node, 1), input_of(node, 2), sinks, span, **given)

    @property
    def has_kernel(self) -> bool:
        """Whether MultiHeadAttention can compute this."""
        return self.sinks is None and not self.softcap and self.head_size == self.value_size


def bias(op: Ops, visible: ir.Value, span: Span, queries: ir.Value, keys: ir.Value) -> ir.Value:
    """What to add to the scores, [batch or 1, 1, q, k].

    `visible` is [batch or 1, q, k]; `queries` and `keys` are positions, [batch or 1, q] and [batch or 1, k].
    """
    queries, keys = op.unsqueeze(queries, 2), op.unsqueeze(keys, 1)
    if span.window:
        visible = op.And(visible, op.Less(op.Sub(queries, keys), span.window))
    if span.chunk:
        visible = op.And(visible, op.Equal(op.Div(queries, span.chunk), op.Div(keys, span.chunk)))
    return op.unsqueeze(op.Where(visible, 0.0, MASKED), 1)


def causal(op: Ops, queries: ir.Value, keys: ir.Value) -> ir.Value:
    """[1, q, k]: whether key column <= query column, for two vectors of columns."""
    return op.GreaterOrEqual(op.unsqueeze(queries, 0, 2), op.unsqueeze(keys, 0, 1))


def standard(op: Ops, a: Attention, added: ir.Value) -> ir.Value:
    key, value = _repeat_heads(op, a, a.key), _repeat_heads(op, a, a.value)
    return op.Transpose(_softmax_attention(op, a, a.query, key, value, added), perm=_SWAP)


def masked_kernel(op: Ops, a: Attention, added: ir.Value, half: bool) -> ir.Value:
    """One MultiHeadAttention over whole rows, which suits a GPU."""
    if not a.has_kernel:
        return standard(op, a, added)
    key, value = _repeat_heads(op, a, a.key), _repeat_heads(op, a, a.value)
    inputs = [_merge_heads(op, x) for x in (a.query, key, value)]
    if half:
        inputs, added = [op.cast(x, HALF) for x in inputs], op.cast(op.Max(added, -6e4), HALF)
    merged = op.contrib("MultiHeadAttention", *inputs, None, None, added, num_heads=a.heads, scale=a.scale)
    return op.Reshape(op.cast(merged, FLOAT) if half else merged, [0, 0, a.heads, a.value_size])


def in_blocks(op: Ops, a: Attention, plan: dict[str, ir.Value], kernel: bool) -> ir.Value:
    """Loop over blocks of queries, each against only the keys that it can see, which suits a CPU.

    `plan` holds three sequences with an entry a block: `queries` and `keys` (columns), and `bias`.
    """
    kernel = kernel and a.has_kernel
    query = _merge_heads(op, a.query) if kernel else a.query
    key, value = _repeat_heads(op, a, a.key), _repeat_heads(op, a, a.value)

    index, going = tensor("block", INT64, []), tensor("going", BOOL, [])
    done = ir.Value(name="done", type=ir.SequenceType(ir.TensorType(FLOAT)))
    body = Ops(ir.Graph([index, going, done], [], nodes=[], name="attention"), op.opset)
    queries, keys, added = (body.SequenceAt(plan[part], index) for part in ("queries", "keys", "bias"))
    key, value = body.Gather(key, keys, axis=2), body.Gather(value, keys, axis=2)
    if kernel:
        inputs = (body.Gather(query, queries, axis=1), key, value, None, None, added)
        block = body.contrib("MultiHeadAttention", *inputs, num_heads=a.heads, scale=a.scale)
    else:
        block = _softmax_attention(body, a, body.Gather(query, queries, axis=2), key, value, added)
        block = body.Transpose(block, perm=_SWAP)
    body.output(going, "still_going", BOOL, [])
    body.graph.outputs.append(longer := body.SequenceInsert(done, block))
    longer.type = done.type

    blocks = op.Loop(op.SequenceLength(plan["queries"]), True, op.SequenceEmpty(), body=body.graph)
    return op.Reshape(op.ConcatFromSequence(blocks, axis=1), [0, 0, a.heads, a.value_size])


def _softmax_attention(
    op: Ops, a: Attention, query: ir.Value, key: ir.Value, value: ir.Value, added: ir.Value
) -> ir.Value:
    scores = op.MatMul(op.Mul(query, a.scale), op.Transpose(key, perm=[0, 1, 3, 2]))
    if a.softcap:
        scores = op.Mul(op.Tanh(op.Div(scores, a.softcap)), a.softcap)
    scores = op.Add(scores, added)
    if a.sinks is None:
        return op.MatMul(op.Softmax(scores, axis=-1), value)
    column = op.full(op.join(op.dims(scores, 0, 1, 2), [1]), np.float32(0))
    scores = op.Concat(scores, op.Add(column, op.Reshape(a.sinks, [1, -1, 1, 1])), axis=3)
    return op.MatMul(op.slice(op.Softmax(scores, axis=-1), 0, -1, 3), value)


def _repeat_heads(op: Ops, a: Attention, x: ir.Value) -> ir.Value:
    if a.heads == a.kv_heads:
        return x
    return op.Gather(x, np.arange(a.heads, dtype=np.int64) // (a.heads // a.kv_heads), axis=1)


def _merge_heads(op: Ops, x: ir.Value) -> ir.Value:
    return op.Reshape(op.Transpose(x, perm=_SWAP), [0, 0, -1])
