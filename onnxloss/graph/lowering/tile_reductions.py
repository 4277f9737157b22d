"""The steps of graph/lowering/second_pass.py that read every logit, in standard operators."""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxloss.graph import tiled_softmax
from onnxloss.graph.ops import FLOAT, INT64, Ops

_LOWEST_EXPONENT = -200.0  # exp gives 0 for it in float32. A logit of -inf would give 0 * -inf.


@dataclass(frozen=True)
class FirstPass:
    tiles: Sequence[ir.Value]  # each [positions, tile_width], but for a narrower last one
    tile_width: int
    denominator: tiled_softmax.Denominator
    slice_indices: ir.Value  # [targets]
    target_logits: ir.Value  # [targets, 1]
    tied_target_ids: ir.Value | None  # [targets], where the lower id wins a tie


@dataclass(frozen=True)
class Reductions:
    first: FirstPass

    def moments(self, op: Ops, inverse_temperature: ir.Value) -> ir.Value:
        """[positions, 3]: the sums of exp(z), exp(z) * z and exp(z) * z * z."""
        by_tile = []
        for tile in self.first.tiles:
            z = op.Mul(op.Sub(tile, self.first.denominator.largest_logit), inverse_temperature)
            z = op.Max(z, _LOWEST_EXPONENT)
            terms = [op.Exp(z)]
            for _ in range(2):
                terms.append(op.Mul(terms[-1], z))
            # They leave through one node, so that the tile is finished at once.
            by_tile.append(op.Concat(*(op.reduce("ReduceSum", term, axis=1, keepdims=True) for term in terms), axis=1))
        return op.reduce("ReduceSum", op.Reshape(op.Concat(*by_tile, axis=1), [0, len(by_tile), 3]), axis=1)

    def ranks(self, op: Ops) -> ir.Value:
        """[targets]"""
        first, counts = self.first, []
        for number, tile in enumerate(first.tiles):
            logits = op.Gather(tile, first.slice_indices)
            is_ahead = op.Greater(logits, first.target_logits)
            if first.tied_target_ids is not None:
                ids = op.Add(op.arange(op.sizes(tile, 1)), number * first.tile_width)
                is_lower = op.Less(op.cast(ids, FLOAT), op.cast(op.unsqueeze(first.tied_target_ids, 1), FLOAT))
                is_ahead = op.Or(is_ahead, op.And(is_lower, op.Not(op.Less(logits, first.target_logits))))
            counts.append(op.reduce("ReduceSum", op.cast(is_ahead, FLOAT), axis=1, keepdims=True))
        return op.Add(op.cast(op.reduce("ReduceSum", op.Concat(*counts, axis=1), axis=1), INT64), 1)

    def best_ids(self, op: Ops) -> ir.Value:
        """[positions]"""
        best_columns = [op.ArgMax(tile, axis=1) for tile in self.first.tiles]
        return argmax(op, best_columns, self.first.tile_width, self.first.denominator)

    def top_and_picked(self, op: Ops, top_k: ir.Value, ids: ir.Value) -> list[ir.Value]:
        """The largest logits and their ids, both [positions, top_k], and the logits of `ids`, [targets, each]."""
        logits = op.Concat(*self.first.tiles, axis=1)
        row_starts = op.Gather(op.row_offsets(logits), self.first.slice_indices)
        picked = op.Gather(op.Reshape(logits, [-1]), op.Add(row_starts, ids))
        return [*op.node("TopK", [logits, top_k], {"axis": 1}, outputs=2), picked]


def argmax(
    op: Ops, best_columns: Sequence[ir.Value], tile_width: int, denominator: tiled_softmax.Denominator
) -> ir.Value:
    """[positions]: the best column of the best tile."""
    best_tile = op.ArgMax(denominator.largest_by_tile, axis=1)  # [positions, 1]
    best_column_by_tile = op.Concat(*best_columns, axis=1)
    best_id = op.Add(op.Mul(best_tile, tile_width), op.take_along_rows(best_column_by_tile, best_tile))
    return op.Reshape(best_id, [-1])
