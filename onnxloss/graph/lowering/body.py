"""The body: a core without its output projection, with the kernels that suit one provider.

Inputs, of which a body has those that it needs (runtime/batch.py gives their meaning):
    input_ids, position_ids    int64 [batch, sequence]
    scored                     int64 [scored]: the positions whose prediction is needed, in the flattened batch
    subtree_ends, depths       int64 [batch, sequence], where attention runs over whole rows
    one_text_a_row             bool [1], on a GPU; see graph/lowering/gpu_attention.py
    attention blocks           where it runs in blocks; see runtime/blocks.py
    embeddings                 which stay on disk; see `EmbeddingTable`

A model that is not causal takes its core's inputs (graph/public/pass_through.py), and those of each `TokenSet`.

Output: `hidden`, the vectors that the output projection reads. It is [batch, sequence, width] for a causal model that
cannot be packed, and [1, scored, width] otherwise.
"""

import functools

import onnx_ir as ir

from onnxloss.graph import attention, cleanup, marks, token_sets
from onnxloss.graph.attention import Attention, Trees
from onnxloss.graph.contract import AttentionLowering, BodySignature, Lowering, Span
from onnxloss.graph.lowering import (
    block_attention,
    embeddings,
    gpu_attention,
    head,
    linear_attention,
    narrow,
    uneven_rows,
)
from onnxloss.graph.ops import INT64, Ops, describe
from onnxloss.graph.precision.fp16 import stay_in_fp16
from onnxloss.graph.precision.int8 import products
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
    if marks.find(core.graph, "Select"):
        token_sets.lower(op)
        scored_only = True

    in_fp16 = manifest.options.precision == "fp16"
    has_flash = in_fp16 and lowering.attention is AttentionLowering.GPU_KERNELS_WITH_FLASH
    masks_lose_the_kernel = has_flash and gpu_attention.masks_lose_the_kernel(core.graph)
    is_marked = bool(marks.find(core.graph, "Attention"))
    has_own_softmax = not is_marked and any(node.op_type == "Softmax" for node in core.graph.all_nodes())
    # Some shortcuts change a sum's last bit, and int8's rounding would carry that into the scores of stored folders.
    # Somebody else's graph keeps its maker's arithmetic.
    keeps_its_bits = manifest.source.attached or products.is_from_before_0_5(core.graph)
    block_spans: list[Span] = []
    if is_marked:
        match lowering.attention:
            case AttentionLowering.BLOCKS:
                block_spans = block_attention.lower(op, fuse_rotations=not keeps_its_bits)
            case AttentionLowering.GPU_KERNELS | AttentionLowering.GPU_KERNELS_WITH_FLASH:
                gpu_attention.lower(op, in_fp16, has_flash)
            case AttentionLowering.WHOLE_ROWS:
                _attend_over_whole_rows(op)
    if lowering.linear_attention and not keeps_its_bits:
        linear_attention.fuse_scans(op)
    if lowering.standard_operators:
        marks.lower_to_standard_operators(op)
    else:
        marks.lower_to_kernels(op)
    if in_fp16 and lowering.stay_in_fp16 and not manifest.source.attached:
        stay_in_fp16.convert(core)
    widest_product = _widest_product(core.graph)
    if lowering.uneven_rows and not keeps_its_bits:
        uneven_rows.split_products(op)
    tables = embeddings.take_as_inputs(op)

    for value in core.graph.outputs:
        value.shape = None
    cleanup.forget_shapes(core.graph)  # those after the last attention have changed
    cleanup.finish(core)
    return BodySignature(block_spans, tables, scored_only, widest_product, has_own_softmax, masks_lose_the_kernel)


def _widest_product(graph: ir.Graph) -> int:
    factors = [value for node in graph if "MatMul" in node.op_type for value in node.inputs if value is not None]
    weights = [value.const_value for value in factors if value.const_value is not None]
    return max((size for weight in weights if len(weight.shape) == 2 for size in weight.shape.numpy()), default=1)


def _attend_over_whole_rows(op: Ops) -> None:
    trees = Trees.add_to(op)

    @functools.cache
    def bias(span: Span) -> ir.Value:
        return op.unsqueeze(attention.to_bias(op, trees.visible(op, trees.columns, span)), 1)

    def lower(op: Ops, node: ir.Node) -> ir.Value:
        layer = Attention.of(node)
        return attention.with_standard_operators(op, layer, bias(layer.span))

    marks.lower(op, "Attention", lower)
