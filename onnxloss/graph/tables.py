"""Leave embedding tables on disk, and take each batch's rows as an input.

A mapped table comes into memory in large pages, so a few hundred tokens load all of it: a fifth of GPT-2's
footprint. The runner reads just the rows that it needs instead.
"""

from pathlib import Path

import onnx_ir as ir

from onnxloss.graph.names import SLOTS, Table
from onnxloss.graph.ops import INT64, Ops, input_of
from onnxloss.store.manifest import WEIGHTS


def read_on_demand(op: Ops) -> None:
    slots = None
    for node in list(op.graph):
        data = input_of(node, 0).const_value if node.op_type == "Gather" else None
        if not isinstance(data, ir.ExternalTensor) or len(data.shape) != 2 or Path(data.path).name != WEIGHTS:
            continue
        if node.attributes.get_int("axis", 0) == 0 and _holds_input_ids(input_of(node, 1)):
            slots = slots or op.input(SLOTS, INT64, ["ids"])
            width = data.shape.numpy()[1]
            name = Table(data.offset or 0, width, data.dtype.numpy().name).input_name
            known = next((value for value in op.graph.inputs if value.name == name), None)
            node.replace_input_with(0, known or op.input(name, data.dtype, ["distinct_ids", width]))
            node.replace_input_with(1, op.Gather(slots, node.inputs[1]))


def _holds_input_ids(value: ir.Value) -> bool:
    while (node := value.producer()) is not None and node.op_type in ("Reshape", "Identity"):
        value = input_of(node, 0)
    return value.name == "input_ids"
