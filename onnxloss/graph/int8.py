"""int8 products with a scale for each token, so that a text's score does not depend on its neighbours.

Plain rounding is ruined by a few large channels. So the product of an activation x [tokens, in] and a weight
W [in, out] is first rewritten, exactly, as

    x @ W = ((x - centre) / balance @ H) @ (H @ (balance * W))  +  (x - centre)[spiky] @ W[spiky]  +  centre @ W
            '--------- uint8 ----------'   '------ int8 ------'    '---------- float32 ----------'    '- offset -'

- `centre` is each channel's median.
- `balance` shares each channel's size evenly between the activation and the weight.
- H is a block Hadamard matrix, with H @ H = I. It spreads a large value over its block.
- The `spiky` channels are large on a few tokens, as many are on a text's first. The first term leaves them out.

Only the two factors of the first term are rounded.
"""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxloss.graph import cleanup, fp16, projection, weights
from onnxloss.graph.ops import FLOAT, Ops, input_of, replace

_HADAMARD_BLOCK = 32  # 64 is a tenth more exact, at twice the cost
_ROUTER = re.compile(r"router|\.gate\.weight|_gate\.weight")  # left in float32: a flipped expert is a large error
_FEWEST_TOKENS = 32  # with fewer, as a rare expert may get, statistics would be noise
_SPIKE = 8  # times a typical token's largest value
_MOST_SPIKY_CHANNELS = 16
_ZERO_POINT = np.uint8(128)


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


@dataclass(frozen=True)
class ChannelStatistics:
    """What calibration saw of one activation."""

    centre: np.ndarray  # [in]
    spread: np.ndarray  # [in]: the root mean square about the centre, on ordinary tokens
    spiky: np.ndarray  # the indices of the channels that spike

    @classmethod
    def of(cls, activation: np.ndarray) -> "ChannelStatistics":
        """`activation` is [tokens, in]."""
        token_count, width = activation.shape
        spiky = np.zeros(0, np.int64)
        if token_count < _FEWEST_TOKENS:
            return cls(np.zeros(width, np.float32), np.ones(width, np.float32), spiky)
        centre = np.median(activation, axis=0)
        magnitudes = np.abs(activation - centre)
        typical_largest = np.median(magnitudes.max(axis=1))
        if magnitudes.max() > _SPIKE * typical_largest:
            largest_first = np.argsort(-magnitudes.max(axis=0))
            spiky = largest_first[: min(_MOST_SPIKY_CHANNELS, width // 8)].astype(np.int64)
        token_energy = np.square(magnitudes).mean(axis=1)
        ordinary_tokens = magnitudes[token_energy <= 10 * np.median(token_energy)]
        spread = np.sqrt(np.square(ordinary_tokens).mean(axis=0))
        # A channel that was quiet on the calibration text may not be quiet on other text.
        return cls(centre, spread + 0.2 * np.median(spread) + 1e-12, spiky)


@dataclass(frozen=True, eq=False)
class _QuantisedActivation:
    """An activation as uint8, and what its products need to undo that."""

    values: ir.Value  # uint8 [tokens, in]
    scale: ir.Value  # [tokens, 1]
    spiky_values: ir.Value | None  # float32 [tokens, spiky], centred
    statistics: ChannelStatistics
    balance: np.ndarray  # [in]; 0 for the spiky channels


def products(core: ir.Model) -> dict[ir.Value, list[Product]]:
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
        if not is_shared and not _ROUTER.search(name):
            by_activation.setdefault(input_of(node, 0), []).append(Product(node, name, data, is_projection))
    return by_activation


def convert(core: ir.Model, statistics: Mapping[str, ChannelStatistics]) -> ir.Model:
    """`statistics` is keyed by the name of the first weight that reads each activation."""
    op = Ops(core.graph)
    for original, readers in products(core).items():
        activation = op.Identity(original)
        activation.type, activation.shape = original.type, original.shape
        if any(product.is_projection for product in readers):
            activation.name = projection.INT8_HIDDEN_NAME
        quantised = _quantise_activation(op, activation, readers, statistics[readers[0].weight_name])
        leading_sizes = op.slice(op.Shape(activation), 0, -1, axis=0)
        for product in readers:
            width = product.matrix().shape[1]
            if product.is_projection:
                result = _multiply_in_tiles(op, quantised, product, width)
            else:
                result = _multiply(op, quantised, product, 0, width)
            replace(product.node.outputs[0], op.Reshape(result, op.join(leading_sizes, [width]), allowzero=1))
    return fp16.convert(cleanup.finish(core), embeddings_only=True)


def _quantise_activation(
    op: Ops, activation: ir.Value, readers: list[Product], statistics: ChannelStatistics
) -> _QuantisedActivation:
    """values = round((x - centre) / balance @ H / scale) + 128, where scale brings each token's largest to 127."""
    name, width = readers[0].weight_name, len(statistics.centre)
    weight_norms = np.sqrt(sum(_squared_row_norms(product.matrix()) for product in readers))
    balance = np.sqrt(statistics.spread / (weight_norms + 1e-12)).astype(np.float32)
    inverse_balance = 1 / balance
    balance[statistics.spiky] = 0
    inverse_balance[statistics.spiky] = 0
    hadamard = _hadamard(width)

    centre = op.weight(f"{name}/centre", ir.tensor(statistics.centre))
    centred = op.Reshape(op.Sub(activation, centre), [-1, width])
    balanced = op.Mul(centred, op.weight(f"{name}/balance", ir.tensor(inverse_balance)))
    blocks = op.Reshape(balanced, [-1, len(hadamard)])
    rotated_blocks = op.MatMul(blocks, op.weight(f"hadamard{len(hadamard)}", ir.tensor(hadamard)))
    rotated = op.Reshape(rotated_blocks, [-1, width])
    largest = op.reduce("ReduceMax", op.Abs(rotated), axis=1, keepdims=True)
    scale = op.Max(op.Div(largest, 127.0), 1e-20)
    values = op.QuantizeLinear(op.Div(rotated, scale), 1.0, _ZERO_POINT)
    spiky_values = op.Gather(centred, statistics.spiky, axis=1) if len(statistics.spiky) else None
    return _QuantisedActivation(values, scale, spiky_values, statistics, balance)


def _squared_row_norms(matrix: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", matrix, matrix)  # with no copy of the matrix


def _multiply_in_tiles(op: Ops, activation: _QuantisedActivation, product: Product, width: int) -> ir.Value:
    """The output projection, stored in the tiles that the runner's head will take one by one."""
    tile_width = projection.INT8_TILE_WIDTH
    starts = range(0, width, tile_width)
    tiles = [_multiply(op, activation, product, start, min(start + tile_width, width)) for start in starts]
    return op.Concat(*tiles, axis=1)


def _multiply(op: Ops, activation: _QuantisedActivation, product: Product, start: int, stop: int) -> ir.Value:
    """Columns `start` to `stop` of the product: the three terms of the formula above."""
    columns = stop - start

    def stored(part: str, dtype: ir.DataType, shape: tuple[int, ...]) -> ir.Value:
        data = weights.lazy(dtype, shape, lambda: _quantise_weight(activation, product, start, stop)[part])
        return op.weight(f"{product.weight_name}/{start}/{part}", data)

    weight = stored("int8", ir.DataType.INT8, (len(activation.balance), columns))
    weight_scale = stored("scale", FLOAT, (columns,))
    result = op.contrib("MatMulIntegerToFloat", activation.values, weight, activation.scale, weight_scale, _ZERO_POINT)
    if activation.spiky_values is not None:
        spiky_weight = stored("exact", FLOAT, (len(activation.statistics.spiky), columns))
        result = op.Gemm(activation.spiky_values, spiky_weight, result)
    return op.Add(result, stored("offset", FLOAT, (columns,)))


@functools.lru_cache(maxsize=1)  # the parts of one weight are written one after another
def _quantise_weight(
    activation: _QuantisedActivation, product: Product, start: int, stop: int
) -> dict[str, np.ndarray]:
    """The stored parts for some columns of a weight, with a scale for each column."""
    matrix = product.matrix()[:, start:stop]
    hadamard = _hadamard(len(matrix))
    blocks = (matrix * activation.balance[:, None]).reshape(-1, len(hadamard), stop - start)
    rotated = (hadamard @ blocks).reshape(matrix.shape)
    # Without VNNI, x86 adds the products of two neighbouring rows in 16 bits. With activations up to 255,
    # that cannot overflow while each such pair of weights sums to at most 128.
    even_rows = len(rotated) // 2 * 2
    largest_pair = np.abs(rotated[0:even_rows:2] + rotated[1:even_rows:2]).max(axis=0, initial=0)
    largest = np.maximum(np.abs(rotated).max(axis=0), largest_pair)
    scale = np.maximum(largest / 127, 1e-20).astype(np.float32)
    return {
        "int8": np.rint(rotated / scale).astype(np.int8),
        "scale": scale,
        "offset": activation.statistics.centre @ matrix,
        "exact": np.array(matrix[activation.statistics.spiky]),
    }


def _hadamard(width: int) -> np.ndarray:
    """The orthonormal Hadamard matrix of the largest size up to _HADAMARD_BLOCK that divides `width`."""
    matrix = np.ones((1, 1), np.float32)
    while len(matrix) < _HADAMARD_BLOCK and width % (2 * len(matrix)) == 0:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return matrix / np.float32(np.sqrt(len(matrix)))
