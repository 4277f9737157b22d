"""Store a core's matrices in bf16, where that changes no number."""

import functools

import numpy as np
import onnx_ir as ir

from onnxloss.errors import OnnxLossError
from onnxloss.graph import cleanup, weights
from onnxloss.graph.ops import BFLOAT16, FLOAT, Ops, insert_after
from onnxloss.graph.precision.fp16.halves import matrices
from onnxloss.notices import warn

_SMALL_SHARE = 0.05  # of the numbers. Routers and tables that a model computes are often in fp32.


def convert(core: ir.Model) -> ir.Model:
    """A matrix that bf16 would round stays in fp32, as one does that an adapter was merged into."""
    every = matrices_of(core)
    exact = [weight for weight in every if _fits(weight)]
    if not exact:
        raise OnnxLossError(
            "--precision bf16 keeps a bf16 checkpoint exactly, and this model's weights have more digits than bf16 "
            "holds. Use fp32 or fp16, or round it first: model.to(torch.bfloat16).save_pretrained(folder)."
        )
    if (left := 1 - _count(exact) / _count(every)) > _SMALL_SHARE:
        warn(f"{left:.0%} of the weights have more digits than bf16 holds, so they stay in fp32.")
    op = Ops(core.graph)
    for weight in exact:
        store_as(op, weight, BFLOAT16)
    return cleanup.finish(core)


def matrices_of(core: ir.Model) -> list[ir.Value]:
    return [core.graph.initializers[name] for name in matrices(core)]


def store_as(op: Ops, weight: ir.Value, dtype: ir.DataType) -> None:
    """Its readers still get float32."""
    data = weight.const_value
    assert data is not None
    weight.const_value = weights.lazy(dtype, data.shape.numpy(), functools.partial(weights.to_view, data))
    weight.dtype = dtype
    for node, index in list(weight.uses()):
        if node.op_type == "Gather":
            result = node.outputs[0]
            widened = insert_after(result, lambda rows: op.cast(rows, FLOAT))
            widened.type, result.type = ir.TensorType(FLOAT), ir.TensorType(dtype)
        else:
            node.replace_input_with(index, op.cast(weight, FLOAT))


def _fits(weight: ir.Value) -> bool:
    """bf16 is the upper half of a float32."""
    values = weights.to_view(weight.const_value)
    if values.dtype == BFLOAT16.numpy():
        return True
    return not np.bitwise_or.reduce(np.asarray(values, np.float32).view(np.uint32), axis=None) & 0xFFFF


def _count(some: list[ir.Value]) -> int:
    return sum(weight.const_value.size for weight in some if weight.const_value is not None)
