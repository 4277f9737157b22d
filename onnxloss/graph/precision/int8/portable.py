"""The products of our int8 export in standard operators, for providers other than the CPU.

graph/precision/int8/products.py writes MatMulIntegerToFloat, which only the CPU has, on uint8 values around 128. CUDA's
MatMulInteger takes two signed factors. So the activation is rounded around 0 instead, which gives the same integer
sums.
"""

import numpy as np
import onnx_ir as ir

from onnxloss.graph.ops import FLOAT, Ops, input_of, producer, replace

_COLUMNS_MULTIPLE = 4  # cuBLAS takes no other int8 product


def convert(graph: ir.Graph) -> None:
    op = Ops(graph)
    for node in list(graph):
        if node.op_type != "MatMulIntegerToFloat":
            continue
        values, weight, token_scales, column_scales = (input_of(node, index) for index in range(4))
        quantiser = producer(values)
        if "axis" in quantiser.attributes:  # few providers take a scale for each token there
            del quantiser.attributes["axis"]
            quantiser.replace_input_with(0, op.Div(quantiser.inputs[0], token_scales))
            quantiser.replace_input_with(1, op.constant(1.0))
        quantiser.replace_input_with(2, op.constant(np.int8(0)))
        values.type = ir.TensorType(ir.DataType.INT8)
        sums = _multiply(op, values, weight)
        replace(node.outputs[0], op.Mul(op.Mul(sums, token_scales), column_scales))


def _multiply(op: Ops, values: ir.Value, weight: ir.Value) -> ir.Value:
    """To float32. GPT-2's last tile has 1,105 columns, and gets three of zeros."""
    assert weight.const_value is not None
    columns = weight.const_value.shape.numpy()[1]
    padding = -columns % _COLUMNS_MULTIPLE
    if not padding:
        return op.cast(op.MatMulInteger(values, weight), FLOAT)
    sums = op.cast(op.MatMulInteger(values, op.Pad(weight, [0, 0, 0, padding])), FLOAT)
    return op.slice(sums, 0, columns, axis=1)
