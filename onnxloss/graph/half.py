"""fp16: weights and their products in half precision; the residual stream, norms and the loss in float32."""

import numpy as np
import onnx_ir as ir

from onnxloss.errors import OnnxLossError
from onnxloss.graph import files
from onnxloss.graph.ops import FLOAT, HALF, Ops, input_of, producer


def convert(core: ir.Model, only: str | None = None) -> ir.Model:
    """`only` keeps to weights that nothing but that operator reads."""
    op = Ops(core.graph)
    for name, weight in list(core.graph.initializers.items()):
        data = weight.const_value
        readers = _readers(weight)
        if data is None or data.dtype != FLOAT or len(data.shape) != 2 or not readers:
            continue
        if only is not None and any(node.op_type != only for node in readers):
            continue
        weight.const_value = files.lazy(HALF, data.shape.numpy(), lambda n=name, d=data: _to_half(n, d))
        for value in (weight, *(node.outputs[0] for node in weight.consumers() if node.op_type == "Transpose")):
            value.dtype = HALF
        for node in readers:
            if node.op_type == "MatMul":
                x = input_of(node, 0)
                node.replace_input_with(0, narrow := op.cast(x, HALF))
                narrow.shape = x.shape
            result = node.outputs[0]
            wide = op.Cast(None, to=int(FLOAT))
            wide.type, wide.shape, wide.name, result.name = (ir.TensorType(FLOAT), result.shape, result.name, None)
            result.replace_all_uses_with(wide, replace_graph_outputs=True)
            result.dtype = HALF
            producer(wide).replace_input_with(0, result)
    return files.finish(core)


def _readers(weight: ir.Value) -> list[ir.Node]:
    """The products and look-ups that read `weight`, or nothing if anything else does."""
    readers = []
    for node, index in weight.uses():
        if (node.op_type, index) in (("MatMul", 1), ("Gather", 0)):
            readers.append(node)
        elif node.op_type == "Transpose" and (further := _readers(node.outputs[0])):
            readers += further
        else:
            return []
    return readers


def _to_half(name: str, data: ir.TensorProtocol) -> np.ndarray:
    values = files.array(data)
    if max(values.max(), -values.min()) > np.finfo(np.float16).max:
        raise OnnxLossError(f"The weight {name} is too large for fp16. Export in fp32.")
    return values.astype(np.float16)
