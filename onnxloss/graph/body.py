"""The body: a core without its output projection, with the kernels that suit one provider.

Inputs, of which a body has those that it needs (runtime/batch.py gives their meaning):
    input_ids, position_ids    int64 [batch, sequence]
    scored                     int64 [scored]: the positions whose prediction is needed, in the flattened batch
    subtree_ends, depths       int64 [batch, sequence], where attention runs over whole rows
    attention blocks           where it runs in blocks; see runtime/blocks.py
    embeddings                 where they stay on disk; see `EmbeddingTable`

Output: `hidden`, the vectors that the output projection reads. It is [1, scored, width] for a model that can
be packed, and [batch, sequence, width] otherwise.
"""

import functools

import onnx_ir as ir

from onnxloss.graph import attention, cleanup, embeddings, head, marks, narrow
from onnxloss.graph.attention import Attention, BlockInputs
from onnxloss.graph.contract import AttentionLowering, BodySignature, Lowering, Span
from onnxloss.graph.ops import BATCH_SEQUENCE, INT64, Ops, describe
from onnxloss.graph.projection import Projection
from onnxloss.store.manifest import Manifest


def build(core: ir.Model, projection: Projection, manifest: Manifest, lowering: Lowering) -> BodySignature:
    """Turn `core` into the body, in place."""
    op = Ops(core.graph)
    core.graph.outputs.pop().name = None
    for name, (value, dtype) in head.body_outputs(projection).items():
        core.graph.outputs.append(describe(value, name, dtype))

    # Packing was proved at export. It shows that tokens meet only in attention, so that everything after the
    # last attention can skip the positions that are not scored.
    scored_only = manifest.capabilities.packed
    if scored_only:
        last_attention = marks.find(core.graph, "Attention")[-1]
        narrow.narrow_after(op, last_attention.outputs[0], op.input("scored", INT64, ["scored"]))

    block_spans: list[Span] = []
    if lowering.attention is AttentionLowering.MASKED_KERNEL:
        _attend_with_masked_kernel(op, in_fp16=manifest.options.precision == "fp16")
    else:
        block_spans = _attend_in_blocks(op, use_kernel=lowering.attention is AttentionLowering.BLOCKS)
    marks.lower_to_kernels(op)
    tables = embeddings.take_as_inputs(op) if lowering.embeddings_on_disk else []

    for value in core.graph.outputs:
        value.shape = None
    cleanup.forget_shapes(core.graph)  # those after the last attention have changed
    cleanup.finish(core)
    return BodySignature(block_spans, tables, scored_only)


def _attend_in_blocks(op: Ops, use_kernel: bool) -> list[Span]:
    """Returns the spans whose blocks the body now takes. Layers with one span share their blocks."""
    inputs: dict[Span, BlockInputs] = {}

    def lower(op: Ops, node: ir.Node) -> ir.Value:
        layer = Attention.of(node)
        if layer.span not in inputs:
            inputs[layer.span] = BlockInputs.add_to(op.graph, layer.span)
        return attention.in_blocks(op, layer, inputs[layer.span], use_kernel)

    marks.lower(op, "Attention", lower)
    return list(inputs)


def _attend_with_masked_kernel(op: Ops, in_fp16: bool) -> None:
    """The mask is built on the device: query i sees key j when j <= i < subtree_ends[j]."""
    if not marks.find(op.graph, "Attention"):
        return
    subtree_ends = op.input("subtree_ends", INT64, BATCH_SEQUENCE)
    depths = op.input("depths", INT64, BATCH_SEQUENCE)
    columns = op.arange(op.sizes(subtree_ends, 1))
    before_end = op.Less(op.unsqueeze(columns, 0, 2), op.unsqueeze(subtree_ends, 1))
    visible = op.And(attention.causal_mask(op, columns, columns), before_end)

    @functools.cache
    def bias(span: Span) -> ir.Value:
        return attention.mask_to_bias(op, visible, span, depths, depths)

    def lower(op: Ops, node: ir.Node) -> ir.Value:
        layer = Attention.of(node)
        return attention.with_masked_kernel(op, layer, bias(layer.span), in_fp16)

    marks.lower(op, "Attention", lower)
