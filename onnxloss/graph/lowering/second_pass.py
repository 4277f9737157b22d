"""All that the head gives besides the loss. It reads a slice's tiles again, knowing each position's largest logit.

With a temperature T, let z = (logit - largest logit) / T, and let E[x] = sum(exp(z) * x) / sum(exp(z)). Then

    log p    = z - log_sum,    where log_sum = log(sum(exp(z)))
    entropy  = log_sum - E[z]
    variance = E[z * z] - E[z] ^ 2,    which is that of log p

graph/lowering/head.py lists the inputs and the outputs.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxloss.graph import tiled_softmax
from onnxloss.graph.contract import Extra, Reduction
from onnxloss.graph.ops import BOOL, FLOAT, INT64, Ops, describe

_LOWEST_EXPONENT = -200.0  # exp gives 0 for it in float32. A logit of -inf would give 0 * -inf.

# The type and the rank of each output.
_OUTPUTS: dict[str, tuple[type, int]] = {
    **dict.fromkeys(("log_prob", "entropy", "variance", "log_total"), (np.float32, 1)),
    **dict.fromkeys(("rank", "argmax"), (np.int64, 1)),
    **dict.fromkeys(("top_log_probs", "candidate_log_probs", "set_log_probs", "log_probs"), (np.float32, 2)),
    "log_sum": (np.float32, 2),
    "top_ids": (np.int64, 2),
}


@dataclass(frozen=True)
class FirstPass:
    tiles: Sequence[ir.Value]  # each [positions, tile_width], but for a narrower last one
    tile_width: int
    denominator: tiled_softmax.Denominator
    slice_indices: ir.Value  # [targets]
    target_logits: ir.Value  # [targets, 1]
    tied_target_ids: ir.Value | None  # [targets], where the lower id wins a tie
    has_log_softmax: bool


def add_outputs(op: Ops, first: FirstPass, only: Reduction | None) -> None:
    """Those of `only`. Without it, each `Extra` stands behind its switch."""
    inverse_temperature = (
        op.input("inverse_temperature", FLOAT, []) if only is None or only.has(Extra.MOMENTS) else None
    )
    outputs: dict[str, ir.Value] = {}

    def by_target(branch: Ops, *by_position: ir.Value) -> list[ir.Value]:
        return [branch.Gather(values, first.slice_indices) for values in by_position]

    def tempered(branch: Ops, logits: ir.Value, largest: ir.Value) -> ir.Value:
        return branch.Mul(branch.Sub(logits, largest), inverse_temperature)

    def log_probs_of(branch: Ops, logits: ir.Value, log_sum: ir.Value) -> ir.Value:
        """`logits` is [targets, any], and `log_sum` [positions, 1]."""
        largest, own_log_sum = by_target(branch, first.denominator.largest_logit, log_sum)
        return branch.Sub(tempered(branch, logits, largest), own_log_sum)

    def moments(branch: Ops) -> list[ir.Value]:
        exponents = (tempered(branch, tile, first.denominator.largest_logit) for tile in first.tiles)
        total, of_z, of_square = _sum_over_tiles(branch, [_moments_of_tile(branch, z) for z in exponents])
        log_sum, mean = branch.Log(total), branch.Div(of_z, total)
        variance = branch.Max(branch.Sub(branch.Div(of_square, total), branch.Mul(mean, mean)), 0.0)
        columns = [log_probs_of(branch, first.target_logits, log_sum)]
        columns += by_target(branch, branch.Sub(log_sum, mean), variance)
        return [*(branch.Reshape(column, [-1]) for column in columns), log_sum]

    def ranks(branch: Ops) -> list[ir.Value]:
        best_columns = [branch.ArgMax(tile, axis=1) for tile in first.tiles]
        best_ids = argmax(branch, best_columns, first.tile_width, first.denominator)
        return [_rank(branch, first), *by_target(branch, best_ids)]

    def alternatives(branch: Ops) -> list[ir.Value]:
        top_k, candidate_ids = op.input("top_k", INT64, [1]), op.input("candidate_ids", INT64, ["targets", "each"])
        logits = branch.Concat(*first.tiles, axis=1)
        top_logits, top_ids = by_target(branch, *branch.node("TopK", [logits, top_k], {"axis": 1}, outputs=2))
        (row_starts,) = by_target(branch, branch.row_offsets(logits))
        candidate_logits = branch.Gather(branch.Reshape(logits, [-1]), branch.Add(row_starts, candidate_ids))
        return [top_ids, *(log_probs_of(branch, own, outputs["log_sum"]) for own in (top_logits, candidate_logits))]

    def log_probs(branch: Ops) -> list[ir.Value]:
        largest, log_sum = first.denominator.largest_logit, first.denominator.log_sum
        log_total = branch.Reshape(branch.Add(largest, log_sum), [-1])
        logits = branch.Concat(*first.tiles, axis=1)
        if first.has_log_softmax:
            return [branch.LogSoftmax(logits, axis=1), log_total]
        return [branch.Sub(branch.Sub(logits, largest), log_sum), log_total]

    def sets(branch: Ops) -> list[ir.Value]:
        token_sets = op.input("token_sets", FLOAT, ["vocabulary", "sets"])
        every_id, _ = log_probs(branch)
        return by_target(branch, branch.Log(branch.MatMul(branch.Exp(every_id), token_sets)))

    builders = {
        Extra.MOMENTS: moments,
        Extra.RANKS: ranks,
        Extra.ALTERNATIVES: alternatives,
        Extra.SETS: sets,
        Extra.LOG_PROBS: log_probs,
    }
    for extra, compute in builders.items():
        if only is None or only.has(extra):
            names = [*extra.value, "log_sum"] if extra is Extra.MOMENTS else extra.value
            outputs |= _behind_switch(op, extra.switch, names, compute) if only is None else _now(op, names, compute)
    for name, value in outputs.items():
        if name != "log_sum":
            dtype, rank = _OUTPUTS[name]
            shape = None if only is None else [None] * rank
            op.graph.outputs.append(describe(value, name, ir.DataType.from_numpy(np.dtype(dtype)), shape))


def argmax(
    op: Ops, best_columns: Sequence[ir.Value], tile_width: int, denominator: tiled_softmax.Denominator
) -> ir.Value:
    """[positions]: the best column of the best tile."""
    best_tile = op.ArgMax(denominator.largest_by_tile, axis=1)  # [positions, 1]
    best_column_by_tile = op.Concat(*best_columns, axis=1)
    best_id = op.Add(op.Mul(best_tile, tile_width), op.take_along_rows(best_column_by_tile, best_tile))
    return op.Reshape(best_id, [-1])


def _moments_of_tile(op: Ops, z: ir.Value) -> list[ir.Value]:
    """The sums of exp(z), exp(z) * z and exp(z) * z * z."""
    z = op.Max(z, _LOWEST_EXPONENT)
    terms = [op.Exp(z)]
    for _ in range(2):
        terms.append(op.Mul(terms[-1], z))
    return [op.reduce("ReduceSum", term, axis=1, keepdims=True) for term in terms]


def _rank(op: Ops, first: FirstPass) -> ir.Value:
    """[targets]"""
    counts = []
    for number, tile in enumerate(first.tiles):
        logits = op.Gather(tile, first.slice_indices)
        is_ahead = op.Greater(logits, first.target_logits)
        if first.tied_target_ids is not None:
            ids = op.Add(op.arange(op.sizes(tile, 1)), number * first.tile_width)
            is_lower = op.Less(op.cast(ids, FLOAT), op.cast(op.unsqueeze(first.tied_target_ids, 1), FLOAT))
            is_ahead = op.Or(is_ahead, op.And(is_lower, op.Not(op.Less(logits, first.target_logits))))
        counts.append([op.reduce("ReduceSum", op.cast(is_ahead, FLOAT), axis=1, keepdims=True)])
    (total,) = _sum_over_tiles(op, counts)
    return op.Add(op.cast(op.Reshape(total, [-1]), INT64), 1)


def _sum_over_tiles(op: Ops, by_tile: Sequence[Sequence[ir.Value]]) -> list[ir.Value]:
    """Each tile gives the same few columns, [n, 1]. They leave it through one node, so that it is finished at once."""
    count = len(by_tile[0])
    joined = op.Concat(*(op.Concat(*columns, axis=1) for columns in by_tile), axis=1)
    totals = op.reduce("ReduceSum", op.Reshape(joined, [0, len(by_tile), count]), axis=1)
    return [op.slice(totals, column, column + 1, axis=1) for column in range(count)]


def _now(op: Ops, names: Sequence[str], compute: Callable[[Ops], Sequence[ir.Value]]) -> Mapping[str, ir.Value]:
    return {name: op.Identity(value) for name, value in zip(names, compute(op), strict=True)}


def _behind_switch(
    op: Ops, switch_name: str, names: Sequence[str], compute: Callable[[Ops], Sequence[ir.Value]]
) -> Mapping[str, ir.Value]:
    """Values that are computed only when the input `switch_name` is true, and are empty otherwise.

    ONNX Runtime runs every node of a graph, whichever outputs are fetched, and a second graph would hold the
    weights a second time. So the optional work stands inside an If.
    """
    wanted, unwanted = op.subgraph(f"{switch_name}/yes"), op.subgraph(f"{switch_name}/no")
    for name, value in zip(names, compute(wanted), strict=True):
        dtype, rank = _OUTPUTS[name]
        empty: np.ndarray = np.zeros((0,) * rank, dtype)
        wanted.output(value, f"{name}/computed", ir.DataType.from_numpy(empty.dtype))
        unwanted.output(unwanted.constant(empty), f"{name}/empty", ir.DataType.from_numpy(empty.dtype))
    switch = op.input(switch_name, BOOL, [])
    results = op.node("If", [switch], {"then_branch": wanted.graph, "else_branch": unwanted.graph}, len(names))
    return dict(zip(names, results, strict=True))
