"""All that the head gives besides the loss. It reads a slice's tiles again, knowing each position's largest logit.

With a temperature T, let z = (logit - largest logit) / T, and let E[x] = sum(exp(z) * x) / sum(exp(z)). Then

    log p    = z - log_sum,    where log_sum = log(sum(exp(z)))
    entropy  = log_sum - E[z]
    variance = E[z * z] - E[z] ^ 2,    which is that of log p

graph/lowering/head.py lists the inputs and the outputs.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from onnxloss.graph.contract import Extra, Lowering, Reduction
from onnxloss.graph.lowering.tile_reductions import Reductions
from onnxloss.graph.ops import BOOL, FLOAT, INT64, Ops, describe

# The type and the rank of each output.
_OUTPUTS: dict[str, tuple[type, int]] = {
    **dict.fromkeys(("log_prob", "entropy", "variance", "log_total"), (np.float32, 1)),
    **dict.fromkeys(("rank", "argmax"), (np.int64, 1)),
    **dict.fromkeys(("top_log_probs", "candidate_log_probs", "set_log_probs", "log_probs"), (np.float32, 2)),
    "log_sum": (np.float32, 2),
    "top_ids": (np.int64, 2),
}


def add_outputs(op: Ops, reductions: Reductions, lowering: Lowering, only: Reduction | None) -> None:
    """Those of `only`. Without it, each `Extra` stands behind its switch."""
    inverse_temperature = op.input("inverse_temperature", FLOAT, [])
    first = reductions.first
    outputs: dict[str, ir.Value] = {}

    def by_target(branch: Ops, *by_position: ir.Value) -> list[ir.Value]:
        return [branch.Gather(values, first.slice_indices) for values in by_position]

    def log_probs_of(branch: Ops, logits: ir.Value, log_sum: ir.Value) -> ir.Value:
        """`logits` is [targets, any], and `log_sum` [positions, 1]."""
        largest, own_log_sum = by_target(branch, first.denominator.largest_logit, log_sum)
        return branch.Sub(branch.Mul(branch.Sub(logits, largest), inverse_temperature), own_log_sum)

    def moments(branch: Ops) -> list[ir.Value]:
        sums = reductions.moments(branch, inverse_temperature)
        total, of_z, of_square = (branch.slice(sums, power, power + 1, axis=1) for power in range(3))
        log_sum, mean = branch.Log(total), branch.Div(of_z, total)
        variance = branch.Max(branch.Sub(branch.Div(of_square, total), branch.Mul(mean, mean)), 0.0)
        columns = [log_probs_of(branch, first.target_logits, log_sum)]
        columns += by_target(branch, branch.Sub(log_sum, mean), variance)
        return [*(branch.Reshape(column, [-1]) for column in columns), log_sum]

    def ranks(branch: Ops) -> list[ir.Value]:
        return [reductions.ranks(branch), *by_target(branch, reductions.best_ids(branch))]

    def alternatives(branch: Ops) -> list[ir.Value]:
        top_k, candidate_ids = op.input("top_k", INT64, [1]), op.input("candidate_ids", INT64, ["targets", "each"])
        top_logits, top_ids, candidate_logits = reductions.top_and_picked(branch, top_k, candidate_ids)
        top_logits, top_ids = by_target(branch, top_logits, top_ids)
        return [top_ids, *(log_probs_of(branch, own, outputs["log_sum"]) for own in (top_logits, candidate_logits))]

    def log_probs(branch: Ops) -> list[ir.Value]:
        largest, log_sum = first.denominator.largest_logit, first.denominator.log_sum
        log_total = branch.Reshape(branch.Add(largest, log_sum), [-1])
        logits = branch.Concat(*first.tiles, axis=1)
        if lowering.has_log_softmax:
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
