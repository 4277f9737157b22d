"""Make a CPU round where a GPU does.

ONNX Runtime's CPU provider computes fp16 nodes in fp32, and drops the casts between them. So nothing there is rounded,
and nothing overflows. This puts a rounding that it cannot drop after each node that computes an fp16 value.
"""

import onnx_ir as ir

from onnxloss.graph import cleanup
from onnxloss.graph.ops import FLOAT, HALF, Ops, casts_to, insert_after
from onnxloss.graph.precision.fp16.stay_in_fp16 import LAYOUT

_COMPUTE_NOTHING = LAYOUT | {"Concat", "Constant", "If", "Scan"}


def convert(model: ir.Model) -> None:
    graph = cleanup.finish(model).graph  # which puts the nodes in running order
    halves = {value for value in (*graph.inputs, *graph.initializers.values()) if value.dtype == HALF}
    _round_results(Ops(graph), halves)


def _round_results(op: Ops, halves: set[ir.Value]) -> None:
    """`halves` gains each fp16 value. Few of them have their type written down."""
    for node in list(op.graph):
        subgraphs = [own.as_graph() for own in node.attributes.values() if own.type == ir.AttributeType.GRAPH]
        for subgraph in subgraphs:
            _round_results(Ops(subgraph, op.opset), halves)
        if subgraphs:
            is_half = subgraphs[0].outputs[0].dtype == HALF
        elif node.op_type in ("Cast", "Shape", "Size"):
            is_half = casts_to(node, HALF)
        else:
            is_half = bool(node.inputs) and node.inputs[0] in halves
        if is_half:
            halves.update(node.outputs)
            if node.op_type not in _COMPUTE_NOTHING:
                halves.add(insert_after(node.outputs[0], lambda value: rounded(op, value)))


def rounded(op: Ops, value: ir.Value) -> ir.Value:
    """A cast down and up again, between two nodes that change nothing, and keep other casts away from that pair."""
    before = op.Cast(value, to=int(FLOAT))
    after = op.Cast(op.Cast(op.Max(before, before), to=int(HALF)), to=int(FLOAT))
    return op.Cast(op.Max(after, after), to=int(HALF))
