"""On a GPU, keep in fp16 what lies between one fp16 result and the next fp16 input.

An fp16 core widens each product's result to float32, and narrows each product's input. Between two products there is
often only an activation function, or a change of layout. In float32 that moves three times the bytes, and a GPU's time
goes into moving bytes.

Only steps that cannot leave fp16's range on the way are taken. The residual stream is a sum of two values that vary,
which is not among them, so it stays in float32, and the norms with it.
"""

import onnx_ir as ir

from onnxloss.graph import cleanup
from onnxloss.graph.ops import FLOAT, HALF, Ops, casts_to, input_of

# The first input of each is its data.
LAYOUT = {"Flatten", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"}
_ACTIVATIONS = {"FastGelu", "Gelu", "Relu", "Sigmoid"}


def convert(model: ir.Model) -> None:
    op = Ops(cleanup.finish(model).graph)  # which puts the nodes in running order
    in_fp16: dict[ir.Value, ir.Value] = {}  # for each float32 value that can be computed in fp16, that twin
    for node in list(op.graph):
        source = node.inputs[0] if node.inputs else None
        if source is None:
            continue
        if casts_to(node, FLOAT) and source.dtype == HALF:
            in_fp16[node.outputs[0]] = source
        elif casts_to(node, HALF) and source in in_fp16 and not node.outputs[0].is_graph_output():
            node.outputs[0].replace_all_uses_with(in_fp16[source])
        elif node.op_type == "Shape" and source in in_fp16:  # or the float32 value would be computed for its shape
            node.replace_input_with(0, in_fp16[source])
        elif (inputs := _fp16_inputs(op, node, in_fp16)) is not None:
            in_fp16.update(zip(node.outputs, op.copy_node(node, inputs), strict=True))


def _fp16_inputs(op: Ops, node: ir.Node, in_fp16: dict[ir.Value, ir.Value]) -> list[ir.Value | None] | None:
    """The inputs for a twin of `node`, or None if it can have none. Twins that nothing reads are dropped later."""
    first, *others = node.inputs
    if first is None or first not in in_fp16:
        return None
    if node.op_type in LAYOUT or (node.op_type in _ACTIVATIONS and not others):
        return [in_fp16[first], *others]
    if node.op_type == "Mul" and others[0] in in_fp16:  # a gate
        return [in_fp16[first], in_fp16[input_of(node, 1)]]
    if node.op_type == "Add" and input_of(node, 1).is_initializer():  # a bias
        return [in_fp16[first], op.cast(input_of(node, 1), HALF)]
    return None
