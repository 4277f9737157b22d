"""The marked nodes of a core graph, and the lowering of the simple ones.

A core takes `input_ids` (and perhaps `position_ids`) of shape [batch, sequence], padded on the right only,
and gives `logits`. Beside standard operators it holds these, in the domain `onnxloss`:

- Attention(query, key, value, sinks?; scale, window, chunk, softcap, heads, kv_heads, head_size,
  value_size): causal. Inputs are [batch, heads, sequence, size]; the output is [batch, sequence, heads, size].
- Gelu(x; tanh)
- RMSNorm(x, weight; epsilon)

Stored folders hold these nodes, so their meaning is part of format 1.
"""

import math
from collections.abc import Callable

import onnx_ir as ir

from onnxloss.graph.ops import Ops, replace

DOMAIN = "onnxloss"


def find(graph: ir.Graph, op_type: str) -> list[ir.Node]:
    return [node for node in graph if node.domain == DOMAIN and node.op_type == op_type]


def lower(op: Ops, op_type: str, build: Callable[[Ops, ir.Node], ir.Value]) -> None:
    for node in find(op.graph, op_type):
        replace(node.outputs[0], build(op, node))
        op.graph.remove(node, safe=True)


def to_standard(op: Ops) -> None:
    lower(op, "Gelu", _standard_gelu)
    lower(op, "RMSNorm", _standard_rms_norm)


def to_fused(op: Ops) -> None:
    lower(op, "Gelu", _fused_gelu)
    lower(op, "RMSNorm", _fused_rms_norm)


def _standard_gelu(op: Ops, node: ir.Node) -> ir.Value:
    x = node.inputs[0]
    if node.attributes.get_int("tanh"):
        cubic = op.Add(x, op.Mul(op.Mul(op.Mul(x, x), x), 0.044715))
        curve = op.Tanh(op.Mul(cubic, math.sqrt(2 / math.pi)))
    else:
        curve = op.Erf(op.Mul(x, math.sqrt(0.5)))
    return op.Mul(op.Mul(x, 0.5), op.Add(curve, 1.0))


def _fused_gelu(op: Ops, node: ir.Node) -> ir.Value:
    return op.contrib("FastGelu" if node.attributes.get_int("tanh") else "Gelu", node.inputs[0])


def _standard_rms_norm(op: Ops, node: ir.Node) -> ir.Value:
    x, weight = node.inputs
    mean_square = op.reduce("ReduceMean", op.Mul(x, x), -1, keep=True)
    return op.Mul(op.Div(x, op.Sqrt(op.Add(mean_square, node.attributes.get_float("epsilon")))), weight)


def _fused_rms_norm(op: Ops, node: ir.Node) -> ir.Value:
    return op.SimplifiedLayerNormalization(*node.inputs, axis=-1, epsilon=node.attributes.get_float("epsilon"))
