"""Cut a core into the two graphs that the runner runs: the body and the head. No product's weight is in both."""

import dataclasses
import pkgutil
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from onnxloss.graph import cleanup, foreign, precision, projection
from onnxloss.graph.contract import BodySignature, Halves, Lowering, Reduction
from onnxloss.graph.lowering import body, finite_top_k, head, logic_in_floats
from onnxloss.graph.lowering.kernels import int8
from onnxloss.graph.ops import HALF, Ops
from onnxloss.graph.precision import just_in_time
from onnxloss.graph.precision.fp16 import simulation, wide
from onnxloss.store.manifest import MANIFEST_FILE, Manifest, damaged


@dataclass(frozen=True)
class Split:
    body: ir.Model
    heads: dict[str, ir.Model]  # by the name of a `Reduction`. One that has none of its own runs in that of LOSS.
    signature: BodySignature


def split(core: ir.Model, manifest: Manifest, lowering: Lowering) -> Split:
    """This uses up `core`, which becomes the body."""
    _without_own_cache(core)
    vocab_size = manifest.model.vocab_size
    _check_vocab_size(core.graph.outputs[0], vocab_size)
    to_standard_operators = precision.of(manifest).to_standard_operators
    if lowering.portable_weights and to_standard_operators and not manifest.source.attached:
        pkgutil.resolve_name(to_standard_operators)(core.graph)
        cleanup.finish(core)
    found = projection.find(core.graph, manifest.source.attached)
    if lowering.own_kernels and not manifest.source.attached and body.keeps_its_bits(core, manifest):
        lowering = dataclasses.replace(lowering, own_kernels=False)
    reductions = list(Reduction) if lowering.standard_operators else [None]
    heads = {(only or Reduction.LOSS).name: head.build(core, found, vocab_size, lowering, only) for only in reductions}
    if lowering.own_kernels and precision.of(manifest).multiplies_int8 and not manifest.source.attached:
        for model in heads.values():
            int8.fuse(Ops(model.graph))
            cleanup.finish(model)
    shares_head_weight = _has_shared_matrix(heads[Reduction.LOSS.name], core)
    signature = body.build(core, found, manifest, lowering)
    if not manifest.source.attached:  # which keeps its maker's arithmetic
        _compute_halves(core, list(heads.values()), lowering)
    stored = precision.of(manifest)
    widens_halves = stored.multiplies_fp16 and lowering.widens_in_each_run and not manifest.source.attached
    if widens_halves or (stored.widens_weights and lowering.has_bf16):
        for model in (core, *heads.values()):
            just_in_time.convert(model)
    if lowering.portable_weights:
        for model in (*heads.values(), *([] if manifest.source.attached else [core])):
            finite_top_k.convert(model)
    if lowering.logic_in_floats:
        for model in (core, *heads.values()):
            logic_in_floats.convert(model)
    has_fp16_logits = isinstance(found, projection.TiledMatrix) and found.hidden_type == HALF
    signature = dataclasses.replace(
        signature,
        shares_head_weight=shares_head_weight,
        own_kernels=lowering.own_kernels,
        has_fp16_logits=has_fp16_logits,
    )
    return Split(core, heads, signature)


def head_alone(core: ir.Model, manifest: Manifest, lowering: Lowering, only: Reduction) -> ir.Model:
    """For a CPU. This uses up `core`."""
    _without_own_cache(core)
    model = head.build(
        core, projection.find(core.graph, manifest.source.attached), manifest.model.vocab_size, lowering, only
    )
    if precision.of(manifest).widens_weights:
        just_in_time.convert(model)
    return model


def _without_own_cache(core: ir.Model) -> None:
    if len(core.graph.outputs) > 1:
        foreign.feed_other_inputs(core, attention_sizes={})


def _compute_halves(body: ir.Model, heads: list[ir.Model], lowering: Lowering) -> None:
    widened = {Halves.AS_STORED: [], Halves.WIDE_LOGITS: heads, Halves.WIDE_PRODUCTS: [body, *heads]}[lowering.halves]
    for model in widened:
        wide.widen(Ops(model.graph), wide.fp16_products(model.graph))
        wide.skip_rounding(model.graph)
        cleanup.finish(model)
    if lowering.simulates_fp16:
        simulation.convert(body)
        cleanup.finish(body)


def _has_shared_matrix(head: ir.Model, core: ir.Model) -> bool:
    """Whether the head has a copy of a matrix that several of the core's nodes read."""
    originals = (value for name, value in core.graph.initializers.items() if name in head.graph.initializers)
    return any(len(value.shape or ()) == 2 and len(value.consumers()) > 1 for value in originals)


def _check_vocab_size(logits: ir.Value, vocab_size: int) -> None:
    width = logits.shape[-1] if logits.shape else None
    if isinstance(width, int) and width != vocab_size:
        raise damaged(Path(MANIFEST_FILE), f"it gives a vocabulary of {vocab_size}, and the graph {width}")
