"""Keep the rows of a float32 product from evicting one another in the processor's first cache.

ONNX Runtime's AVX-512 kernel reads 12 rows of the activation at once. Where a row is a multiple of 4 KiB, as 1,024
floats are, all 12 fall in the same set of a cache that holds 8, and the product takes a third longer. So such a product
is taken in two parts, whose rows have other lengths:

    x @ W = x[:, :-16] @ W[:-16]  +  x[:, -16:] @ W[-16:]
"""

import onnx_ir as ir

from onnxloss.graph import weights
from onnxloss.graph.ops import FLOAT, Ops, input_of, replace

_CLASHING_WIDTH = 1024
_TAIL = 16  # floats: one line of the cache


def split_products(op: Ops) -> None:
    """Both parts of a weight are ranges of its own bytes."""
    parts_of: dict[ir.Value, list[ir.Value]] = {}
    for node in list(op.graph):
        if node.op_type != "MatMul":
            continue
        activation, weight = input_of(node, 0), input_of(node, 1)
        data = weight.const_value
        if data is None or not weight.is_initializer() or data.dtype != FLOAT or len(data.shape) != 2:
            continue
        width, columns = data.shape.numpy()
        if width % _CLASHING_WIDTH:
            continue
        cut = width - _TAIL
        if activation not in parts_of:
            parts_of[activation] = list(
                op.node("Split", [op.Reshape(activation, [-1, width]), [cut, _TAIL]], {"axis": 1}, 2)
            )
        main, tail = parts_of[activation]
        main_product = op.MatMul(main, op.weight(f"{weight.name}/main", weights.row_range(data, 0, cut)))
        product = op.Gemm(tail, op.weight(f"{weight.name}/tail", weights.row_range(data, cut, width)), main_product)
        leading_sizes = op.slice(op.Shape(activation), 0, -1, axis=0)
        replace(node.outputs[0], op.Reshape(product, op.join(leading_sizes, [columns]), allowzero=1))
