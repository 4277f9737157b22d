"""Multiply fp16 factors in fp32, where a device's own fp16 product would lose too much.

- **Logits.** An fp16 result near -105, where GPT-2's logits lie, has steps of 0.06. That moves losses, and ties ids.
- **Any product on WebGPU**, whose kernels also add up in fp16. Over 3,072 terms the error is 20 to 40 times that of
  rounding the result once.
"""

from collections.abc import Iterable

import onnx_ir as ir

from onnxloss.graph.ops import FLOAT, HALF, Ops, casts_to, input_of


def fp16_products(graph: ir.Graph) -> list[ir.Node]:
    """Those of a body or a head of ours. Each has a weight for its second factor, and only casts read its result."""
    return [node for node in graph if node.op_type in ("MatMul", "Gemm") and input_of(node, 1).dtype == HALF]


def widen(op: Ops, products: Iterable[ir.Node]) -> None:
    for node in products:
        for index in (0, 1):
            node.replace_input_with(index, op.cast(input_of(node, index), FLOAT))
        node.outputs[0].dtype = FLOAT


def skip_rounding(graph: ir.Graph) -> None:
    """Let each widened product read its activation from before that was narrowed."""
    for node in graph:
        narrowing = input_of(node, 0).producer() if casts_to(node, FLOAT) else None
        if narrowing is not None and casts_to(narrowing, HALF):
            node.replace_input_with(0, narrowing.inputs[0])
