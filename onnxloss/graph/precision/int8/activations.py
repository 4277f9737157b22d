"""Round the activation of an int8 product, by the formula in graph/precision/int8/products.py.

Each node here reads and writes the whole activation, so there are as few as can be.
"""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxloss.graph import marks
from onnxloss.graph.ops import Ops, input_of

ZERO_POINT = np.uint8(128)
_HADAMARD_BLOCK = 32  # 64 is a tenth more exact, at twice the cost
_FEWEST_TOKENS = 32  # with fewer, as a rare expert may get, statistics would be noise
_SPIKE = 8  # times a typical token's largest value
_MOST_SPIKY_CHANNELS = 16
_SPIKY_BALANCE = 2.0**40  # shrinks a channel until it rounds to 0; a power of two can be undone exactly
_LEAST_GAIN_OF_CENTRING = 0.05  # the share of the rounding noise that it must save to be worth two more nodes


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
        # A channel that was quiet on the calibration text may not be quiet on other text. After a ReLU, most may never
        # have fired, so those say nothing of a typical size.
        typical = np.median(spread[spread > 0]) if spread.any() else 1
        return cls(centre, spread + 0.2 * typical + 1e-12, spiky)


@dataclass(frozen=True, eq=False)
class RoundedActivation:
    """An activation as uint8, and what its products need to undo that."""

    values: ir.Value  # uint8 [tokens, in]
    scale: ir.Value  # [tokens, 1]
    leading_sizes: ir.Value  # the activation's shape without `in`
    exact_values: ir.Value | None  # float32 [tokens, spiky + 1]: the balanced spiky channels, and then a 1
    centre: np.ndarray  # [in]
    balance: np.ndarray  # [in]
    spiky: np.ndarray


def round_activation(
    op: Ops, x: ir.Value, name: str, statistics: ChannelStatistics, weight_norms: np.ndarray, may_fold: bool
) -> RoundedActivation:
    """values = round((x - centre) / balance @ H / scale) + 128, where scale brings each token's largest to 127.

    `weight_norms` [in] holds the length of the weights that each channel meets. `may_fold` says that nothing else
    needs `x`, so that a norm which gives it can give the balanced activation instead.
    """
    width, spiky = len(statistics.centre), statistics.spiky
    balance = np.sqrt(statistics.spread / (weight_norms + 1e-12)).astype(np.float32)
    balance[spiky] = _SPIKY_BALANCE
    centre_energy, spread_energy = (np.square(part / balance).sum() for part in (statistics.centre, statistics.spread))
    is_worth_centring = centre_energy > _LEAST_GAIN_OF_CENTRING * spread_energy
    centre = statistics.centre if is_worth_centring else np.zeros_like(statistics.centre)

    balanced = _centre_and_balance(op, x, name, centre, balance, may_fold)
    rotation = hadamard(width)
    blocks = op.Reshape(balanced, [-1, len(rotation)])
    rotated = op.Reshape(op.MatMul(blocks, op.weight(f"hadamard{len(rotation)}", ir.tensor(rotation))), [-1, width])
    largest = op.Max(op.reduce("ReduceMax", rotated, axis=1), op.Neg(op.reduce("ReduceMin", rotated, axis=1)))
    scale = op.Max(op.Div(largest, 127.0), 1e-20)
    values = op.QuantizeLinear(rotated, scale, op.full(op.Shape(scale), ZERO_POINT), axis=0)

    exact_values = None
    if len(spiky):
        spiky_values = op.Gather(op.Reshape(balanced, [-1, width]), spiky, axis=1)
        exact_values = op.Pad(spiky_values, [0, 0, 0, 1], 1.0)
    leading_sizes = op.slice(op.Shape(balanced), 0, -1, axis=0)
    return RoundedActivation(values, op.unsqueeze(scale, 1), leading_sizes, exact_values, centre, balance, spiky)


def _centre_and_balance(
    op: Ops, x: ir.Value, name: str, centre: np.ndarray, balance: np.ndarray, may_fold: bool
) -> ir.Value:
    """(x - centre) / balance, computed as x * factor + shift. A norm's own weight and bias take in what they can."""
    factor = op.weight(f"{name}/factor", ir.tensor(1 / balance))
    shift = op.weight(f"{name}/shift", ir.tensor(-centre / balance))
    norm = x.producer()
    if norm is None or not may_fold or not _is_norm(norm):
        scaled = op.Mul(x, factor)
    else:
        source, weight, *bias = (value for value in norm.inputs if value is not None)
        inputs = [source, op.Mul(weight, factor)]
        if norm.op_type == "LayerNormalization":
            return op.copy_node(norm, [*inputs, op.Add(op.Mul(bias[0], factor), shift) if bias else shift])[0]
        scaled = op.copy_node(norm, inputs)[0]
    return op.Add(scaled, shift) if centre.any() else scaled


def _is_norm(node: ir.Node) -> bool:
    """Whether it is a norm with one weight for each channel."""
    if (node.domain, node.op_type) not in (("", "LayerNormalization"), (marks.DOMAIN, "RMSNorm")):
        return False
    weight_shape = input_of(node, 1).shape
    return weight_shape is not None and len(weight_shape) == 1 and node.attributes.get_int("axis", -1) == -1


def hadamard(width: int) -> np.ndarray:
    """The orthonormal Hadamard matrix of the largest size up to _HADAMARD_BLOCK that divides `width`."""
    matrix = np.ones((1, 1), np.float32)
    while len(matrix) < _HADAMARD_BLOCK and width % (2 * len(matrix)) == 0:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return matrix / np.float32(np.sqrt(len(matrix)))
