"""Convert a core to fp16."""

import functools

import numpy as np
import onnx_ir as ir

from onnxloss.errors import OnnxLossError
from onnxloss.graph import cleanup, weights
from onnxloss.graph.ops import FLOAT, HALF, Ops, input_of, producer, replace


def convert(core: ir.Model, calibrate: object = None, embeddings_only: bool = False) -> ir.Model:
    """Store in fp16 each matrix that only products and look-ups read, and cast around those readers."""
    op = Ops(core.graph)
    for name, weight in list(core.graph.initializers.items()):
        data = weight.const_value
        readers = _products_and_lookups(weight)
        if data is None or data.dtype != FLOAT or len(data.shape) != 2 or not readers:
            continue
        if embeddings_only and any(node.op_type != "Gather" for node in readers):
            continue
        weight.const_value = weights.lazy(HALF, data.shape.numpy(), functools.partial(_to_fp16, name, data))
        weight.dtype = HALF
        for node in weight.consumers():
            if node.op_type == "Transpose":
                node.outputs[0].dtype = HALF
        for node in readers:
            _run_in_fp16(op, node)
    return cleanup.finish(core)


def _run_in_fp16(op: Ops, node: ir.Node) -> None:
    """Cast a product's activation down, and the node's result back up."""
    if node.op_type == "MatMul":
        activation = input_of(node, 0)
        narrow = op.cast(activation, HALF)
        narrow.type, narrow.shape = ir.TensorType(HALF), activation.shape
        node.replace_input_with(0, narrow)
    result = node.outputs[0]
    widened = op.Cast(None, to=int(FLOAT))  # its input is set last, or `replace` would make it read itself
    replace(result, widened)
    widened.type, result.type = ir.TensorType(FLOAT), ir.TensorType(HALF)
    producer(widened).replace_input_with(0, result)


def _products_and_lookups(weight: ir.Value) -> list[ir.Node]:
    """The nodes that read `weight` as their matrix, perhaps transposed. Empty if anything else reads it too."""
    readers = []
    for node, input_index in weight.uses():
        if (node.op_type, input_index) in (("MatMul", 1), ("Gather", 0)):
            readers.append(node)
            continue
        behind_transpose = _products_and_lookups(node.outputs[0]) if node.op_type == "Transpose" else []
        if not behind_transpose:
            return []
        readers += behind_transpose
    return readers


def _to_fp16(name: str, data: ir.TensorProtocol) -> np.ndarray:
    values = weights.to_array(data)
    if max(values.max(), -values.min()) > np.finfo(np.float16).max:
        raise OnnxLossError(f"The weight {name} is too large for fp16. Export in fp32.")
    return values.astype(np.float16)
