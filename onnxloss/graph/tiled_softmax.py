"""The denominator of a softmax, from one tile of the logits at a time.

With m the largest logit of a position, the loss of target y is

    loss = (m - logit[y]) + log_sum,    where log_sum = log(sum over j of exp(logit[j] - m))

A tile t, which is a range of the vocabulary, adds to that sum through just two numbers: its own largest logit
m_t, and its own log_sum_t, defined in the same way. Then

    m = the largest m_t
    log_sum = log(sum over t of exp(m_t - m + log_sum_t))

m and log_sum are kept apart because m can be near 100, where float32 resolves only about 1e-5.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxloss.graph.ops import Ops, input_of, producer

LOWEST_FLOAT = np.finfo(np.float32).min


@dataclass(frozen=True)
class Denominator:
    largest_logit: ir.Value  # [positions, 1]: m
    log_sum: ir.Value  # [positions, 1]
    largest_by_tile: ir.Value  # [positions, tiles]: m_t
    summaries: ir.Value  # [positions, tiles, columns]


def summarise_tile(op: Ops, tile: ir.Value, *extra_columns: ir.Value, has_log_softmax: bool = True) -> ir.Value:
    """From float32 logits [positions, tile width] to a row for each position: m_t, -log_sum_t and the extras.

    The largest log-softmax value is -log_sum_t. It comes from a vector kernel, while ReduceLogSumExp is
    scalar on a CPU.
    """
    largest_logit = op.reduce("ReduceMax", tile, axis=1, keepdims=True)
    if has_log_softmax:
        minus_log_sum = op.reduce("ReduceMax", op.LogSoftmax(tile, axis=1), axis=1, keepdims=True)
    else:
        minus_log_sum = op.Log(op.reduce("ReduceMax", op.Softmax(tile, axis=1), axis=1, keepdims=True))
    return op.Concat(largest_logit, minus_log_sum, *extra_columns, axis=1)


def combine(op: Ops, summaries: Sequence[ir.Value], extra_columns: int = 0) -> Denominator:
    """Join what `summarise_tile` gave for each tile.

    The summaries meet in one node. ONNX Runtime runs depth first by default, so it finishes with one tile before
    it begins the next.
    """
    by_tile = op.Reshape(op.Concat(*summaries, axis=1), [0, len(summaries), 2 + extra_columns])
    tile_largest = op.Gather(by_tile, 0, axis=2)  # [positions, tiles]
    tile_minus_log_sum = op.Gather(by_tile, 1, axis=2)
    largest = op.reduce("ReduceMax", tile_largest, axis=1, keepdims=True)
    tile_sums = op.Exp(op.Sub(op.Sub(tile_largest, largest), tile_minus_log_sum))
    # A model may ban a whole tile of ids with logits of -inf. That tile's sum comes out as NaN, and should be 0.
    tile_sums = op.Where(op.Less(tile_largest, LOWEST_FLOAT), 0.0, tile_sums)
    log_sum = op.Log(op.reduce("ReduceSum", tile_sums, axis=1, keepdims=True))
    return Denominator(largest, log_sum, tile_largest, by_tile)


def tiles_beside(softmax: ir.Node) -> list[ir.Value]:
    """From one tile's LogSoftmax, all the tiles that `combine` joins, in order. Empty if a tool has changed them."""
    node = softmax
    for op_type in ("ReduceMax", "Concat", "Concat"):
        readers = node.outputs[0].consumers()
        if [reader.op_type for reader in readers] != [op_type]:
            return []
        node = readers[0]
    largest_logits = (input_of(producer(summary), 0) for summary in filter(None, node.inputs))
    return [input_of(producer(largest), 0) for largest in largest_logits]
