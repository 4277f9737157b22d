"""Widen each narrow weight just before its product, so that only a few are in float32 at a time.

ONNX Runtime computes the cast of a constant as it loads. Told not to, it computes them all at the start of each run. So
the weight is first reshaped to its own shape, which costs nothing, and that shape is computed from the activation's.
"""

import onnx_ir as ir

from onnxloss.graph import cleanup
from onnxloss.graph.ops import BFLOAT16, FLOAT, HALF, Ops, casts_to, input_of


def convert(model: ir.Model) -> None:
    for node in list(model.graph.all_nodes()):
        if node.op_type not in ("MatMul", "Gemm"):
            continue
        cast = input_of(node, 1).producer()
        if cast is not None and cast.op_type == "Transpose":
            cast = input_of(cast, 0).producer()
        if cast is None or cast.graph is not node.graph or not casts_to(cast, FLOAT):
            continue
        narrow = input_of(cast, 0)
        if len(cast.outputs[0].consumers()) > 1 or not _is_narrow_weight(narrow):
            continue
        assert isinstance(node.graph, ir.Graph)
        op = Ops(node.graph, model.opset_imports[""])
        cast.replace_input_with(0, after(op, input_of(node, 0), narrow))
        cast.outputs[0].dtype, cast.outputs[0].shape = FLOAT, narrow.shape
    cleanup.finish(model)


def after(op: Ops, activation: ir.Value, matrix: ir.Value) -> ir.Value:
    """The matrix as it is, but no longer a constant, and not known before the activation."""
    zero = op.Min(op.reduce("ReduceMin", op.Shape(activation), axis=0, keepdims=True), 0)
    return op.Reshape(matrix, op.join(zero, zero))  # a size of 0 means "as it is"


def _is_narrow_weight(value: ir.Value) -> bool:
    """Or a part of one, which a session cuts out as it loads."""
    while (source := value.producer()) is not None and source.op_type in ("Slice", "Transpose"):
        value = input_of(source, 0)
    return value.is_initializer() and value.dtype in (HALF, BFLOAT16)
