"""Find what would make packing wrong in a way that the self-check's short rows cannot show."""

import onnx_ir as ir

_PASSES_NUMBERS_ON = {"Add", "Sub", "Mul", "Div", "Mod", "Cast", "Expand", "Reshape", "Slice", "Unsqueeze", "Identity"}


def computes_with_columns(graph: ir.Graph) -> bool:
    """Whether column numbers enter the floating-point arithmetic, as against only indexing.

    In a packed row a text starts at any column, so such a model would give it another result.
    """
    column_numbers = {node.outputs[0] for node in graph if node.op_type == "Range"}
    for node in graph:
        if node.op_type in _PASSES_NUMBERS_ON and any(value in column_numbers for value in node.inputs):
            column_numbers.update(node.outputs)
    return any(value.dtype is not None and value.dtype.is_floating_point() for value in column_numbers)
