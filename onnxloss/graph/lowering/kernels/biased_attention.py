"""Attention that was not marked, as that of masked models and encoder-decoders is not, where it has this form:

    Softmax(queries @ Transpose(keys) * number + bias + bias) @ values

The number and the biases may be missing. Any other form, such as DeBERTa's, stays as it is.
"""

from dataclasses import dataclass

import onnx_ir as ir

from onnxloss.graph import matching
from onnxloss.graph.attention import SWAP_HEADS_AND_SEQUENCE, swap_heads_and_sequence
from onnxloss.graph.matching import inputs_of
from onnxloss.graph.ops import FLOAT, Ops, input_of, replace

_MOST_BIASES = 2
_SWAP_LAST_TWO = [0, 1, 3, 2]


@dataclass(frozen=True)
class _Found:
    """Each is [batch, heads, any, any]."""

    queries: ir.Value
    keys: ir.Value
    values: ir.Value
    biases: list[ir.Value]
    scale: float
    result: ir.Value


def fuse(op: Ops) -> None:
    for node in list(op.graph):
        if node.op_type == "Softmax" and (found := _find(node)) is not None and _fits(found):
            factors = (swap_heads_and_sequence(op, x) for x in (found.queries, found.keys, found.values))
            (result,) = op.kernel("BiasedAttention", *factors, [found.scale, 0.0], *found.biases)
            for reader in matching.readers(found.result):
                if matching.before_transpose(reader.outputs[0], SWAP_HEADS_AND_SEQUENCE):
                    reader.outputs[0].replace_all_uses_with(result)
            replace(found.result, op.Transpose(result, perm=SWAP_HEADS_AND_SEQUENCE))


def _find(softmax: ir.Node) -> _Found | None:
    shares, scores = softmax.outputs[0], input_of(softmax, 0)
    product, *other_readers = matching.readers(shares) or [softmax]
    is_last_axis = softmax.attributes.get_int("axis", -1) in (-1, 3)
    if other_readers or product.op_type != "MatMul" or product.inputs[0] is not shares or not is_last_axis:
        return None
    biases: list[ir.Value] = []
    while terms := inputs_of(scores, "Add"):
        scores, biases = terms[0], [terms[1], *biases]
    scale = 1.0
    for op_type, power in (("Mul", 1), ("Div", -1)):
        if (factors := inputs_of(scores, op_type)) and (number := matching.single_number(factors[1])) and number[0]:
            scores, scale = factors[0], scale * number[0] ** power
    factors = inputs_of(scores, "MatMul")
    keys = matching.before_transpose(factors[1], _SWAP_LAST_TWO) if factors else None
    return None if keys is None else _Found(factors[0], keys, input_of(product, 1), biases, scale, product.outputs[0])


def _fits(found: _Found) -> bool:
    """By the shapes of the trace. MatMul and Add broadcast in more ways than the kernel does."""
    parts = [found.queries, found.keys, found.values, *found.biases]
    shapes = [list(part.shape) for part in parts if part.shape is not None and part.dtype == FLOAT]
    if len(found.biases) > _MOST_BIASES or [len(shape) for shape in shapes] != [4] * len(parts):
        return False
    queries, keys, values, *biases = shapes

    def fits_scores(bias: list) -> bool:
        return bias[3] == keys[2] and all(own in (1, whole) for own, whole in zip(bias[:3], queries[:3], strict=True))

    return (
        keys[:3] == values[:3]
        and keys[0] == queries[0]
        and keys[1] in (1, queries[1])
        and all(map(fits_scores, biases))
    )
