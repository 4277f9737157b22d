"""The body: a core without its output projection, with the kernels that suit one provider.

Inputs, of which a body has those that it needs (runtime/batch.py gives their meaning):
    input_ids, position_ids    int64 [batch, sequence]
    scored                     int64 [scored]: the positions whose prediction is needed, in the flattened batch
    subtree_ends, depths       int64 [batch, sequence], where attention runs over whole rows
    one_text_a_row             bool [1], on a GPU; see graph/lowering/gpu_attention.py
    query_blocks               int64 [blocks, queries]; see graph/lowering/bounded_attention.py
    attention blocks           where it runs in blocks; see runtime/blocks.py
    past state                 for generation and the server; see graph/lowering/past_attention.py
    embeddings                 which stay on disk; see `EmbeddingTable`

A model that is not causal takes its core's inputs, and those of each `TokenSet`.

Output: `hidden`, the vectors that the output projection reads. It is [batch, sequence, width] for a causal model that
cannot be packed, and [1, scored, width] otherwise. In standard operators, its first two axes are one.
"""

import dataclasses
import functools
from dataclasses import dataclass

import onnx_ir as ir

from onnxloss.graph import attention, cleanup, marks, precision, token_sets
from onnxloss.graph.attention import Attention, Trees
from onnxloss.graph.contract import AttentionLowering, BodySignature, Lowering, Span
from onnxloss.graph.lowering import (
    block_attention,
    bounded_attention,
    embeddings,
    gpu_attention,
    head,
    linear_attention,
    narrow,
    past_attention,
    uneven_rows,
)
from onnxloss.graph.lowering.kernels import activations, biased_attention, int8, tree_attention
from onnxloss.graph.ops import END, INT64, Ops, describe, input_of, insert_after
from onnxloss.graph.precision.fp16 import halves, stay_in_fp16
from onnxloss.graph.precision.int8 import products
from onnxloss.graph.projection import Projection
from onnxloss.store.manifest import Manifest

Found = dict[str, object] | None  # what a pass has to say for the `BodySignature`


@dataclass(frozen=True)
class _Body:
    """What each pass is given. It changes `core` in place."""

    core: ir.Model
    op: Ops
    projection: Projection
    manifest: Manifest
    lowering: Lowering
    in_fp16: bool
    keeps_its_bits: bool

    @property
    def takes_own_kernels(self) -> bool:
        return self.lowering.own_kernels and not self.keeps_its_bits


def build(core: ir.Model, projection: Projection, manifest: Manifest, lowering: Lowering) -> BodySignature:
    """Turn `core` into the body, in place."""
    in_fp16 = precision.of(manifest).multiplies_fp16
    body = _Body(core, Ops(core.graph), projection, manifest, lowering, in_fp16, keeps_its_bits(core, manifest))
    signature = BodySignature()
    for run_pass in _PASSES:
        signature = dataclasses.replace(signature, **run_pass(body) or {})  # type: ignore[arg-type]
    return signature


def keeps_its_bits(core: ir.Model, manifest: Manifest) -> bool:
    """Some shortcuts change a sum's last bit, and an older int8 folder's rounding would carry that into its scores.

    Somebody else's graph keeps its maker's arithmetic.
    """
    return manifest.source.attached or products.divides_by_scales_apart(core.graph)


def _fuse_unmarked_attention(body: _Body) -> None:
    if body.takes_own_kernels:
        biased_attention.fuse(body.op)


def _fuse_int8(body: _Body) -> None:
    if body.takes_own_kernels and precision.of(body.manifest).multiplies_int8:
        int8.fuse(body.op)


def _fuse_activations(body: _Body) -> None:
    if body.takes_own_kernels:
        activations.fuse(body.op, body.core)


def _cut_off_the_head(body: _Body) -> None:
    body.core.graph.outputs.pop().name = None
    for name, (value, dtype) in head.body_outputs(body.projection).items():
        body.core.graph.outputs.append(describe(value, name, dtype))


def _skip_unscored_positions(body: _Body) -> Found:
    """Packing, once proved, shows that tokens meet only in attention, so nothing after the last needs them."""
    if not body.manifest.capabilities.packed:
        return None
    last_attention = marks.find(body.core.graph, "Attention")[-1]
    narrow.narrow_after(body.op, last_attention.outputs[0], body.op.input("scored", INT64, ["scored"]))
    return {"scored_only": True}


def _select_token_sets(body: _Body) -> Found:
    if not marks.find(body.core.graph, "Select"):
        return None
    token_sets.lower(body.op)
    return {"scored_only": True}


def _lower_attention(body: _Body) -> Found:
    graph, kind = body.core.graph, body.lowering.attention
    if not marks.find(graph, "Attention"):
        operators = {node.op_type for node in graph.all_nodes()}
        has_kernel = any("Attention" in operator for operator in operators)
        return {"has_own_softmax": "Softmax" in operators, "has_own_attention_kernel": has_kernel}
    if body.takes_own_kernels:
        return {"past": tree_attention.lower(body.op, body.lowering.with_past)}
    if body.lowering.with_past:
        on_cpu = kind is AttentionLowering.BLOCKS
        past, heads = past_attention.lower(body.op, fuse_rotations=on_cpu and not body.keeps_its_bits)
        return {"past": past, "heads_on_past": heads}
    if kind is AttentionLowering.BLOCKS:
        return {"block_spans": block_attention.lower(body.op, fuse_rotations=not body.keeps_its_bits)}
    if kind is AttentionLowering.WHOLE_ROWS:
        _attend_over_whole_rows(body.op)
        return None
    if kind is AttentionLowering.BOUNDED:
        return {"bounded_heads": bounded_attention.lower(body.op)}
    factors = (value for node in marks.find(graph, "Attention") for value in node.inputs[:3] if value is not None)
    in_fp16 = body.in_fp16 and not any(map(halves.feeds_on_fp32_product, factors))
    has_flash = in_fp16 and kind is AttentionLowering.GPU_KERNELS_WITH_FLASH
    masks_lose_the_kernel = has_flash and gpu_attention.masks_lose_the_kernel(graph)
    gpu_attention.lower(body.op, in_fp16, has_flash)
    return {"masks_lose_the_kernel": masks_lose_the_kernel, "has_causal_kernel": True}


def _fuse_recurrences(body: _Body) -> None:
    if body.lowering.linear_attention and not body.keeps_its_bits:
        linear_attention.fuse_scans(body.op)


def _lower_other_marks(body: _Body) -> None:
    (marks.lower_to_standard_operators if body.lowering.standard_operators else marks.lower_to_kernels)(body.op)


def _stay_in_fp16(body: _Body) -> None:
    if body.in_fp16 and body.lowering.stay_in_fp16 and not body.manifest.source.attached:
        stay_in_fp16.convert(body.core)


def _measure_products(body: _Body) -> Found:
    sizes = [1]
    for node in cleanup.finish(body.core).graph:  # without the head
        if "MatMul" in node.op_type:
            sizes += [node.attributes.get_int(size, 1) or 1 for size in ("K", "N")]  # of a packed weight
            sizes += _matrix_shape(input_of(node, 1))
    return {"widest_product": max(sizes)}


def _matrix_shape(factor: ir.Value) -> list[int]:
    """Empty if it is no weight."""
    while (source := factor.producer()) is not None and source.op_type in ("Cast", "Transpose", "DequantizeLinear"):
        factor = input_of(source, 0)
    if source is not None and source.op_type == "Reshape":  # as when it is unpacked from codes
        shape = ir.convenience.get_const_tensor(input_of(source, 1))
        return shape.numpy().tolist() if shape is not None and shape.size == 2 and shape.numpy().min() > 0 else []
    data = factor.const_value
    return list(data.shape.numpy()) if data is not None and len(data.shape) == 2 else []


def _split_even_rows(body: _Body) -> None:
    if body.lowering.uneven_rows and not body.keeps_its_bits:
        uneven_rows.split_products(body.op)


def _leave_embeddings_on_disk(body: _Body) -> Found:
    return {"embedding_tables": embeddings.take_as_inputs(body.op)}


def _flatten_hidden_states(body: _Body) -> None:
    """A head in standard operators takes a matrix, and the states may go there without leaving the device."""
    if body.lowering.standard_operators:
        op, hidden = body.op, body.core.graph.outputs[0]
        insert_after(hidden, lambda states: op.Reshape(states, op.join([-1], op.slice(op.Shape(states), -1, END, 0))))


def _tidy(body: _Body) -> None:
    for value in body.core.graph.outputs:
        value.shape = None
    cleanup.forget_shapes(body.core.graph)  # those after the last attention have changed
    cleanup.finish(body.core)


_PASSES = (
    _cut_off_the_head,
    _skip_unscored_positions,  # while attention is still a marked node
    _fuse_unmarked_attention,
    _select_token_sets,
    _lower_attention,
    _fuse_recurrences,
    _fuse_int8,  # while norms and activations are still marked nodes
    _fuse_activations,
    _lower_other_marks,
    _stay_in_fp16,  # once every node is one that ONNX Runtime has
    _measure_products,  # before any is split
    _split_even_rows,
    _leave_embeddings_on_disk,
    _flatten_hidden_states,
    _tidy,
)


def _attend_over_whole_rows(op: Ops) -> None:
    trees = Trees.add_to(op)

    @functools.cache
    def bias(span: Span) -> ir.Value:
        return op.unsqueeze(attention.to_bias(op, trees.visible(op, trees.columns, span)), 1)

    def lower(op: Ops, node: ir.Node) -> ir.Value:
        layer = Attention.of(node)
        return attention.with_standard_operators(op, layer, bias(layer.span))

    marks.lower(op, "Attention", lower)
