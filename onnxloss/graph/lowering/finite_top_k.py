"""Keep -inf away from a device's TopK.

CUDA's kernel fills up its blocks with the lowest finite number. That filling beats -inf, and its indices are never set.
Indexers mask keys with -inf, and so do the models that ban some ids.
"""

import onnx_ir as ir

from onnxloss.graph import cleanup
from onnxloss.graph.contract import HIDDEN_KEY
from onnxloss.graph.ops import FLOAT, Ops, input_of, replace


def convert(model: ir.Model) -> None:
    """Choose among raised numbers, and take the chosen ones from the originals."""
    opset = model.opset_imports[""]
    nodes = [node for node in model.graph.all_nodes() if node.op_type == "TopK"]
    for node in nodes:
        scores, (values, indices) = input_of(node, 0), node.outputs
        if scores.dtype not in (FLOAT, None) or not node.attributes.get_int("largest", 1):
            continue
        assert isinstance(node.graph, ir.Graph)
        op = Ops(node.graph, opset)
        node.replace_input_with(0, op.Max(op.cast(scores, FLOAT), HIDDEN_KEY))
        replace(values, _take(op, scores, indices, node.attributes.get_int("axis", -1)))
    if nodes:
        cleanup.finish(model)


def _take(op: Ops, scores: ir.Value, indices: ir.Value, axis: int) -> ir.Value:
    """The head of somebody else's graph has its opset, which may be too old for GatherElements."""
    return op.take_along_rows(scores, indices) if axis == 1 else op.GatherElements(scores, indices, axis=axis)
