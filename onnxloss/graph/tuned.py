"""Turn a core into the runner's graph for one provider.

Inputs: `input_ids` and perhaps `position_ids` [batch, sequence]; `rows` [scored], which indexes the flattened
batch; `pairs` [pairs, 2], each an index into `rows` and a target; and what attention needs, which is a plan
of blocks on a CPU and `ends` on a GPU. Outputs: those of a `Want`, one value for each pair, but
`log_probs` for each of `rows`.
"""

import functools
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnxloss.graph import attention, files, foreign, head, marks, select, tables
from onnxloss.graph.attention import Attention
from onnxloss.graph.names import Span, Want
from onnxloss.graph.ops import BOOL, FLOAT, INT64, Ops, input_of
from onnxloss.store.manifest import MANIFEST, Manifest, damaged


def build(core: ir.Model, manifest: Manifest, provider: str, want: Want) -> ir.Model:
    """Edits `core` in place. `provider` is cpu, cuda, or portable: the CPU's, with no attention kernel."""
    if len(core.graph.outputs) > 1:  # traced with its own cache
        foreign.close(core, {})
    op = Ops(core.graph)
    logits = core.graph.outputs.pop()
    width = logits.shape[-1] if logits.shape else None
    if isinstance(width, int) and width != manifest.model.vocab_size:
        raise damaged(Path(MANIFEST), f"it gives a vocabulary of {manifest.model.vocab_size}, and the graph {width}")
    rows = op.input("rows", INT64, ["scored"])
    pairs = op.input("pairs", INT64, ["pairs", 2])
    tiles = _logit_tiles(op, logits, rows, manifest)
    if provider == "cuda":
        _lower_for_gpu(op, half=manifest.options.precision == "fp16")
    else:
        _lower_for_cpu(op, kernel=provider != "portable")
        tables.read_on_demand(op)
    marks.to_fused(op)
    _score(op, tiles, pairs, manifest.model.vocab_size, want)
    files.forget_shapes(core.graph)  # those after the cut have changed
    return files.finish(core)


def _logit_tiles(op: Ops, logits: ir.Value, rows: ir.Value, manifest: Manifest) -> list[ir.Value]:
    """Float32 logits of the scored positions: [scored, TILE] each, or one of the whole vocabulary."""
    narrowed = manifest.capabilities.packed
    if narrowed:  # packing proves that tokens meet only in attention
        select.narrow_after(op, marks.find(op.graph, "Attention")[-1].outputs[0], rows)

    def scored(x: ir.Value) -> ir.Value:
        flat = op.Flatten(x, axis=2 if x.shape is None else len(x.shape) - 1)
        return flat if narrowed else op.Gather(flat, rows)

    if manifest.source.attached:
        return [op.cast(_attached_logits(op, logits, rows, manifest), FLOAT)]
    if (hidden := head.quantised_hidden(op.graph)) is not None:
        if not narrowed:
            select.narrow_after(op, hidden, rows)
        return head.quantised_tiles(op, logits)
    if (found := head.find(logits)) is None:
        return [op.cast(scored(logits), FLOAT)]
    return head.tiles(op, found, scored(found.hidden))


def _attached_logits(op: Ops, logits: ir.Value, rows: ir.Value, manifest: Manifest) -> ir.Value:
    """Somebody else's head keeps its own node. Gathering first would change activation scales."""
    matmul = head.strip_tail(logits)[0].producer()
    if manifest.capabilities.one_row or matmul is None or matmul.op_type not in ("MatMul", "MatMulNBits"):
        return op.Gather(op.rows(logits), rows)
    matmul.replace_input_with(0, select.gather(op, input_of(matmul, 0), rows))
    return op.rows(logits)


def _lower_for_cpu(op: Ops, kernel: bool) -> None:
    @functools.cache
    def plan(span: Span) -> dict[str, ir.Value]:
        parts = {
            part: ir.Value(name=span.input_name(part), type=ir.SequenceType(ir.TensorType(dtype)))
            for part, dtype in (("queries", INT64), ("keys", INT64), ("bias", FLOAT))
        }
        op.graph.inputs.extend(parts.values())
        return parts

    marks.lower(
        op, "Attention", lambda op, node: attention.in_blocks(op, a := Attention.of(node), plan(a.span), kernel)
    )


def _lower_for_gpu(op: Ops, half: bool) -> None:
    if not marks.find(op.graph, "Attention"):
        return
    ends, places = (op.input(name, INT64, ["batch", "sequence"]) for name in ("ends", "places"))
    columns = op.arange(op.dims(ends, 1))
    inside = op.Less(op.unsqueeze(columns, 0, 2), op.unsqueeze(ends, 1))
    visible = op.And(attention.causal(op, columns, columns), inside)
    bias = functools.cache(lambda span: attention.bias(op, visible, span, places, places))
    marks.lower(
        op, "Attention", lambda op, node: attention.masked_kernel(op, a := Attention.of(node), bias(a.span), half)
    )


def _score(op: Ops, tiles: list[ir.Value], pairs: ir.Value, vocab_size: int, want: Want) -> None:
    row, target = op.Gather(pairs, 0, axis=1), op.Gather(pairs, 1, axis=1)
    if want is not Want.LOSS and len(tiles) > 1:
        tiles = [op.Concat(*tiles, axis=1)]
    size = head.TILE if len(tiles) > 1 else vocab_size
    which = op.Div(target, size)
    column = op.Sub(target, op.Mul(which, size))

    # Each tile shrinks to three numbers a pair. They meet in one node, so that ONNX Runtime, which runs depth
    # first, finishes a tile before it begins the next, and the whole of the logits never exists.
    # ReduceLogSumExp is scalar on a CPU; the largest log-softmax value gives the same sum from a vector kernel.
    summaries = []
    for index, tile in enumerate(tiles):
        width = min(size, vocab_size - index * size)
        inside = column if width == size else op.Where(op.Less(column, width), column, 0)
        log_probs = op.LogSoftmax(tile, axis=1)
        largest = (op.Gather(op.reduce("ReduceMax", x, 1, keep=True), row) for x in (tile, log_probs))
        pick = op.Gather(op.Reshape(tile, [-1]), op.unsqueeze(op.Add(op.Mul(row, width), inside), 1))
        summaries.append(op.Concat(*largest, pick, axis=1))
    by_tile = op.Reshape(op.Concat(*summaries, axis=1), [0, len(tiles), 3])
    top, top_share, picks = (op.Gather(by_tile, part, axis=2) for part in range(3))
    best = op.reduce("ReduceMax", top, 1, keep=True)
    total = op.reduce("ReduceSum", op.Exp(op.Sub(op.Sub(top, best), top_share)), 1)
    picked = op.take(picks, op.unsqueeze(which, 1))
    behind = op.Reshape(op.Sub(best, picked), [-1])
    op.output(op.Add(behind, op.Log(total)), "loss", FLOAT, ["pairs"])
    op.output(op.Not(op.Greater(behind, 0.0)), "greedy", BOOL, ["pairs"])

    if want is Want.LOG_PROBS:
        op.output(log_probs, "log_probs", FLOAT, ["scored", vocab_size])
    if want is Want.DETAIL:
        ahead = op.reduce("ReduceSum", op.cast(op.Greater(op.Gather(tiles[0], row), picked), FLOAT), 1)
        terms = op.Mul(op.Exp(log_probs), op.Max(log_probs, np.finfo(np.float32).min))
        op.output(op.Add(op.cast(ahead, INT64), 1), "rank", INT64, ["pairs"])
        op.output(op.Gather(op.Neg(op.reduce("ReduceSum", terms, 1)), row), "entropy", FLOAT, ["pairs"])
        op.output(op.Gather(op.ArgMax(tiles[0], axis=1, keepdims=0), row), "argmax", INT64, ["pairs"])
