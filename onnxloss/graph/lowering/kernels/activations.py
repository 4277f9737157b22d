"""An MLP's activation, with its bias and its gate, as one Activate from kernels/activations.h."""

from dataclasses import dataclass
from enum import IntEnum

import onnx_ir as ir

from onnxloss.graph import cleanup, matching
from onnxloss.graph.matching import attribute_of, inputs_of
from onnxloss.graph.ops import FLOAT, Ops, replace


class Step(IntEnum):
    """As in kernels/activations.h."""

    NOTHING, LAYER_NORM, RMS_NORM, GELU, GELU_BY_TANH, SILU = range(6)


@dataclass(frozen=True)
class Activated:
    """step(x) * gated"""

    x: ir.Value
    step: Step
    gated: ir.Value | None


def find(result: ir.Value) -> Activated | None:
    ways: list[tuple[ir.Value, ir.Value | None]] = [(result, None)]
    factors = inputs_of(result, "Mul")
    if factors and factors[0].shape is not None and factors[0].shape == factors[1].shape:
        ways += [(factors[0], factors[1]), (factors[1], factors[0])]
    for activated, gated in ways:
        if inputs := inputs_of(activated, "Gelu"):
            is_by_tanh = attribute_of(activated, "tanh") or attribute_of(activated, "approximate") == "tanh"
            return Activated(inputs[0], Step.GELU_BY_TANH if is_by_tanh else Step.GELU, gated)
        if (inputs := inputs_of(activated, "Mul")) and inputs_of(inputs[1], "Sigmoid") == [inputs[0]]:
            return Activated(inputs[0], Step.SILU, gated)
    return None


def fuse(op: Ops, model: ir.Model) -> None:
    """From the last node to the first, so that a gate's product is met before its activation."""
    taken_in: set[ir.Node] = set()  # those whose work a kernel now does
    for node in reversed(list(cleanup.finish(model).graph)):
        result = node.outputs[0]
        readers = {reader for value in node.outputs for reader in matching.readers(value)}
        if readers and readers <= taken_in:
            taken_in.add(node)
            continue
        width = result.shape[-1] if result.shape else None
        if result.dtype != FLOAT or not isinstance(width, int) or (found := find(result)) is None:
            continue
        x, bias = _without_bias(found.x, width)
        as_rows, gated = (part and op.Reshape(part, [-1, width]) for part in (x, found.gated))
        (activated,) = op.kernel("Activate", as_rows, [int(found.step)], bias, gated)
        replace(result, op.Reshape(activated, op.Shape(x), allowzero=1))
        taken_in.add(node)


def _without_bias(x: ir.Value, width: int) -> tuple[ir.Value, ir.Value | None]:
    terms = inputs_of(x, "Add")
    if terms and terms[1].is_initializer() and terms[1].shape == ir.Shape([width]) and terms[0].shape == x.shape:
        return terms[0], terms[1]
    return x, None
