"""The end of model.onnx, from a core's last hidden states to each column's loss, in three forms.

- `in_tiles` is the default, and holds the logits of one tile of the vocabulary at a time.
- `in_a_loop` is for --long, and holds those of a few hundred positions of one tile.
- `with_logits` holds them all. It is for --logits, for gradients, and for a projection that cannot be cut into tiles.
"""

import functools
from dataclasses import dataclass

import onnx_ir as ir

from onnxloss.graph.ops import END, FLOAT, HALF, INT64, Ops
from onnxloss.graph.precision.fp16 import wide
from onnxloss.graph.projection import STORED_TILE_WIDTH, Copier, OwnNodes, Projection, TiledMatrix
from onnxloss.graph.public import cross_entropy, sliced_matrix
from onnxloss.graph.public.loss import CrossEntropy

_LARGE_VOCABULARY = 2**16  # past it, a second copy of the logits costs more than slicing them does
_POSITIONS_IN_A_STEP = 512


@dataclass(frozen=True)
class Heads:
    op: Ops
    projection: Projection
    vocab_size: int
    # int64 [batch, sequence]: where each of the caller's tokens is in the core's flattened batch. None if none moved.
    places: ir.Value | None

    @property
    def has_tiles(self) -> bool:
        return self.vocab_size > STORED_TILE_WIDTH and not isinstance(self.projection, OwnNodes)

    def logits(self, of_the_core: ir.Value) -> ir.Value:
        """In the caller's columns. Hidden states are far smaller, so those are moved where they can be found."""
        found, op = self.projection, self.op
        if self.places is not None:
            if isinstance(found, TiledMatrix) and len(found.hidden.shape or ()) == 3:
                found.matmul.replace_input_with(0, op.Gather(op.flatten_batch(found.hidden), self.places))
            else:
                of_the_core = op.Gather(op.flatten_batch(of_the_core), self.places)
        if isinstance(found, TiledMatrix) and found.hidden_type == HALF:
            wide.widen(op, [found.matmul])
        return of_the_core

    def with_logits(self, logits: ir.Value, for_gradients: bool) -> CrossEntropy:
        """The backward pass needs its softmax whole."""
        op = self.op

        def losses_of(targets: ir.Value, _: ir.Value) -> ir.Value:
            flat, targets = op.flatten_batch(op.cast(logits, FLOAT)), op.Reshape(targets, [-1, 1])
            if for_gradients or self.vocab_size <= _LARGE_VOCABULARY:
                return cross_entropy.whole(op, flat, targets)
            tile = functools.partial(op.slice, flat, axis=1)
            return cross_entropy.in_tiles(op, tile, STORED_TILE_WIDTH, self.vocab_size, targets)

        return losses_of

    def in_tiles(self, targets: ir.Value, _: ir.Value) -> ir.Value:
        op, hidden = self.op, self._hidden_matrix()
        if self.places is not None:
            hidden = op.Gather(hidden, op.Reshape(self.places, [-1]))
        return self._losses(op, hidden, op.Reshape(targets, [-1, 1]))

    def in_a_loop(self, scored_input: ir.Value | None, targets: ir.Value, needed: ir.Value) -> ir.Value:
        """Only where a label counts. With `scored_input`, the core takes those positions, and gives only theirs."""
        op, needed = self.op, self.op.Reshape(needed, [-1])
        columns = op.join(op.Reshape(op.NonZero(needed), [-1]), [0])  # one more, so that there always is one
        scored = columns if self.places is None else op.Gather(op.Reshape(self.places, [-1]), columns)
        hidden, targets = self._hidden_matrix(), op.Gather(op.Reshape(targets, [-1, 1]), columns)
        if scored_input is None:
            hidden = op.Gather(hidden, scored)
        else:
            scored_input.replace_all_uses_with(scored)

        def step(loop: Ops, number: ir.Value) -> ir.Value:
            start = loop.unsqueeze(loop.Mul(number, _POSITIONS_IN_A_STEP), 0)
            own = (start, loop.Add(start, _POSITIONS_IN_A_STEP), [0])
            return self._losses(loop, loop.Slice(hidden, *own), loop.Slice(targets, *own))

        steps = op.Div(op.Add(op.Size(columns), _POSITIONS_IN_A_STEP - 1), _POSITIONS_IN_A_STEP)
        # A column that is not needed gets a neighbour's loss, which the caller drops.
        return op.Gather(op.joined_loop(steps, step, axis=0), op.CumSum(op.cast(needed, INT64), 0, exclusive=1))

    def _hidden_matrix(self) -> ir.Value:
        op, hidden = self.op, self.projection.hidden
        return op.Reshape(hidden, op.join([-1], op.slice(op.Shape(hidden), -1, END, axis=0)))

    def _losses(self, op: Ops, hidden: ir.Value, targets: ir.Value) -> ir.Value:
        """`op` may be inside a loop, which then reads the main graph's weights."""
        found, weights = self.projection, {value: value for value in self.op.graph.initializers.values()}
        copier = Copier(op, weights | {found.hidden: op.unsqueeze(hidden, 0)})
        tile = (
            sliced_matrix.tiles(copier, found)
            if isinstance(found, TiledMatrix)
            else functools.partial(found.tile, copier)
        )
        return cross_entropy.in_tiles(op, tile, STORED_TILE_WIDTH, self.vocab_size, targets)
