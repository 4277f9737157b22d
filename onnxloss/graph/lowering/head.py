"""The head: from hidden states to what is asked about each target, for one slice of positions.

It computes the logits one tile of the vocabulary at a time. For the loss, it keeps only each position's largest
logit and log-sum, and each target's logit, and drops the tile. Ranks and entropy need the target's logit and the
whole denominator first, so for those the tiles are kept for a second pass, and the runner passes a shorter slice.
Memory depends on the slice, and never on the window.

Inputs:
    hidden          the body's output, [..., width]
    batch_scalar_N  the scale and zero point of `hidden`, where somebody else's graph has quantised it
    positions       int64 [positions]: which vectors of `hidden`, once flattened, form this slice
    slice_indices   int64 [targets]: for each target, its index in `positions`
    target_ids      int64 [targets]
    kept_positions  int64 [1]: how many positions' logits to keep for the second pass: all, or 0 for the loss alone
    top_k           int64 [1]: how many of the likeliest ids to list
    token_sets      float32 [vocabulary, sets]: 1 where an id belongs to a set, and else 0
    want_details    bool
    want_alternatives  bool
    want_log_probs  bool

Outputs:
    loss            float32 [targets]: -log p(target)
    greedy          bool [targets]: no id is likelier than the target
    rank            int64 [targets]: 1 + the number of likelier ids
    entropy         float32 [targets]: -sum(p * log p) at the target's position
    argmax          int64 [targets]: the likeliest id there
    top_ids         int64 [targets, top_k]: the likeliest ids there, best first
    top_log_probs   float32 [targets, top_k]
    set_log_probs   float32 [targets, sets]: the log of the summed probability of each set's ids there
    log_probs       float32 [positions, vocabulary]
    log_total       float32 [positions]: log(sum(exp(logits))), so that logits = log_probs + log_total

`rank`, `entropy` and `argmax` are empty without `want_details`, the next three without `want_alternatives`, and
the last two without `want_log_probs`.

Somebody else's graph may give its logits in fp16, where many ids are equally likely. To count only the likelier ones
would favour the target. So there the lower of two such ids comes first, as it does for `argmax`.

Many providers take no If, and no input of unknown rank. They get one head for each reduction, with only its outputs and
without `kept_positions` and the switches, and `hidden` must be a matrix.
"""

import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from onnxloss.graph import cleanup, tiled_softmax
from onnxloss.graph.contract import Lowering, Reduction
from onnxloss.graph.ops import BOOL, END, FLOAT, HALF, INT64, Ops, describe
from onnxloss.graph.projection import Copier, Projection, TiledMatrix

# What each optional output is when it was not asked for.
_NO_DETAILS: dict[str, np.ndarray] = {
    "rank": np.zeros(0, np.int64),
    "entropy": np.zeros(0, np.float32),
    "argmax": np.zeros(0, np.int64),
}
_NO_ALTERNATIVES: dict[str, np.ndarray] = {
    "top_ids": np.zeros((0, 0), np.int64),
    "top_log_probs": np.zeros((0, 0), np.float32),
    "set_log_probs": np.zeros((0, 0), np.float32),
}
_NO_LOG_PROBS = {"log_probs": np.zeros((0, 0), np.float32), "log_total": np.zeros(0, np.float32)}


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
    summaries, candidates, kept_tiles, best_columns = [], [], [], []
    for start in range(0, vocab_size, tile_width):
        stop = min(start + tile_width, vocab_size)
        tile = projection.tile(copier, start, stop)
        summaries.append(tiled_softmax.summarise_tile(op, tile, has_log_softmax=lowering.has_log_softmax))
        best_columns.append(op.ArgMax(tile, axis=1))  # dropped again unless there are ties
        # Every tile offers the logit in the target's column. The target's own tile is chosen below.
        candidates.append(op.Gather(op.Reshape(tile, [-1]), target_offsets(stop - start)))
        kept_tiles.append(tile if kept_positions is None else op.Slice(tile, [0], kept_positions, [0]))
    target_logits = op.take_along_rows(op.Concat(*candidates, axis=1), op.unsqueeze(target_tiles, 1))
    denominator = tiled_softmax.combine(op, summaries)
    is_greedy = _add_loss(op, denominator, slice_indices, target_logits)
    if has_ties:
        best_ids = _argmax(op, best_columns, tile_width, denominator)
        is_greedy = op.Equal(op.Gather(best_ids, slice_indices), target_ids)
    op.output(is_greedy, "greedy", BOOL, ["targets"])

    def details(branch: Ops) -> list[ir.Value]:
        rank = _rank(branch, kept_tiles, slice_indices, target_logits, target_ids if has_ties else None, tile_width)
        entropy = _entropy(branch, kept_tiles, denominator)
        argmax = _argmax(branch, [branch.ArgMax(tile, axis=1) for tile in kept_tiles], tile_width, denominator)
        return [rank, branch.Gather(entropy, slice_indices), branch.Gather(argmax, slice_indices)]

    def log_probs(branch: Ops) -> list[ir.Value]:
        log_total = branch.Reshape(branch.Add(denominator.largest_logit, denominator.log_sum), [-1])
        logits = branch.Concat(*kept_tiles, axis=1)
        if lowering.has_log_softmax:
            return [branch.LogSoftmax(logits, axis=1), log_total]
        return [branch.Sub(branch.Sub(logits, denominator.largest_logit), denominator.log_sum), log_total]

    def alternatives(branch: Ops) -> list[ir.Value]:
        top_k, token_sets = op.input("top_k", INT64, [1]), op.input("token_sets", FLOAT, ["vocabulary", "sets"])
        every_id, _ = log_probs(branch)
        top_log_probs, top_ids = branch.node("TopK", [every_id, top_k], {"axis": 1}, outputs=2)
        set_log_probs = branch.Log(branch.MatMul(branch.Exp(every_id), token_sets))
        return [branch.Gather(by_position, slice_indices) for by_position in (top_ids, top_log_probs, set_log_probs)]

    if only is None:
        _add_optional_outputs(op, "want_details", _NO_DETAILS, details)
        _add_optional_outputs(op, "want_alternatives", _NO_ALTERNATIVES, alternatives)
        _add_optional_outputs(op, "want_log_probs", _NO_LOG_PROBS, log_probs)
    elif only is Reduction.DETAILS:
        _add_outputs(op, _NO_DETAILS, details(op))
    elif only is Reduction.ALTERNATIVES:
        _add_outputs(op, _NO_DETAILS | _NO_ALTERNATIVES, details(op) + alternatives(op))
    elif only is Reduction.LOG_PROBS:
        _add_outputs(op, _NO_LOG_PROBS, log_probs(op))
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


def _rank(
    op: Ops,
    tiles: Sequence[ir.Value],
    slice_indices: ir.Value,
    target_logits: ir.Value,
    target_ids: ir.Value | None,
    tile_width: int,
) -> ir.Value:
    """[targets]. `target_logits` is [targets, 1]. With `target_ids`, a lower id wins a tie."""
    counts = []
    for number, tile in enumerate(tiles):
        logits = op.Gather(tile, slice_indices)
        is_ahead = op.Greater(logits, target_logits)
        if target_ids is not None:
            ids = op.Add(op.arange(op.sizes(tile, 1)), number * tile_width)
            is_lower = op.Less(op.cast(ids, FLOAT), op.cast(op.unsqueeze(target_ids, 1), FLOAT))
            is_ahead = op.Or(is_ahead, op.And(is_lower, op.Not(op.Less(logits, target_logits))))
        counts.append(op.reduce("ReduceSum", op.cast(is_ahead, FLOAT), axis=1, keepdims=True))
    return op.Add(op.cast(_sum_over_tiles(op, counts), INT64), 1)


def _entropy(op: Ops, tiles: Sequence[ir.Value], denominator: tiled_softmax.Denominator) -> ir.Value:
    """[positions]. With z = logit - largest logit, log p is z - log_sum, and so

    entropy = log_sum - sum(exp(z) * z) / exp(log_sum)
    """
    sums = []
    for tile in tiles:
        z = op.Sub(tile, denominator.largest_logit)
        z = op.Max(z, tiled_softmax.LOWEST_FLOAT)  # or a logit of -inf would give 0 * -inf
        sums.append(op.reduce("ReduceSum", op.Mul(op.Exp(z), z), axis=1, keepdims=True))
    log_sum = op.Reshape(denominator.log_sum, [-1])
    return op.Sub(log_sum, op.Div(_sum_over_tiles(op, sums), op.Exp(log_sum)))


def _argmax(
    op: Ops, best_columns: Sequence[ir.Value], tile_width: int, denominator: tiled_softmax.Denominator
) -> ir.Value:
    """[positions]: the best column of the best tile."""
    best_tile = op.ArgMax(denominator.largest_by_tile, axis=1)  # [positions, 1]
    best_column_by_tile = op.Concat(*best_columns, axis=1)
    best_id = op.Add(op.Mul(best_tile, tile_width), op.take_along_rows(best_column_by_tile, best_tile))
    return op.Reshape(best_id, [-1])


def _sum_over_tiles(op: Ops, parts: Sequence[ir.Value]) -> ir.Value:
    """From one [n, 1] for each tile to [n]."""
    return op.reduce("ReduceSum", op.Concat(*parts, axis=1), axis=1)


def _add_outputs(op: Ops, like: Mapping[str, np.ndarray], values: Sequence[ir.Value]) -> None:
    for (name, array), value in zip(like.items(), values, strict=True):
        op.output(value, name, ir.DataType.from_numpy(array.dtype), [None] * array.ndim)


def _add_optional_outputs(
    op: Ops, switch_name: str, empty: Mapping[str, np.ndarray], compute: Callable[[Ops], Sequence[ir.Value]]
) -> None:
    """Outputs that are computed only when the input `switch_name` is true, and are empty otherwise.

    ONNX Runtime runs every node of a graph, whichever outputs are fetched, and a second graph would hold the
    weights a second time. So the optional work stands inside an If.
    """
    wanted, unwanted = op.subgraph(f"{switch_name}/yes"), op.subgraph(f"{switch_name}/no")
    types = {name: ir.DataType.from_numpy(array.dtype) for name, array in empty.items()}
    for (name, dtype), value in zip(types.items(), compute(wanted), strict=True):
        wanted.output(value, f"{name}/computed", dtype)
        unwanted.output(unwanted.constant(empty[name]), f"{name}/empty", dtype)
    switch = op.input(switch_name, BOOL, [])
    results = op.node("If", [switch], {"then_branch": wanted.graph, "else_branch": unwanted.graph}, len(types))
    for (name, dtype), value in zip(types.items(), results, strict=True):
        op.graph.outputs.append(describe(value, name, dtype))
