"""The same reductions as in graph/lowering/tile_reductions.py, from kernels/head.h."""

import onnx_ir as ir

from onnxloss.graph.lowering.tile_reductions import Reductions
from onnxloss.graph.ops import FLOAT, INT64, Ops


class InKernels(Reductions):
    def moments(self, op: Ops, inverse_temperature: ir.Value) -> ir.Value:
        largest = self.first.denominator.largest_logit
        return op.kernel("Moments", largest, op.Reshape(inverse_temperature, [1]), *self.first.tiles)[0]

    def ranks(self, op: Ops) -> ir.Value:
        first = self.first
        if first.tied_target_ids is not None:
            return super().ranks(op)
        return op.kernel("Ranks", first.slice_indices, first.target_logits, *first.tiles, outputs=[INT64])[0]

    def best_ids(self, op: Ops) -> ir.Value:
        _, ids = op.kernel("Top", [1], *self.first.tiles, outputs=[FLOAT, INT64])
        return op.Reshape(ids, [-1])

    def top_and_picked(self, op: Ops, top_k: ir.Value, ids: ir.Value) -> list[ir.Value]:
        top = op.kernel("Top", top_k, *self.first.tiles, outputs=[FLOAT, INT64])
        return [*top, *op.kernel("Pick", self.first.slice_indices, ids, *self.first.tiles)]
