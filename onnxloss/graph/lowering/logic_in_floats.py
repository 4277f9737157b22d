"""Compute And, Or and their kin as arithmetic on 0 and 1.

WebGPU's plugin 0.4 keeps each shader under a key that does not say which of two bool operands is broadcast. So a mask
can get the shader of another one, even of another model in the same process, and is then wrong without an error.
"""

import onnx_ir as ir

from onnxloss.graph import cleanup
from onnxloss.graph.ops import BOOL, FLOAT, Ops, input_of, replace

_ARITHMETIC = {"And": "Mul", "Or": "Add", "Xor": "Sub", "Equal": "Sub"}  # whatever is not 0 is true


def convert(model: ir.Model) -> None:
    for node in list(model.graph.all_nodes()):
        if node.op_type not in _ARITHMETIC or (node.op_type == "Equal" and input_of(node, 0).dtype != BOOL):
            continue
        assert isinstance(node.graph, ir.Graph)
        op = Ops(node.graph, model.opset_imports[""])
        numbers = [op.cast(input_of(node, index), FLOAT) for index in (0, 1)]
        result = op.cast(op.node(_ARITHMETIC[node.op_type], numbers)[0], BOOL)
        replace(node.outputs[0], op.Not(result) if node.op_type == "Equal" else result)
        node.graph.remove(node, safe=True)
    cleanup.finish(model)
