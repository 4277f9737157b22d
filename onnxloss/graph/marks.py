"""The marked nodes of a core graph, and the lowering of the simple ones.

A causal core takes `input_ids` (and perhaps `position_ids`) of shape [batch, sequence], padded on the right only,
and gives `logits`. Another task's graph.py lists its own. Beside standard operators a core holds
these, in the domain `onnxloss`:

- Attention(query, key, value, sinks?; scale, window, chunk, softcap, heads, kv_heads, head_size, value_size):
  causal attention. graph/attention.py gives its formula and shapes.
- Gelu(x; tanh): x / 2 * (1 + erf(x / sqrt(2))), or with `tanh` its usual approximation.
- RMSNorm(x, weight; epsilon): x / sqrt(mean(x * x) + epsilon) * weight, over the last axis.
- Select and Spread, which graph/token_sets.py defines.

Stored folders hold these nodes, so their meaning is part of the format. A trace also emits ExpertMatMul,
Recurrence, RunningMaximum and Layer, which graph/normalise.py lowers before anything is stored.
"""

import math
from collections.abc import Callable

import onnx_ir as ir

from onnxloss.graph.ops import Ops, replace

DOMAIN = "onnxloss"


def find(graph: ir.Graph, op_type: str) -> list[ir.Node]:
    return [node for node in graph if node.domain == DOMAIN and node.op_type == op_type]


def lower(op: Ops, op_type: str, build: Callable[[Ops, ir.Node], ir.Value]) -> None:
    """Replace each marked node of this type with what `build` makes of it."""
    for node in find(op.graph, op_type):
        replace(node.outputs[0], build(op, node))
        op.graph.remove(node, safe=True)


def lower_to_standard_operators(op: Ops) -> None:
    """Gelu and RMSNorm, for any runtime."""
    lower(op, "Gelu", _standard_gelu)
    lower(op, "RMSNorm", _standard_rms_norm)


def lower_to_kernels(op: Ops) -> None:
    """Gelu and RMSNorm, as one ONNX Runtime operator each."""
    lower(op, "Gelu", _gelu_kernel)
    lower(op, "RMSNorm", _rms_norm_kernel)


def _standard_gelu(op: Ops, node: ir.Node) -> ir.Value:
    """In the very forms that ONNX Runtime fuses into one kernel."""
    x = node.inputs[0]
    if node.attributes.get_int("tanh"):
        curve = op.Tanh(op.Mul(op.Add(x, op.Mul(op.Pow(x, 3.0), 0.044715)), math.sqrt(2 / math.pi)))
    else:
        curve = op.Erf(op.Div(x, math.sqrt(2)))
    return op.Mul(op.Mul(x, 0.5), op.Add(curve, 1.0))


def _gelu_kernel(op: Ops, node: ir.Node) -> ir.Value:
    return op.contrib("FastGelu" if node.attributes.get_int("tanh") else "Gelu", node.inputs[0])


def _standard_rms_norm(op: Ops, node: ir.Node) -> ir.Value:
    x, weight = node.inputs
    mean_square = op.reduce("ReduceMean", op.Mul(x, x), axis=-1, keepdims=True)
    root_mean_square = op.Sqrt(op.Add(mean_square, node.attributes.get_float("epsilon")))
    return op.Mul(op.Div(x, root_mean_square), weight)


def _rms_norm_kernel(op: Ops, node: ir.Node) -> ir.Value:
    return op.SimplifiedLayerNormalization(*node.inputs, axis=-1, epsilon=node.attributes.get_float("epsilon"))
