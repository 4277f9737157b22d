"""The loss of each position, in three forms that differ in what they hold at one time.

Each takes int64 `targets` [positions, 1], and gives float32 [positions, 1]. None has control flow. ONNX Runtime runs a
graph depth first, so a part whose results leave through one node is freed before the next part begins.
"""

from collections.abc import Callable

import onnx_ir as ir

from onnxloss.graph import tiled_softmax
from onnxloss.graph.ops import FLOAT, Ops

Tile = Callable[[int, int], ir.Value]  # builds the float32 logits of the ids from a start to a stop, [positions, ids]

_PARTS = 32


def whole(op: Ops, logits: ir.Value, targets: ir.Value, smoothing: float = 0) -> ir.Value:
    """It holds a second copy of `logits` [positions, vocabulary]. With label smoothing s:

    loss = -(1 - s) * log_probs[target] - s * mean(log_probs)
    """
    log_probs = op.LogSoftmax(logits, axis=1)
    target_loss = op.Neg(op.take_along_rows(log_probs, targets))
    if not smoothing:
        return target_loss
    uniform_part = op.Mul(op.reduce("ReduceMean", log_probs, axis=1, keepdims=True), -smoothing)
    if smoothing == 1:  # 0 times an infinite target loss would be NaN
        return uniform_part
    return op.Add(op.Mul(target_loss, 1 - smoothing), uniform_part)


def in_parts(op: Ops, logits: ir.Value, targets: ir.Value, smoothing: float) -> ir.Value:
    """A fixed share of the positions at a time, for logits of any type whose vocabulary is not known."""
    part_size = op.Div(op.Add(op.sizes(targets, 0), _PARTS - 1), _PARTS)
    losses = []
    for number in range(_PARTS):
        own = (op.Mul(part_size, number), op.Mul(part_size, number + 1), [0])  # the last ones may be empty
        losses.append(whole(op, op.cast(op.Slice(logits, *own), FLOAT), op.Slice(targets, *own), smoothing))
    return op.Concat(*losses, axis=0)


def in_tiles(op: Ops, tile: Tile, tile_width: int, vocab_size: int, targets: ir.Value) -> ir.Value:
    """A range of the vocabulary at a time. graph/tiled_softmax.py has the formula."""
    target_tiles = op.Div(targets, tile_width)
    target_columns = op.Sub(targets, op.Mul(target_tiles, tile_width))
    summaries = []
    for start in range(0, vocab_size, tile_width):
        width = min(tile_width, vocab_size - start)
        logits = tile(start, start + width)
        # Every tile offers the logit in the target's column. The last may be too narrow for another tile's target.
        columns = target_columns if width == tile_width else op.Where(op.Less(target_columns, width), target_columns, 0)
        summaries.append(tiled_softmax.summarise_tile(op, logits, op.take_along_rows(logits, columns)))
    denominator = tiled_softmax.combine(op, summaries, extra_columns=1)
    target_logits = op.take_along_rows(op.Gather(denominator.summaries, 2, axis=2), target_tiles)
    return op.Add(op.Sub(denominator.largest_logit, target_logits), denominator.log_sum)
