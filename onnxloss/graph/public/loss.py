"""Labels in, loss out: the five outputs of model.onnx and of the stand-alone loss graph."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxloss.errors import OnnxLossError, check_choice
from onnxloss.graph import cleanup
from onnxloss.graph.contract import IGNORE
from onnxloss.graph.ops import BATCH_SEQUENCE, END, FLOAT, INT64, Ops, producer
from onnxloss.graph.public import cross_entropy
from onnxloss.version import VERSION

LOGIT_DTYPES = {
    "float32": FLOAT,
    "float16": ir.DataType.FLOAT16,
    "bfloat16": ir.DataType.BFLOAT16,
    "float64": ir.DataType.DOUBLE,
}
STAND_ALONE_NAME = "onnxloss loss"

# From the id that each column predicts, and whether that counts (1 or 0, as float32), to the loss of each. The first
# two are [batch, sequence], and the result is [batch * sequence, 1].
CrossEntropy = Callable[[ir.Value, ir.Value], ir.Value]


@dataclass(frozen=True)
class LossOptions:
    shift: bool = True  # each label goes with the logits of the column before it
    label_smoothing: float = 0.0
    column_axis: str | int = "sequence"  # the name of the labels' second axis


@dataclass(frozen=True)
class FedTokens:
    """What the model was given. Both are [batch, sequence]."""

    ids: ir.Value
    is_real: ir.Value  # False for padding


def add_loss(
    op: Ops,
    losses_of: CrossEntropy,
    vocab_size: ir.Value,
    labels: ir.Value,
    options: LossOptions,
    fed: FedTokens | None = None,
) -> None:
    """Add the five outputs, for int64 `labels` [batch, sequence].

    A label counts when it is not IGNORE, and neither its own token nor the one that predicts it is padding.
    An id or label outside the vocabulary makes its loss NaN, wherever it stands.
    """
    has_label = op.Not(op.Equal(labels, IGNORE))
    invalid = op.And(has_label, outside(op, labels, vocab_size))
    targets = op.Where(op.And(has_label, op.Not(invalid)), labels, 0)
    if fed is None:
        is_real = op.full(op.Shape(labels), np.float32(1))
    else:
        is_real = op.cast(fed.is_real, FLOAT)
        invalid = op.Or(invalid, op.And(fed.is_real, outside(op, fed.ids, vocab_size)))
    counted = op.Mul(op.cast(has_label, FLOAT), is_real)

    # The shift moves the targets left and their losses back. Moving the logits instead would copy them.
    needed = counted
    if options.shift:
        counted = op.Mul(counted, _shift_right(op, is_real))
        targets, needed = _rotate_left(op, targets), _rotate_left(op, counted)
    losses = op.Reshape(losses_of(targets, needed), op.Shape(labels))
    if options.shift:
        losses = _shift_right(op, losses)
    losses = op.Where(op.Greater(counted, 0.0), losses, 0.0)
    add_outputs(op, op.Where(invalid, float("nan"), losses), counted, options.column_axis)


def stand_alone(options: LossOptions, dtype: str, int32: bool) -> ir.Model:
    """The graph from logits and labels to the loss, with no model in it."""
    op = new_stand_alone(dtype, options.label_smoothing)
    logits = op.input("logits", LOGIT_DTYPES[dtype], [*BATCH_SEQUENCE, "vocabulary"])
    labels = op.input("labels", ir.DataType.INT32 if int32 else INT64, BATCH_SEQUENCE)
    labels = shaped_like(op, op.cast(labels, INT64), op.sizes(logits, 0, 1), "the batch and sequence")

    def losses_of(targets: ir.Value, _: ir.Value) -> ir.Value:
        return cross_entropy.in_parts(
            op, op.flatten_batch(logits), op.Reshape(targets, [-1, 1]), options.label_smoothing
        )

    add_loss(op, losses_of, op.sizes(logits, 2), labels, options)
    return finish_stand_alone(op)


def new_stand_alone(dtype: str, label_smoothing: float) -> Ops:
    check_choice("dtype", dtype, LOGIT_DTYPES)
    if not 0 <= label_smoothing <= 1:
        raise OnnxLossError(f"Label smoothing must be between 0 and 1, not {label_smoothing}.")
    return Ops.new_graph(STAND_ALONE_NAME, opset=18)


def finish_stand_alone(op: Ops) -> ir.Model:
    return cleanup.finish(ir.Model(op.graph, ir_version=10, producer_name="onnxloss", producer_version=VERSION))


def shaped_like(op: Ops, labels: ir.Value, sizes: ir.Value, axes: str) -> ir.Value:
    """Labels of another shape would meet the wrong logits. Reshape fails on a size of -2, and names its node."""
    shape = op.Shape(labels)
    checked = op.Reshape(labels, op.Where(op.Equal(shape, sizes), shape, -2))
    producer(checked).name = f"labels must have {axes} of the logits"
    return checked


def add_outputs(op: Ops, losses: ir.Value, counted: ir.Value, column_axis: str | int) -> None:
    """Both are float32 [batch, sequence], and `counted` is 0 or 1. A mean over no target is 0."""
    row_sums = op.reduce("ReduceSum", losses, axis=1)
    row_counts = op.reduce("ReduceSum", counted, axis=1)
    total = op.reduce("ReduceSum", row_sums, axis=0)
    count = op.reduce("ReduceSum", row_counts, axis=0)
    op.output(op.Div(total, op.Max(count, 1.0)), "loss", FLOAT, [])
    op.output(losses, "token_loss", FLOAT, ["batch", column_axis])
    op.output(op.cast(count, INT64), "token_count", INT64, [])
    op.output(op.Div(row_sums, op.Max(row_counts, 1.0)), "sequence_loss", FLOAT, ["batch"])
    op.output(op.cast(row_counts, INT64), "sequence_count", INT64, ["batch"])


def outside(op: Ops, ids: ir.Value, vocab_size: ir.Value) -> ir.Value:
    return op.Or(op.Less(ids, 0), op.Not(op.Less(ids, vocab_size)))


def _rotate_left(op: Ops, x: ir.Value) -> ir.Value:
    return op.Concat(op.slice(x, 1, END, axis=1), op.slice(x, 0, 1, axis=1), axis=1)


def _shift_right(op: Ops, x: ir.Value) -> ir.Value:
    """Move a float32 matrix one column to the right, with zeros in column 0."""
    zeros = op.full(op.join(op.sizes(x, 0), [1]), np.float32(0))
    return op.slice(op.Concat(zeros, x, axis=1), 0, -1, axis=1)
