"""Convert a core to fp16."""

import functools
import logging
from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from onnxloss.errors import OnnxLossError
from onnxloss.graph import cleanup, projection, weights
from onnxloss.graph.ops import FLOAT, HALF, Ops, input_of, insert_after
from onnxloss.graph.precision.fp16 import LARGEST_SAFE
from onnxloss.graph.precision.weight_format import Calibration

log = logging.getLogger("onnxloss")


def convert(core: ir.Model, calibration: Calibration) -> ir.Model:
    """All matrices but those whose products come near overflow, and those that the model itself keeps in fp32."""
    multiplied = [name for name, readers in matrices(core).items() if any(n.op_type == "MatMul" for n in readers)]
    head = projection.find_matrix(core.graph.outputs[0])
    kept = set(filter(calibration.needs_fp32, multiplied))
    for name, (largest_input, largest_result) in calibration.largest_numbers(multiplied).items():
        gives_logits = head is not None and name == head.weight.name  # which are never in fp16
        if not largest_input <= LARGEST_SAFE or not (gives_logits or largest_result <= LARGEST_SAFE):
            kept.add(name)
    log.info("These matrices stay in fp32: %s", ", ".join(sorted(kept)) or "none")
    return narrow(core, matrices(core).keys() - kept)


def narrow_embeddings(core: ir.Model) -> ir.Model:
    return narrow(core, [name for name, nodes in matrices(core).items() if all(n.op_type == "Gather" for n in nodes)])


def matrices(core: ir.Model) -> dict[str, list[ir.Node]]:
    """The fp32 matrices that only products and look-ups read, by name, each with those readers."""
    found = {}
    for name, weight in core.graph.initializers.items():
        data, readers = weight.const_value, _products_and_lookups(weight)
        if data is not None and data.dtype == FLOAT and len(data.shape) == 2 and readers:
            found[name] = readers
    return found


def narrow(core: ir.Model, names: Collection[str]) -> ir.Model:
    """Store these matrices in fp16, and cast around their readers."""
    op = Ops(core.graph)
    for name, readers in matrices(core).items():
        if name not in names:
            continue
        weight = core.graph.initializers[name]
        data = weight.const_value
        assert data is not None
        weight.const_value = weights.lazy(HALF, data.shape.numpy(), functools.partial(_to_fp16, name, data))
        weight.dtype = HALF
        for node in weight.consumers():
            if node.op_type == "Transpose":
                node.outputs[0].dtype = HALF
        for node in readers:
            _run_in_fp16(op, node)
    return cleanup.finish(core)


def feeds_on_fp32_product(value: ir.Value) -> bool:
    """Whether one of the nearest products with a weight behind `value` was kept in fp32, and so may be large."""
    waiting, seen = [value], set()
    while waiting:
        node = waiting.pop().producer()
        if node is None or node in seen or node.op_type == "Shape":
            continue
        seen.add(node)
        if node.op_type != "MatMul" or not input_of(node, 1).is_initializer():
            waiting += filter(None, node.inputs)
        elif input_of(node, 1).dtype == FLOAT:
            return True
    return False


def _run_in_fp16(op: Ops, node: ir.Node) -> None:
    """Cast a product's activation down, and the node's result back up."""
    if node.op_type == "MatMul":
        activation = input_of(node, 0)
        narrowed = op.cast(activation, HALF)
        narrowed.type, narrowed.shape = ir.TensorType(HALF), activation.shape
        node.replace_input_with(0, narrowed)
    result = node.outputs[0]
    widened = insert_after(result, lambda value: op.cast(value, FLOAT))
    widened.type, result.type = ir.TensorType(FLOAT), ir.TensorType(HALF)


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
