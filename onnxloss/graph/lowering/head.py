"""The head: from hidden states to what is asked about each target, for one slice of positions.

It computes the logits one tile of the vocabulary at a time. For the loss, it keeps only each position's largest
logit and log-sum, and each target's logit, and drops the tile. Ranks and entropy need the target's logit and the
whole denominator first, so for those the tiles are kept for graph/lowering/second_pass.py, and the runner passes a
shorter slice. Memory depends on the slice, and never on the window.

Inputs:
    hidden          the body's output, [..., width]
    batch_scalar_N  the scale and zero point of `hidden`, where somebody else's graph has quantised it
    positions       int64 [positions]: which vectors of `hidden`, once flattened, form this slice
    slice_indices   int64 [targets]: for each target, its index in `positions`
    target_ids      int64 [targets]
    kept_positions  int64 [1]: how many positions' logits to keep for the second pass: all, or 0 for the loss alone
    inverse_temperature  float32: the logits are multiplied by it, for the outputs that are marked (T)
    top_k           int64 [1]: how many of the likeliest ids to list
    candidate_ids   int64 [targets, each]: more ids to give the log-probabilities of
    token_sets      float32 [vocabulary, sets]: 1 where an id belongs to a set, and else 0
    want_...        bool: a switch for each `Extra`. Without it, that one's outputs are empty.

Outputs:
    loss            float32 [targets]: -log p(target)
    greedy          bool [targets]: no id is likelier than the target
    log_prob        float32 [targets]: log p(target) (T)
    entropy         float32 [targets]: -sum(p * log p) at the target's position (T)
    variance        float32 [targets]: that of log p there (T)
    rank            int64 [targets]: 1 + the number of likelier ids
    argmax          int64 [targets]: the likeliest id there
    top_ids         int64 [targets, top_k]: the likeliest ids there, best first
    top_log_probs   float32 [targets, top_k] (T)
    candidate_log_probs  float32 [targets, each] (T)
    set_log_probs   float32 [targets, sets]: the log of the summed probability of each set's ids there
    log_probs       float32 [positions, vocabulary]
    log_total       float32 [positions]: log(sum(exp(logits))), so that logits = log_probs + log_total

Somebody else's graph may give its logits in fp16, where many ids are equally likely. To count only the likelier ones
would favour the target. So there the lower of two such ids comes first, as it does for `argmax`.

Many providers take no If, and no input of unknown rank. They get one head for each reduction, with only its outputs and
without `kept_positions` and the switches, and `hidden` must be a matrix.
"""

import functools

import onnx_ir as ir

from onnxloss.graph import cleanup, tiled_softmax
from onnxloss.graph.contract import Lowering, Reduction
from onnxloss.graph.lowering import second_pass, tile_reductions
from onnxloss.graph.lowering.kernels import head_reductions
from onnxloss.graph.ops import BOOL, END, FLOAT, HALF, INT64, Ops
from onnxloss.graph.projection import Copier, Projection, TiledMatrix


def build(
    core: ir.Model, projection: Projection, vocab_size: int, lowering: Lowering, only: Reduction | None = None
) -> ir.Model:
    """The nodes are written tile by tile, and the head's session runs them in that order."""
    op = Ops.new_graph("head", core.opset_imports[""])
    copier = Copier(op, _take_from_body(op, projection, with_ranks=only is not None))
    slice_indices = op.input("slice_indices", INT64, ["targets"])
    target_ids = op.input("target_ids", INT64, ["targets"])
    kept_positions = op.input("kept_positions", INT64, [1]) if only is None else None

    tile_width = projection.tile_width(lowering.tile_width, vocab_size)
    target_tiles = op.Div(target_ids, tile_width)
    target_columns = op.Sub(target_ids, op.Mul(target_tiles, tile_width))

    @functools.cache
    def target_offsets(width: int) -> ir.Value:
        """[targets, 1]: where each target's logit would be in a flattened tile of this width.

        The last tile may be too narrow for the column of a target in another tile. That one reads column 0 instead.
        """
        columns = op.Where(op.Less(target_columns, width), target_columns, 0)
        return op.unsqueeze(op.Add(op.Mul(slice_indices, width), columns), 1)

    has_ties = projection.hidden_type == HALF and not isinstance(projection, TiledMatrix)
    summaries: list[ir.Value] = []
    candidates, kept_tiles, best_columns = [], [], []
    for start in range(0, vocab_size, tile_width):
        stop = min(start + tile_width, vocab_size)
        tile = projection.tile(copier, start, stop)
        if lowering.own_kernels:
            summaries += op.kernel("Summarise", tile)
        else:
            summaries.append(tiled_softmax.summarise_tile(op, tile, has_log_softmax=lowering.has_log_softmax))
        best_columns.append(op.ArgMax(tile, axis=1))  # dropped again unless there are ties
        # Every tile offers the logit in the target's column. The target's own tile is chosen below.
        candidates.append(op.Gather(op.Reshape(tile, [-1]), target_offsets(stop - start)))
        kept_tiles.append(tile if kept_positions is None else op.Slice(tile, [0], kept_positions, [0]))
    target_logits = op.take_along_rows(op.Concat(*candidates, axis=1), op.unsqueeze(target_tiles, 1))
    denominator = tiled_softmax.combine(op, summaries)
    is_greedy = _add_loss(op, denominator, slice_indices, target_logits)
    if has_ties:
        best_ids = tile_reductions.argmax(op, best_columns, tile_width, denominator)
        is_greedy = op.Equal(op.Gather(best_ids, slice_indices), target_ids)
    op.output(is_greedy, "greedy", BOOL, ["targets"])

    tied_target_ids = target_ids if has_ties else None
    first_pass = tile_reductions.FirstPass(
        kept_tiles, tile_width, denominator, slice_indices, target_logits, tied_target_ids
    )
    reductions = (head_reductions.InKernels if lowering.own_kernels else tile_reductions.Reductions)(first_pass)
    second_pass.add_outputs(op, reductions, lowering, only)
    return cleanup.finish(ir.Model(op.graph, ir_version=core.ir_version))


def body_outputs(projection: Projection) -> dict[str, tuple[ir.Value, ir.DataType]]:
    """The values that pass from the body to the head, by the name that both graphs give them."""
    outputs = {"hidden": (projection.hidden, projection.hidden_type)}
    for number, (value, dtype) in enumerate(projection.batch_scalars().items()):
        outputs[f"batch_scalar_{number}"] = (value, dtype)
    return outputs


def _take_from_body(op: Ops, projection: Projection, with_ranks: bool) -> dict[ir.Value, ir.Value]:
    """Add the inputs that the body fills. Returns what stands for each of its values here."""
    inputs = {value: op.input(name, dtype, None) for name, (value, dtype) in body_outputs(projection).items()}
    positions = op.input("positions", INT64, ["positions"])
    hidden = inputs[projection.hidden]
    if with_ranks:
        for value in inputs.values():
            value.shape = ir.Shape(["vectors", "width"] if value is hidden else [])
    width = op.slice(op.Shape(hidden), -1, END, axis=0)
    every_position = op.Reshape(hidden, op.join([-1], width))
    inputs[projection.hidden] = op.Gather(every_position, op.unsqueeze(positions, 0))
    return inputs


def _add_loss(
    op: Ops, denominator: tiled_softmax.Denominator, slice_indices: ir.Value, target_logits: ir.Value
) -> ir.Value:
    """loss = (largest logit - target's logit) + log_sum, as graph/tiled_softmax.py explains.

    Returns whether each target's logit is the largest.
    """
    below_largest = op.Sub(op.Gather(denominator.largest_logit, slice_indices), target_logits)
    loss = op.Add(below_largest, op.Gather(denominator.log_sum, slice_indices))
    op.output(op.Reshape(loss, [-1]), "loss", FLOAT, ["targets"])
    return op.Reshape(op.Not(op.Greater(below_largest, 0.0)), [-1])
