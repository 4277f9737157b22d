"""Turn a core into model.onnx: masks and labels in, the loss out.

Without past state, each row's real tokens move to its front before the model, and back after it. A causal
model cannot see padding on its right, so every architecture gives the result of the row alone, whatever
it would have made of a mask. With past state the columns cannot move, and attention takes the mask.
"""

import dataclasses
import functools

import onnx_ir as ir

from onnxloss.graph import attention, files, head, marks
from onnxloss.graph.attention import Attention
from onnxloss.graph.loss import ROWS, LossForm, add_loss
from onnxloss.graph.names import Span
from onnxloss.graph.ops import FLOAT, INT64, Ops, input_of, replace
from onnxloss.store.manifest import Manifest
from onnxloss.version import VERSION


def build(core: ir.Model, manifest: Manifest) -> ir.Model:
    options = manifest.options
    model = core.clone()
    model.producer_name, model.producer_version = "onnxloss", VERSION
    graph = model.graph
    op = Ops(graph)
    inner = {str(value.name): value for value in graph.inputs}
    logits, *presents = graph.outputs
    graph.inputs.clear()
    graph.outputs.clear()
    logits.name = None

    integer = ir.DataType.INT32 if options.int32 else INT64
    mask_shape = ["batch", "total_sequence"] if options.with_past else ROWS
    ids = op.cast(op.input("input_ids", integer, ROWS), INT64)
    real = op.Not(op.Equal(op.cast(op.input("attention_mask", integer, mask_shape), INT64), 0))
    labels = op.cast(op.input("labels", integer, ROWS), INT64)
    positions = op.cast(op.input("position_ids", integer, ROWS), INT64) if options.position_ids else None

    if options.with_past:
        real, presents = _with_past(op, inner, ids, real, positions, presents)
    else:
        logits = _without_past(op, inner, ids, real, positions, logits, manifest)
    marks.to_standard(op)
    add_loss(op, logits, labels, LossForm(), (ids, real))
    if options.logits:
        op.output(op.cast(logits, FLOAT), "logits", FLOAT, [*ROWS, manifest.model.vocab_size])
    graph.outputs.extend(presents)
    return files.finish(model)


def _without_past(
    op: Ops,
    inner: dict[str, ir.Value],
    ids: ir.Value,
    real: ir.Value,
    positions: ir.Value | None,
    logits: ir.Value,
    manifest: Manifest,
) -> ir.Value:
    width = op.dims(ids, 1)
    columns = op.arange(width)
    # Distinct keys make the sort stable: real tokens first, each kind in its own order.
    keys = op.Sub(op.Mul(op.cast(real, FLOAT), op.cast(width, FLOAT)), op.cast(columns, FLOAT))
    order = op.node("TopK", [keys, width], {"axis": 1}, outputs=2)[1]
    back = op.node("TopK", [op.Neg(op.cast(order, FLOAT)), width], {"axis": 1}, outputs=2)[1]

    positions = op.Where(real, positions or back, 0)
    if manifest.capabilities.one_row:  # even padding on the right would change its activation scales
        files.forget_shapes(op.graph)  # inside, "sequence" is now shorter than the input's
        lengths = op.reduce("ReduceSum", op.cast(real, FLOAT), 1)
        longest = op.cast(op.Max(op.reduce("ReduceMax", lengths, 0, keep=True), 1.0), INT64)
        order, back = op.Slice(order, [0], longest, [1]), op.Where(real, back, 0)
    inner["input_ids"].replace_all_uses_with(op.take(op.Where(real, ids, 0), order))
    if "position_ids" in inner:
        inner["position_ids"].replace_all_uses_with(op.take(positions, order))

    @functools.cache
    def bias(span: Span) -> ir.Value:
        places = op.unsqueeze(columns, 0)
        return attention.bias(op, attention.causal(op, columns, columns), span, places, places)

    marks.lower(op, "Attention", lambda op, node: attention.standard(op, a := Attention.of(node), bias(a.span)))

    def move_back(x: ir.Value) -> ir.Value:
        return op.Gather(op.rows(x), op.Add(back, op.row_offsets(order)))

    found = None if manifest.source.attached else head.find(logits)
    if found is None or found.hidden.shape is None or len(found.hidden.shape) != 3:
        return move_back(logits)
    found.matmul.replace_input_with(0, move_back(found.hidden))
    return logits


def _with_past(
    op: Ops,
    inner: dict[str, ir.Value],
    ids: ir.Value,
    real: ir.Value,
    positions: ir.Value | None,
    presents: list[ir.Value],
) -> tuple[ir.Value, list[ir.Value]]:
    """Returns which of the new tokens are real, and the present state."""
    mask = op.cast(real, INT64)
    total = op.dims(mask, 1)
    past_length = op.Sub(total, op.dims(ids, 1))

    def new(x: ir.Value, axis: int = 1) -> ir.Value:
        return op.Slice(x, past_length, total, [axis])

    places = op.Mul(op.Sub(op.CumSum(mask, 1), 1), mask)
    inner["input_ids"].replace_all_uses_with(op.Where(new(real), ids, 0))
    if "position_ids" in inner:
        inner["position_ids"].replace_all_uses_with(op.Where(new(real), positions or new(places), 0))
    if "attention_mask" in inner:  # traced with its own cache
        inner["attention_mask"].replace_all_uses_with(mask)
        op.graph.inputs.extend(value for name, value in inner.items() if name.startswith("past_key_values."))
        return new(real), presents

    @functools.cache
    def bias(span: Span) -> ir.Value:
        columns = op.arange(total)
        visible = op.And(attention.causal(op, new(columns, 0), columns), op.unsqueeze(real, 1))
        return attention.bias(op, visible, span, new(places), places)

    for layer, node in enumerate(marks.find(op.graph, "Attention")):
        a = Attention.of(node)
        state = []
        for index, (part, size) in enumerate((("key", a.head_size), ("value", a.value_size)), start=1):
            past = op.input(f"past_key_values.{layer}.{part}", FLOAT, ["batch", a.kv_heads, "past", size])
            state.append(op.Concat(past, input_of(node, index), axis=2))
            present = op.Identity(state[-1])
            present.name, present.type = f"present.{layer}.{part}", past.type
            present.shape = ir.Shape(["batch", a.kv_heads, "total_sequence", size])
            presents.append(present)
        joined = dataclasses.replace(a, key=state[0], value=state[1])
        replace(node.outputs[0], attention.standard(op, joined, bias(a.span)))
        op.graph.remove(node, safe=True)
    return new(real), presents
