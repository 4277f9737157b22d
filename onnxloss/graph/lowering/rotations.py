"""Find rotary position embeddings as most of transformers writes them, and compute each in one kernel.

    x * cos + concat(-second half of x, first half of x) * sin

As traced, that is seven nodes, and each reads and writes all of a layer's queries. Any other form stays as it is.
"""

from dataclasses import dataclass

import onnx_ir as ir

from onnxloss.graph.attention import Attention
from onnxloss.graph.matching import attribute_of, inputs_of, single_number
from onnxloss.graph.ops import Ops

_LAST_AXIS = ([3], [-1])  # of [batch, heads, sequence, size]


@dataclass(frozen=True)
class Rotation:
    x: ir.Value  # [batch, heads, sequence, size], before it is rotated
    cosines: ir.Value  # [batch or 1, sequence, size], with two equal halves
    sines: ir.Value


def find(rotated: ir.Value, size: int) -> Rotation | None:
    terms = inputs_of(rotated, "Add")
    straight, swapped = (inputs_of(term, "Mul") for term in terms) if terms else ([], [])
    if not straight or not swapped or not _is_half_turn(swapped[0], straight[0], size):
        return None
    cosines, sines = _table(straight[1], "Cos", size), _table(swapped[1], "Sin", size)
    return None if cosines is None or sines is None else Rotation(straight[0], cosines, sines)


class Kernel:
    """RotaryEmbedding looks its angles up by position. Here every token has a line of its own in the tables."""

    def __init__(self, op: Ops, dtype: ir.DataType) -> None:
        self._op, self._dtype = op, dtype
        self._tables: dict[ir.Value, ir.Value] = {}
        self._lines: dict[ir.Value, ir.Value] = {}

    def queries_and_keys(self, layer: Attention) -> tuple[ir.Value, ir.Value]:
        """Each from the kernel, if it has a rotation of this form."""

        def rotated(x: ir.Value, heads: int) -> ir.Value:
            rotation = find(x, layer.head_size)
            return x if rotation is None else self.rotate(rotation, rotation.x, heads, layer.head_size, sequence_axis=2)

        return rotated(layer.query, layer.heads), rotated(layer.key, layer.kv_heads)

    def rotate(self, rotation: Rotation, x: ir.Value, heads: int, size: int, sequence_axis: int) -> ir.Value:
        """`x` is `rotation.x`, as it is or as [batch, sequence, heads * size]. The result has the same shape."""
        op = self._op
        if rotation.cosines not in self._lines:
            shape = op.sizes(rotation.cosines, 0, 1)
            lines = op.Reshape(op.arange(op.Mul(op.slice(shape, 0, 1, axis=0), op.slice(shape, 1, 2, axis=0))), shape)
            self._lines[rotation.cosines] = op.Expand(lines, op.sizes(x, 0, sequence_axis))
        for table in (rotation.cosines, rotation.sines):
            if table not in self._tables:
                first_half = op.slice(table, 0, size // 2, axis=2)
                self._tables[table] = op.cast(op.Reshape(first_half, [-1, size // 2]), self._dtype)
        inputs = (self._lines[rotation.cosines], self._tables[rotation.cosines], self._tables[rotation.sines])
        return op.contrib("RotaryEmbedding", x, *inputs, num_heads=heads, rotary_embedding_dim=size)


def _is_half_turn(value: ir.Value, x: ir.Value, size: int) -> bool:
    halves = inputs_of(value, "Concat")
    if len(halves) != 2 or [attribute_of(value, "axis")] not in _LAST_AXIS:
        return False
    negated = inputs_of(halves[0], "Neg")
    middle = size // 2
    return (
        bool(negated)
        and _range_of(negated[0], x, size) == (middle, size)
        and _range_of(halves[1], x, size) == (0, middle)
    )


def _range_of(value: ir.Value, x: ir.Value, size: int) -> tuple[int, int] | None:
    """The start and the stop, if `value` is a plain slice of the last axis of `x`."""
    inputs = inputs_of(value, "Slice")
    if len(inputs) < 4 or inputs[0] is not x:
        return None
    starts, stops, axes, *steps = map(single_number, inputs[1:])
    if starts is None or stops is None or axes not in _LAST_AXIS or steps not in ([], [[1]]):
        return None
    return starts[0], min(stops[0], size)


def _table(value: ir.Value, function: str, size: int) -> ir.Value | None:
    """Match Unsqueeze(table, 1), where table = function(concat(angles, angles)), perhaps times a number."""
    inputs = inputs_of(value, "Unsqueeze")
    if not inputs or single_number(inputs[1]) != [1]:
        return None
    table = unscaled = inputs[0]
    if table.shape is None or len(table.shape) != 3 or table.shape[2] != size:
        return None
    factors = inputs_of(table, "Mul")
    if factors and len(single_number(factors[1]) or ()) == 1:
        unscaled = factors[0]
    arguments = inputs_of(unscaled, function)
    halves = inputs_of(arguments[0], "Concat") if arguments else []
    has_equal_halves = len(halves) == 2 and halves[0] is halves[1] and attribute_of(arguments[0], "axis") in (2, -1)
    return table if has_equal_halves else None
