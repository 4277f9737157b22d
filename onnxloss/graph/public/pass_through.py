"""model.onnx for a masked or an encoder-decoder model: the batch goes to the model as it is.

Here padding can change a result, as when BERT counts its positions from the padding on the left. So no token moves,
the model applies the mask itself, and the loss is transformers' on the same batch. The cores take:

    masked    input_ids, attention_mask, and perhaps token_type_ids    [batch, sequence]
    seq2seq   input_ids, attention_mask                                [sources, sequence]
              decoder_input_ids                                        [batch, target]
              source_of_row                                            [batch]: which source each target belongs to
"""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from onnxloss.graph.ops import BATCH_SEQUENCE, FLOAT, INT64, Ops
from onnxloss.graph.public.loss import outside
from onnxloss.store.manifest import ExportOptions, Manifest, ModelFacts


def feed_masked(op: Ops, core_inputs: Mapping[str, ir.Value], manifest: Manifest) -> ir.Value:
    """Add the inputs of model.onnx, and pass them to the core. Returns the labels."""
    ids, labels = _feed_ids_and_mask(op, core_inputs, manifest, BATCH_SEQUENCE)
    if manifest.options.token_type_ids:
        token_types = integer_input(op, "token_type_ids", manifest.options, BATCH_SEQUENCE)
        token_types, labels = _within(op, token_types, manifest.model.token_types, labels)
        core_inputs["token_type_ids"].replace_all_uses_with(token_types)
    elif "token_type_ids" in core_inputs:
        core_inputs["token_type_ids"].replace_all_uses_with(op.full(op.Shape(ids), np.int64(0)))
    return labels


def feed_seq2seq(op: Ops, core_inputs: Mapping[str, ir.Value], manifest: Manifest) -> ir.Value:
    """As `feed_masked`. Each row has a source of its own."""
    ids, labels = _feed_ids_and_mask(op, core_inputs, manifest, ["batch", "target"])
    core_inputs["source_of_row"].replace_all_uses_with(op.arange(op.sizes(ids, 0)))
    core_inputs["decoder_input_ids"].replace_all_uses_with(_decoder_ids(op, labels, manifest.model))
    return labels


def _feed_ids_and_mask(
    op: Ops, core_inputs: Mapping[str, ir.Value], manifest: Manifest, label_axes: list[str]
) -> tuple[ir.Value, ir.Value]:
    """Returns the ids and the labels."""
    ids = integer_input(op, "input_ids", manifest.options, BATCH_SEQUENCE)
    mask = integer_input(op, "attention_mask", manifest.options, BATCH_SEQUENCE)
    labels = integer_input(op, "labels", manifest.options, label_axes)
    ids, labels = _within(op, ids, manifest.model.input_vocab_size, labels)
    core_inputs["input_ids"].replace_all_uses_with(ids)
    core_inputs["attention_mask"].replace_all_uses_with(mask)
    return ids, labels


def _within(op: Ops, ids: ir.Value, table_size: int, labels: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Returns the ids and the labels. An id outside its table becomes 0, and makes its row's losses NaN."""
    is_invalid = outside(op, ids, op.constant(table_size))
    invalid_in_row = op.reduce("ReduceSum", op.cast(is_invalid, FLOAT), axis=1, keepdims=True)
    return op.Where(is_invalid, 0, ids), op.Where(op.Greater(invalid_in_row, 0.0), -1, labels)


def _decoder_ids(op: Ops, labels: ir.Value, facts: ModelFacts) -> ir.Value:
    """The labels, one column to the right. scoring/tasks/seq2seq/requests.py does the same in NumPy."""
    ids = op.Where(outside(op, labels, op.constant(facts.vocab_size)), facts.pad_token_id, labels)  # -100 too
    if facts.decoder_start_id is None:
        is_real = op.cast(op.Not(op.Equal(ids, facts.pad_token_id)), FLOAT)
        lengths = op.cast(op.reduce("ReduceSum", is_real, axis=1, keepdims=True), INT64)
        start = op.take_along_rows(ids, op.Max(op.Sub(lengths, 1), 0))
    else:
        start = op.full(op.join(op.sizes(ids, 0), [1]), np.int64(facts.decoder_start_id))
    return op.slice(op.Concat(start, ids, axis=1), 0, -1, axis=1)


def integer_input(op: Ops, name: str, options: ExportOptions, axes: list[str]) -> ir.Value:
    """Add an input to model.onnx, of the type that the user chose. Returns it as int64."""
    return op.cast(op.input(name, ir.DataType.INT32 if options.int32 else INT64, axes), INT64)
