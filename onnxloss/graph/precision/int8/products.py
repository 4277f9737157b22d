"""int8 products with a scale for each token, so that no text's rounding is set by its neighbours.

Plain rounding is ruined by a few large channels. So the product of an activation x [tokens, in] and a weight
W [in, out] is first rewritten, exactly, as

    x @ W = ((x - centre) / balance @ H) @ (H @ (balance * W))  +  (x - centre)[spiky] @ W[spiky]  +  centre @ W
            '--------- uint8 ----------'   '------ int8 ------'    '---------- float32 ----------'    '- offset -'

- `centre` is each channel's median, or 0 where that would gain little.
- `balance` shares each channel's size evenly between the activation and the weight.
- H is a block Hadamard matrix, with H @ H = I. It spreads a large value over its block.
- The `spiky` channels are large on a few tokens, as many are on a text's first. The first term leaves them out.

Only the two factors of the first term are rounded: x in graph/precision/int8/activations.py, and W here. The offset
takes in the model's own bias, and is one more row of the second term where there is one.
"""

import functools
import re
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxloss.graph import cleanup, projection, weights
from onnxloss.graph.ops import FLOAT, Ops, input_of, replace
from onnxloss.graph.precision.fp16 import halves
from onnxloss.graph.precision.int8.activations import (
    ZERO_POINT,
    ChannelStatistics,
    RoundedActivation,
    hadamard,
    round_activation,
)
from onnxloss.graph.precision.weight_format import Calibration

_ROUTER = re.compile(r"router|\.gate\.weight|_gate\.weight")  # left in float32: a flipped expert is a large error


@dataclass(frozen=True, eq=False)
class Product:
    """A MatMul of an activation and a weight."""

    node: ir.Node
    weight_name: str
    data: ir.TensorProtocol
    is_projection: bool  # it gives the logits, and its weight is stored [out, in]

    def matrix(self) -> np.ndarray:
        """The weight as [in, out]."""
        values = weights.to_array(self.data)
        return values.T if self.is_projection else values

    @property
    def columns(self) -> int:
        return self.data.shape.numpy()[0 if self.is_projection else 1]

    def result_and_bias(self) -> tuple[ir.Value, ir.TensorProtocol | None]:
        """The result after the bias, if only a bias is added to it. The projection's stays with its tail."""
        result = self.node.outputs[0]
        readers = result.consumers()
        if not self.is_projection and len(readers) == 1 and readers[0].op_type == "Add":
            bias = input_of(readers[0], 1).const_value
            if bias is not None and bias.shape.numpy() == (self.columns,):
                return readers[0].outputs[0], bias
        return result, None


def products(core: ir.Model, calibration: Calibration) -> dict[ir.Value, list[Product]]:
    """The products to quantise, by the activation that they read."""
    output_projection = projection.find_matrix(core.graph.outputs[0])
    by_activation: dict[ir.Value, list[Product]] = {}
    for node in core.graph:
        if node.op_type != "MatMul":
            continue
        weight, is_projection = input_of(node, 1), False
        if output_projection is not None and node is output_projection.matmul:
            weight, is_projection = output_projection.weight, True
        name, data = str(weight.name), weight.const_value
        if data is None or not weight.is_initializer() or data.dtype != FLOAT or len(data.shape) != 2:
            continue
        is_shared = len(weight.uses()) > 1 and not is_projection
        if not is_shared and not _ROUTER.search(name) and not calibration.stays_exact(name):
            by_activation.setdefault(input_of(node, 0), []).append(Product(node, name, data, is_projection))
    return by_activation


def convert(core: ir.Model, calibration: Calibration) -> ir.Model:
    samples = calibration.inputs_of([readers[0].weight_name for readers in products(core, calibration).values()])
    statistics = {name: ChannelStatistics.of(sample) for name, sample in samples.items()}
    del samples
    op = Ops(core.graph)
    for readers in products(core, calibration).values():
        activation, name = input_of(readers[0].node, 0), readers[0].weight_name
        may_fold = len(activation.uses()) == len(readers)
        if any(product.is_projection for product in readers):
            hidden = op.Identity(activation)
            hidden.name, hidden.type, hidden.shape = projection.STORED_HIDDEN_NAME, activation.type, activation.shape
            activation = hidden
        rounded = round_activation(op, activation, name, statistics[name], weight_norms(readers), may_fold)
        for product in readers:
            old_result, bias = product.result_and_bias()
            if product.is_projection:
                result = _multiply_in_tiles(op, rounded, product)
            else:
                result = _multiply(op, rounded, product, bias, 0, product.columns)
            replace(old_result, op.Reshape(result, op.join(rounded.leading_sizes, [product.columns]), allowzero=1))
    return halves.narrow_embeddings(cleanup.finish(core))


def divides_by_scales_apart(graph: ir.Graph) -> bool:
    """Whether this is an int8 core of an older form, which stored folders have: a node of its own divides by scales."""
    return any(node.op_type == "QuantizeLinear" and "axis" not in node.attributes for node in graph)


def weight_norms(readers: list[Product]) -> np.ndarray:
    """[in]: the length of all the weights that each channel of one activation meets."""
    return np.sqrt(sum(_squared_row_norms(product.matrix()) for product in readers))


def _squared_row_norms(matrix: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", matrix, matrix)  # with no copy of the matrix


def _multiply_in_tiles(op: Ops, activation: RoundedActivation, product: Product) -> ir.Value:
    """The output projection, stored in the tiles that the runner's head will take one by one."""
    tile_width = projection.STORED_TILE_WIDTH
    tiles = [
        _multiply(op, activation, product, None, start, min(start + tile_width, product.columns))
        for start in range(0, product.columns, tile_width)
    ]
    return op.Concat(*tiles, axis=1)


def _multiply(
    op: Ops, activation: RoundedActivation, product: Product, bias: ir.TensorProtocol | None, start: int, stop: int
) -> ir.Value:
    """Columns `start` to `stop` of the product: the three terms of the formula above."""
    columns = stop - start

    def stored(part: str, dtype: ir.DataType, shape: tuple[int, ...]) -> ir.Value:
        def compute() -> np.ndarray:
            parts = _quantise_weight(activation, product, start, stop)
            offset = parts["offset"] if bias is None else parts["offset"] + weights.to_array(bias)
            return {**parts, "offset": offset, "exact": np.vstack([parts["exact"], offset])}[part]

        return op.weight(f"{product.weight_name}/{start}/{part}", weights.lazy(dtype, shape, compute))

    weight = stored("int8", ir.DataType.INT8, (len(activation.balance), columns))
    weight_scale = stored("scale", FLOAT, (columns,))
    result = op.contrib("MatMulIntegerToFloat", activation.values, weight, activation.scale, weight_scale, ZERO_POINT)
    if activation.exact_values is not None:
        return op.Gemm(activation.exact_values, stored("exact", FLOAT, (len(activation.spiky) + 1, columns)), result)
    if bias is not None or activation.centre.any():
        return op.Add(result, stored("offset", FLOAT, (columns,)))
    return result


@functools.lru_cache(maxsize=1)  # the parts of one weight are written one after another
def _quantise_weight(activation: RoundedActivation, product: Product, start: int, stop: int) -> dict[str, np.ndarray]:
    """The stored parts for some columns of a weight, with a scale for each column."""
    matrix = product.matrix()[:, start:stop]
    balanced = matrix * activation.balance[:, None]
    exact = balanced[activation.spiky]
    balanced[activation.spiky] = 0
    rotation = hadamard(len(matrix))
    rotated = (rotation @ balanced.reshape(-1, len(rotation), stop - start)).reshape(matrix.shape)
    # Without VNNI, x86 adds the products of two neighbouring rows in 16 bits. With activations up to 255,
    # that cannot overflow while each such pair of weights sums to at most 128.
    even_rows = len(rotated) // 2 * 2
    largest_pair = np.abs(rotated[0:even_rows:2] + rotated[1:even_rows:2]).max(axis=0, initial=0)
    largest = np.maximum(np.abs(rotated).max(axis=0), largest_pair)
    scale = np.maximum(largest / 127, 1e-20).astype(np.float32)
    return {
        "int8": np.rint(rotated / scale).astype(np.int8),
        "scale": scale,
        "offset": activation.centre @ matrix,
        "exact": exact,
    }
