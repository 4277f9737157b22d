"""A classifier's loss, with the five outputs of loss.py. `token_loss` has the loss of each label."""

import numpy as np
import onnx_ir as ir

from onnxloss.graph.ops import FLOAT, INT64, Ops
from onnxloss.graph.public import cross_entropy, loss


def of_classes(op: Ops, logits: ir.Value, labels: ir.Value, column_axis: str | int, smoothing: float = 0) -> None:
    """Cross-entropy, for logits [batch, columns, classes] and int64 labels [batch, columns]."""
    labels = loss.shaped_like(op, labels, op.sizes(logits, 0, 1), "the batch")

    def losses_of(targets: ir.Value, _: ir.Value) -> ir.Value:
        return cross_entropy.whole(op, op.flatten_batch(logits), op.Reshape(targets, [-1, 1]), smoothing)

    loss.add_loss(op, losses_of, op.sizes(logits, 2), labels, loss.LossOptions(shift=False, column_axis=column_axis))


def of_numbers(op: Ops, logits: ir.Value, labels: ir.Value, is_regression: bool) -> None:
    """The squared error, or else binary cross-entropy. Both inputs are float32 [batch, classes]."""
    labels = loss.shaped_like(op, labels, op.Shape(logits), "the batch and classes")
    if is_regression:
        error = op.Sub(logits, labels)
        losses = op.Mul(error, error)
    else:  # as a choice between the logit and 0, since LogSoftmax is stable, and has a gradient in every runtime
        yes = op.unsqueeze(logits, 2)
        log_probs = op.LogSoftmax(op.Concat(yes, op.full(op.Shape(yes), np.float32(0)), axis=2), axis=2)
        shares = op.Concat(*(op.unsqueeze(own, 2) for own in (labels, op.Sub(1.0, labels))), axis=2)
        losses = op.Neg(op.reduce("ReduceSum", op.Mul(log_probs, shares), axis=2))
    loss.add_outputs(op, losses, op.full(op.Shape(labels), np.float32(1)), "classes")


def stand_alone(dtype: str, int32: bool, smoothing: float, is_regression: bool | None) -> ir.Model:
    """With no model in it. Where each label is a class, `is_regression` is None."""
    op = loss.new_stand_alone(dtype, smoothing)
    logits = op.cast(op.input("logits", loss.LOGIT_DTYPES[dtype], ["batch", "classes"]), FLOAT)
    if is_regression is None:
        labels = op.cast(op.input("labels", ir.DataType.INT32 if int32 else INT64, ["batch"]), INT64)
        of_classes(op, op.unsqueeze(logits, 1), op.unsqueeze(labels, 1), 1, smoothing)
    else:
        of_numbers(op, logits, op.input("labels", FLOAT, ["batch", "classes"]), is_regression)
    return loss.finish_stand_alone(op)
