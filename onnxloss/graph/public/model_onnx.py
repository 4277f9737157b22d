"""Turn a core into model.onnx: masks and labels in, the loss out.

Without past state, each row's real tokens move to its front before the model, and back after it. A causal
model cannot see padding on its right, so every architecture gives the result of the row alone, whatever
it would have made of a mask. With past state the columns cannot move, and attention takes the mask.
graph/public/pass_through.py feeds the models that are not causal.
"""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from onnxloss.graph import attention, cleanup, marks, precision, projection, token_sets
from onnxloss.graph.attention import Attention
from onnxloss.graph.contract import Span
from onnxloss.graph.lowering import narrow
from onnxloss.graph.ops import BATCH_SEQUENCE, FLOAT, INT64, Ops, describe, replace
from onnxloss.graph.precision import just_in_time
from onnxloss.graph.public import long_attention, pass_through
from onnxloss.graph.public.heads import Heads
from onnxloss.graph.public.loss import CrossEntropy, FedTokens, LossOptions, add_loss
from onnxloss.options.exporting import ExportOptions
from onnxloss.store.manifest import Manifest
from onnxloss.version import VERSION

_FIRST_OPSET_WITH_ATTENTION = 23

CoreInputs = dict[str, ir.Value]  # by name. They are no longer inputs, and model.onnx must compute them.
Feed = Callable[[Ops, CoreInputs, Manifest], ir.Value]  # adds the inputs, passes them on, and returns the labels


@dataclass(frozen=True)
class Inputs:
    """What model.onnx feeds a causal core from, as int64 and bool [batch, sequence]."""

    ids: ir.Value
    is_real: ir.Value  # the attention mask; with past state it is [batch, past + sequence]
    position_ids: ir.Value | None = None


def build(
    core: ir.Model,
    manifest: Manifest,
    for_gradients: bool = False,
    feed: Feed | None = None,
    label_axis: str = "sequence",
) -> ir.Model:
    """`core` is left as it was. A graph `for_gradients` takes its softmax whole, as the backward pass needs it.

    A task that is not causal has its own `feed`.
    """
    options, vocab_size = manifest.options, manifest.model.vocab_size
    model = copy_of(core)
    graph = model.graph
    op = Ops(graph)
    found = projection.find(graph, manifest.source.attached)
    scored_input = _narrow_the_last_steps(op) if options.long and manifest.capabilities.packed else None
    core_inputs, (logits, *presents) = cut_loose(graph)

    loss_options, places = LossOptions(options.shift), None
    if feed is not None:
        labels, fed = feed(op, core_inputs, manifest), None
        loss_options = LossOptions(shift=False, column_axis=label_axis)
    else:
        inputs, labels = _add_inputs(op, options)
        if options.with_past:
            is_real, added_presents = _feed_with_past(op, core_inputs, inputs)
            presents += added_presents
        else:
            is_real, places = inputs.is_real, feed_causal(op, core_inputs, inputs, manifest, for_gradients)
        fed = FedTokens(inputs.ids, is_real)
        if inputs.position_ids is not None and "position_ids" in core_inputs:
            # Gather would count a negative position from the end of its table. An invalid label makes the loss NaN.
            labels = op.Where(op.And(is_real, op.Less(inputs.position_ids, 0)), -1, labels)

    heads = Heads(op, found, vocab_size, places)
    losses_of: CrossEntropy
    if options.long:
        losses_of = functools.partial(heads.in_a_loop, scored_input)
    elif heads.has_tiles and not options.logits and not for_gradients:
        losses_of = heads.in_tiles
    else:
        logits = heads.logits(logits)
        losses_of = heads.with_logits(logits, for_gradients)
    add_loss(op, losses_of, op.constant(vocab_size), labels, loss_options, fed)

    if options.logits:
        op.output(op.cast(logits, FLOAT), "logits", FLOAT, ["batch", loss_options.column_axis, vocab_size])
    graph.outputs.extend(presents)
    return finish(model, manifest)


def copy_of(core: ir.Model) -> ir.Model:
    """The first step, for every task."""
    model = core.clone()
    model.producer_name, model.producer_version = "onnxloss", VERSION
    token_sets.leave_out(model.graph)
    return model


def cut_loose(graph: ir.Graph) -> tuple[CoreInputs, list[ir.Value]]:
    """Take away a core's inputs and outputs, and return them. The logits come first."""
    core_inputs, outputs = {str(value.name): value for value in graph.inputs}, list(graph.outputs)
    graph.inputs.clear()
    graph.outputs.clear()
    outputs[0].name = None
    return core_inputs, outputs


def feed_causal(op: Ops, core_inputs: CoreInputs, inputs: Inputs, manifest: Manifest, for_gradients: bool) -> ir.Value:
    """Returns where each token is in the core's flattened batch."""
    places = _feed_without_past(op, core_inputs, inputs, manifest)
    if manifest.options.long:
        marks.lower(op, "Attention", long_attention.lower)
    else:
        _lower_causal_attention(op, op.arange(op.sizes(inputs.ids, 1)), for_gradients)
    return places


def finish(model: ir.Model, manifest: Manifest) -> ir.Model:
    marks.lower_to_standard_operators(Ops(model.graph))
    if precision.of(manifest).widens_weights:
        just_in_time.convert(model)
    return cleanup.finish(model)


def _narrow_the_last_steps(op: Ops) -> ir.Value:
    """In a model that can be packed, tokens meet only in attention. Returns the input that says which are scored."""
    scored = op.input("scored", INT64, ["scored"])
    narrow.narrow_after(op, marks.find(op.graph, "Attention")[-1].outputs[0], scored)
    cleanup.forget_shapes(op.graph)
    return scored


def _add_inputs(op: Ops, options: ExportOptions) -> tuple[Inputs, ir.Value]:
    """Also returns the labels."""

    def add(name: str, shape: list[str]) -> ir.Value:
        return pass_through.integer_input(op, name, options, shape)

    ids = add("input_ids", BATCH_SEQUENCE)
    mask = add("attention_mask", ["batch", "total_sequence"] if options.with_past else BATCH_SEQUENCE)
    is_real = op.Not(op.Equal(mask, 0))
    labels = add("labels", BATCH_SEQUENCE)
    position_ids = add("position_ids", BATCH_SEQUENCE) if options.position_ids else None
    return Inputs(ids, is_real, position_ids), labels


def _feed_without_past(op: Ops, core_inputs: CoreInputs, inputs: Inputs, manifest: Manifest) -> ir.Value:
    """Feed the core each row with its real tokens first. Returns where each token is in the flattened batch."""
    columns = op.arange(op.sizes(inputs.ids, 1))
    old_columns, new_columns = _real_tokens_first(op, inputs.is_real, columns)
    # A real token's new column is the number of real tokens before it, which is its position.
    position_ids = new_columns if inputs.position_ids is None else inputs.position_ids
    position_ids = op.Where(inputs.is_real, position_ids, 0)
    if manifest.capabilities.one_row:  # even padding on the right would change its activation scales
        cleanup.forget_shapes(op.graph)  # inside, "sequence" is now shorter than the input's
        lengths = op.reduce("ReduceSum", op.cast(inputs.is_real, FLOAT), axis=1)
        longest = op.cast(op.Max(op.reduce("ReduceMax", lengths, axis=0, keepdims=True), 1.0), INT64)
        old_columns = op.Slice(old_columns, [0], longest, [1])
        new_columns = op.Where(inputs.is_real, new_columns, 0)
    ids = op.Where(inputs.is_real, inputs.ids, 0)
    core_inputs["input_ids"].replace_all_uses_with(op.take_along_rows(ids, old_columns))
    if "position_ids" in core_inputs:
        core_inputs["position_ids"].replace_all_uses_with(op.take_along_rows(position_ids, old_columns))
    return op.Add(new_columns, op.row_offsets(old_columns))


def _real_tokens_first(op: Ops, is_real: ir.Value, columns: ir.Value) -> tuple[ir.Value, ir.Value]:
    """A stable sort of each row, as two int64 [batch, sequence] that undo one another.

    The first gives the old column of each sorted token, and the second the new column of each original token.
    """
    width = op.Shape(columns)

    def descending_order(keys: ir.Value) -> ir.Value:
        _, indices = op.node("TopK", [keys, width], {"axis": 1}, outputs=2)
        return indices

    # Real tokens get width - column and padding gets -column, so no two keys are equal.
    keys = op.Sub(op.Mul(op.cast(is_real, FLOAT), op.cast(width, FLOAT)), op.cast(columns, FLOAT))
    old_columns = descending_order(keys)
    new_columns = descending_order(op.Neg(op.cast(old_columns, FLOAT)))
    return old_columns, new_columns


def _lower_causal_attention(op: Ops, columns: ir.Value, for_gradients: bool) -> None:
    @functools.cache
    def bias(span: Span) -> ir.Value:
        depths = op.unsqueeze(columns, 0)
        return attention.mask_to_bias(op, attention.causal_mask(op, columns, columns), span, depths, depths)

    def lower(op: Ops, node: ir.Node) -> ir.Value:
        layer = Attention.of(node)
        if not _has_operator(op, layer):
            attend = attention.with_standard_operators if for_gradients else attention.in_groups_of_heads
            return attend(op, layer, bias(layer.span))
        return _attention_operator(op, layer, None if layer.span == Span() else bias(layer.span))

    marks.lower(op, "Attention", lower)


def _has_operator(op: Ops, layer: Attention) -> bool:
    """Whether ONNX's own Attention can compute this layer. It knows no sinks."""
    return op.opset >= _FIRST_OPSET_WITH_ATTENTION and layer.sinks is None


def _attention_operator(op: Ops, layer: Attention, bias: ir.Value | None) -> ir.Value:
    """With no bias, it is plainly causal."""
    attributes = {"scale": layer.scale, "softcap": layer.softcap, "is_causal": int(bias is None)}
    result = op.Attention(layer.query, layer.key, layer.value, bias, **attributes)
    return op.Transpose(result, perm=attention.SWAP_HEADS_AND_SEQUENCE)


def _feed_with_past(op: Ops, core_inputs: CoreInputs, inputs: Inputs) -> tuple[ir.Value, list[ir.Value]]:
    """Returns which of this call's tokens are real, and the `present` outputs that the core does not have yet."""
    mask = op.cast(inputs.is_real, INT64)
    total_length = op.sizes(mask, 1)
    past_length = op.Sub(total_length, op.sizes(inputs.ids, 1))

    def without_past(x: ir.Value, axis: int = 1) -> ir.Value:
        return op.Slice(x, past_length, total_length, [axis])

    depths = op.Mul(op.Sub(op.CumSum(mask, 1), 1), mask)  # real tokens before each one; 0 for padding
    is_real = without_past(inputs.is_real)
    core_inputs["input_ids"].replace_all_uses_with(op.Where(is_real, inputs.ids, 0))
    if "position_ids" in core_inputs:
        position_ids = without_past(depths) if inputs.position_ids is None else inputs.position_ids
        core_inputs["position_ids"].replace_all_uses_with(op.Where(is_real, position_ids, 0))

    traced_with_own_cache = "attention_mask" in core_inputs
    if traced_with_own_cache:
        core_inputs["attention_mask"].replace_all_uses_with(mask)
        op.graph.inputs.extend(value for name, value in core_inputs.items() if name.startswith("past_key_values."))
        return is_real, []

    @functools.cache
    def bias(span: Span) -> ir.Value:
        columns = op.arange(total_length)
        causal = attention.causal_mask(op, without_past(columns, axis=0), columns)
        visible = op.And(causal, op.unsqueeze(inputs.is_real, 1))
        return attention.mask_to_bias(op, visible, span, without_past(depths), depths)

    presents = []
    for number, node in enumerate(marks.find(op.graph, "Attention")):
        layer = Attention.of(node)
        key, present_key = _add_past(op, f"{number}.key", layer.key, layer.kv_heads, layer.head_size)
        value, present_value = _add_past(op, f"{number}.value", layer.value, layer.kv_heads, layer.value_size)
        presents += [present_key, present_value]
        with_past = dataclasses.replace(layer, key=key, value=value)
        attend = _attention_operator if _has_operator(op, layer) else attention.in_groups_of_heads
        replace(node.outputs[0], attend(op, with_past, bias(layer.span)))
        op.graph.remove(node, safe=True)
    return is_real, presents


def _add_past(op: Ops, name: str, current: ir.Value, kv_heads: int, size: int) -> tuple[ir.Value, ir.Value]:
    """Add a past input for one layer's keys or values. Returns them with the past in front, and that as an output."""
    past = op.input(f"past_key_values.{name}", FLOAT, ["batch", kv_heads, "past", size])
    joined = op.Concat(past, current, axis=2)
    present = describe(op.Identity(joined), f"present.{name}", FLOAT, ["batch", kv_heads, "total_sequence", size])
    return joined, present
