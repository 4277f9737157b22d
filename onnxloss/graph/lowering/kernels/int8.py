"""Round and Unround, from kernels/int8.h, in place of the nodes around each product of our int8 export.

This reads back what graph/precision/int8/activations.py and products.py write.
"""

import dataclasses
from dataclasses import dataclass

import onnx_ir as ir

from onnxloss.graph import matching
from onnxloss.graph.lowering.kernels import activations
from onnxloss.graph.lowering.kernels.activations import Step
from onnxloss.graph.matching import attribute_of, inputs_of
from onnxloss.graph.ops import FLOAT, Ops, input_of, producer, replace
from onnxloss.graph.precision.int8.activations import ZERO_POINT


@dataclass(frozen=True)
class _Balanced:
    """step(x) * gated * factor + shift"""

    x: ir.Value
    factor: ir.Value
    shift: ir.Value | None
    step: Step = Step.NOTHING
    epsilon: float = 0.0
    gated: ir.Value | None = None


def fuse(op: Ops) -> None:
    for quantiser in [node for node in op.graph if node.op_type == "QuantizeLinear"]:
        products = [node for node in quantiser.outputs[0].consumers() if node.op_type == "MatMulIntegerToFloat"]
        if products:
            values, scales, exact = _round(op, input_of(quantiser, 0), products[0])
            for product in products:
                _unround(op, product, values, scales, exact)


def _round(op: Ops, rotated: ir.Value, product: ir.Node) -> list[ir.Value]:
    """rotated = Reshape(MatMul(Reshape(balanced), H))"""
    blocks, hadamard = inputs_of(inputs_of(rotated, "Reshape")[0], "MatMul")
    balanced = inputs_of(blocks, "Reshape")[0]
    width, block = (_rows(weight) for weight in (input_of(product, 1), hadamard))
    found = _with_activation(_find_balance(balanced))
    for reader in balanced.consumers():
        if reader.op_type == "Shape":
            reader.replace_input_with(0, found.x)

    spiky = None
    if (exact_product := _exact_product(product)) is not None:  # of Pad(Gather(balanced, spiky))
        spiky = inputs_of(inputs_of(input_of(exact_product, 0), "Pad")[0], "Gather")[1]
    x, gated = (part and op.Reshape(part, [-1, width]) for part in (found.x, found.gated))
    inputs = [x, found.factor, [int(found.step), block], [found.epsilon], gated, found.shift, spiky]
    return list(op.kernel("Round", *inputs, outputs=(ir.DataType.UINT8, FLOAT, FLOAT)))


def _find_balance(balanced: ir.Value) -> _Balanced:
    """Add(Mul(x, factor), shift), where a norm may have taken in the factor, or both, and the shift may be missing."""
    scaled, shift = inputs_of(balanced, "Add") or (balanced, None)
    node = producer(scaled)
    x, factor, *bias = (value for value in node.inputs if value is not None)
    if node.op_type == "Mul":
        return _Balanced(x, factor, shift)
    step = {"RMSNorm": Step.RMS_NORM, "LayerNormalization": Step.LAYER_NORM}[node.op_type]
    return _Balanced(x, factor, bias[0] if bias else shift, step, float(attribute_of(scaled, "epsilon", 1e-5)))


def _with_activation(found: _Balanced) -> _Balanced:
    """Take in the activation before it, and what that gates, if nothing else reads them."""
    is_alone = found.step is Step.NOTHING and len(matching.readers(found.x)) == 1
    activated = activations.find(found.x) if is_alone else None
    if activated is None:
        return found
    return dataclasses.replace(found, x=activated.x, step=activated.step, gated=activated.gated)


def _unround(op: Ops, product: ir.Node, values: ir.Value, scales: ir.Value, exact: ir.Value) -> None:
    result, weight, column_scales = product.outputs[0], input_of(product, 1), input_of(product, 3)
    inputs: list[ir.Value | None] = [op.MatMulInteger(values, weight, ZERO_POINT), scales, column_scales]
    (reader, *_) = result.consumers()
    if (exact_product := _exact_product(product)) is not None:
        result, inputs = exact_product.outputs[0], [*inputs, None, exact, input_of(exact_product, 1)]
    elif reader.op_type == "Add" and str(input_of(reader, 1).name).endswith("/offset"):
        result, inputs = reader.outputs[0], [*inputs, input_of(reader, 1)]
    replace(result, op.kernel("Unround", *inputs)[0])


def _exact_product(product: ir.Node) -> ir.Node | None:
    """The one that adds the spiky channels."""
    return next((node for node in product.outputs[0].consumers() if node.op_type == "Gemm"), None)


def _rows(weight: ir.Value) -> int:
    assert weight.const_value is not None
    return weight.const_value.shape.numpy()[0]
