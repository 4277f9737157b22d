"""model.onnx for a model that is not causal: the batch goes to the model as it is.

Here padding can change a result, as when BERT counts its positions from the padding on the left. So no token moves,
the model applies the mask itself, and the loss is transformers' on the same batch.
"""

from collections.abc import Mapping

import onnx_ir as ir

from onnxloss.graph.ops import BATCH_SEQUENCE, FLOAT, INT64, Ops
from onnxloss.graph.public.loss import outside
from onnxloss.options.exporting import ExportOptions
from onnxloss.store.manifest import Manifest


def feed_ids_and_mask(
    op: Ops, core_inputs: Mapping[str, ir.Value], manifest: Manifest, label_axes: list[str]
) -> tuple[ir.Value, ir.Value]:
    """Returns the ids and the labels."""
    ids = integer_input(op, "input_ids", manifest.options, BATCH_SEQUENCE)
    mask = integer_input(op, "attention_mask", manifest.options, BATCH_SEQUENCE)
    labels = integer_input(op, "labels", manifest.options, label_axes)
    ids, labels = within(op, ids, manifest.model.input_vocab_size, labels)
    core_inputs["input_ids"].replace_all_uses_with(ids)
    core_inputs["attention_mask"].replace_all_uses_with(mask)
    return ids, labels


def within(op: Ops, ids: ir.Value, table_size: int, labels: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Returns the ids and the labels. An id outside its table becomes 0, and makes its row's losses NaN."""
    is_invalid = outside(op, ids, op.constant(table_size))
    invalid_in_row = op.reduce("ReduceSum", op.cast(is_invalid, FLOAT), axis=1, keepdims=True)
    return op.Where(is_invalid, 0, ids), op.Where(op.Greater(invalid_in_row, 0.0), -1, labels)


def integer_input(op: Ops, name: str, options: ExportOptions, axes: list[str]) -> ir.Value:
    """Add an input to model.onnx, of the type that the user chose. Returns it as int64."""
    return op.cast(op.input(name, ir.DataType.INT32 if options.int32 else INT64, axes), INT64)
