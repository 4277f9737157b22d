"""A classifier's model.onnx.

An encoder's core takes the batch as it is, and gives logits [batch, 1 or sequence, classes]. A causal core gives them
for every token, and is fed as a causal model is, so a row's result is that of the row alone.
"""

import functools

import numpy as np
import onnx_ir as ir

from onnxloss.graph.contract import IGNORE
from onnxloss.graph.ops import BATCH_SEQUENCE, FLOAT, Ops
from onnxloss.graph.public import class_loss, model_onnx
from onnxloss.graph.public.loss import outside
from onnxloss.graph.public.pass_through import integer_input
from onnxloss.scoring.tasks.classification.problems import ONE_LABEL, REGRESSION
from onnxloss.scoring.tasks.classification.tensors import takes_a_vector
from onnxloss.store.manifest import Manifest


def build(core: ir.Model, manifest: Manifest, for_gradients: bool, by_token: bool) -> ir.Model:
    facts, options = manifest.model, manifest.options
    model = model_onnx.copy_of(core)
    op = Ops(model.graph)
    core_inputs, (logits,) = model_onnx.cut_loose(model.graph)
    ids, mask = (integer_input(op, name, options, BATCH_SEQUENCE) for name in ("input_ids", "attention_mask"))
    labels = _labels_input(op, manifest, by_token)
    is_invalid = outside(op, ids, op.constant(facts.input_vocab_size))
    valid_ids = op.Where(is_invalid, 0, ids)

    if facts.is_causal:
        is_real = op.Not(op.Equal(mask, 0))
        is_invalid = op.And(is_invalid, is_real)
        places = model_onnx.feed_causal(op, core_inputs, model_onnx.Inputs(valid_ids, is_real), manifest, for_gradients)
        if by_token:
            labels = op.Where(is_real, labels, IGNORE)
        else:
            places = _last_place(op, places, valid_ids, is_real, facts.skipped_id)
            is_invalid = op.Or(is_invalid, op.Not(_any_in_row(op, is_real)))
        logits = op.Gather(op.flatten_batch(logits), places)
    else:
        core_inputs["input_ids"].replace_all_uses_with(valid_ids)
        core_inputs["attention_mask"].replace_all_uses_with(mask)
        types = op.full(op.Shape(ids), np.int64(0))
        # A pair of texts would be misread without them, so a classifier of texts always takes them.
        if options.token_type_ids or (facts.token_types > 1 and (for_gradients or not by_token)):
            types = integer_input(op, "token_type_ids", options, BATCH_SEQUENCE)
            is_invalid = op.Or(is_invalid, no_type := outside(op, types, op.constant(facts.token_types)))
            types = op.Where(no_type, 0, types)
        if "token_type_ids" in core_inputs:
            core_inputs["token_type_ids"].replace_all_uses_with(types)

    logits = op.Add(logits, op.unsqueeze(op.Where(_any_in_row(op, is_invalid), float("nan"), 0.0), 2))
    if facts.problem_type == ONE_LABEL:
        class_loss.of_classes(op, logits, labels, "sequence" if by_token else 1)
    else:
        class_loss.of_numbers(op, op.flatten_batch(logits), labels, is_regression=facts.problem_type == REGRESSION)
    axes = BATCH_SEQUENCE if by_token else ["batch"]
    op.output(logits if by_token else op.flatten_batch(logits), "logits", FLOAT, [*axes, facts.vocab_size])
    return model_onnx.finish(model, manifest)


for_texts = functools.partial(build, by_token=False)
for_tokens = functools.partial(build, by_token=True)


def _labels_input(op: Ops, manifest: Manifest, by_token: bool) -> ir.Value:
    """As transformers takes them. Returns them as a matrix."""
    facts = manifest.model
    if by_token:
        return integer_input(op, "labels", manifest.options, BATCH_SEQUENCE)
    if facts.problem_type == ONE_LABEL:
        return op.unsqueeze(integer_input(op, "labels", manifest.options, ["batch"]), 1)
    if takes_a_vector(facts.problem_type, facts.vocab_size):
        return op.unsqueeze(op.input("labels", FLOAT, ["batch"]), 1)
    return op.input("labels", FLOAT, ["batch", facts.vocab_size])


def _last_place(op: Ops, places: ir.Value, ids: ir.Value, is_real: ir.Value, skipped_id: int | None) -> ir.Value:
    """[batch, 1]. As in transformers, a row of nothing but the padding id is read at its first token."""
    is_readable = is_real if skipped_id is None else op.And(is_real, op.Not(op.Equal(ids, skipped_id)))
    return op.reduce("ReduceMax", op.Where(is_readable, places, op.row_offsets(ids)), axis=1, keepdims=True)


def _any_in_row(op: Ops, flags: ir.Value) -> ir.Value:
    """[batch, 1]"""
    return op.Greater(op.reduce("ReduceSum", op.cast(flags, FLOAT), axis=1, keepdims=True), 0.0)
