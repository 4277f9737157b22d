"""Read patterns of nodes, from a result back towards its inputs."""

from typing import Any

import onnx_ir as ir

from onnxloss.graph.ops import input_of


def inputs_of(value: ir.Value, op_type: str) -> list[ir.Value]:
    """Those of the node that gives `value`. Empty if that is of another type."""
    node = value.producer()
    if node is None or node.op_type != op_type or None in node.inputs:
        return []
    return [input_of(node, index) for index in range(len(node.inputs))]


def attribute_of(value: ir.Value, name: str, default: Any = None) -> Any:
    node = value.producer()
    return node.attributes[name].value if node is not None and name in node.attributes else default


def single_number(value: ir.Value) -> list[Any] | None:
    """As a list of one, if `value` is such a constant."""
    data = ir.convenience.get_const_tensor(value)
    return None if data is None or data.size > 1 else data.numpy().reshape(-1).tolist()


def before_transpose(value: ir.Value, order: list[int]) -> ir.Value | None:
    inputs = inputs_of(value, "Transpose")
    return inputs[0] if inputs and list(attribute_of(value, "perm", ())) == order else None


def readers(value: ir.Value) -> list[ir.Node]:
    """Those that need its numbers, and not just its shape."""
    return [node for node in value.consumers() if node.op_type != "Shape"]
