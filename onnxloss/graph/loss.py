"""Labels in, loss out: the one loss head of exported, attached and stand-alone graphs."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxloss.errors import OnnxLossError, check_choice
from onnxloss.graph import files
from onnxloss.graph.names import IGNORE
from onnxloss.graph.ops import END, FLOAT, INT64, Ops
from onnxloss.version import VERSION

DTYPES = {
    "float32": FLOAT,
    "float16": ir.DataType.FLOAT16,
    "bfloat16": ir.DataType.BFLOAT16,
    "float64": ir.DataType.DOUBLE,
    "fp32": FLOAT,
    "fp16": ir.DataType.FLOAT16,
    "bf16": ir.DataType.BFLOAT16,
}
GRAPH_NAME = "onnxloss loss"
ROWS = ["batch", "sequence"]


@dataclass(frozen=True)
class LossForm:
    shift: bool = True
    label_smoothing: float = 0.0


def add_loss(
    op: Ops, logits: ir.Value, labels: ir.Value, form: LossForm, tokens: tuple[ir.Value, ir.Value] | None = None
) -> None:
    """Add the five loss outputs.

    `logits` is [batch, sequence, vocabulary] and `labels` int64 [batch, sequence]. `tokens` is the input ids
    and whether each is real. An id or label outside the vocabulary makes its loss NaN, wherever it stands.
    """
    vocabulary = op.dims(logits, 2)
    given = op.Not(op.Equal(labels, IGNORE))
    invalid = op.And(given, _outside(op, labels, vocabulary))
    targets = op.Where(op.And(given, op.Not(invalid)), labels, 0)
    real = op.full(op.Shape(labels), np.float32(1))
    if tokens is not None:
        invalid = op.Or(invalid, op.And(tokens[1], _outside(op, tokens[0], vocabulary)))
        real = op.cast(tokens[1], FLOAT)
    counted = op.Mul(op.cast(given, FLOAT), real)
    if form.shift:  # move the labels and the losses, never the logits
        targets = op.Concat(op.slice(targets, 1, END, 1), op.slice(targets, 0, 1, 1), axis=1)
        counted = op.Mul(counted, _shift_right(op, real))

    log_probs = op.LogSoftmax(op.rows(op.cast(logits, FLOAT)), axis=1)
    losses = op.Neg(op.take(log_probs, op.Reshape(targets, [-1, 1])))
    if smoothing := form.label_smoothing:
        uniform = op.Mul(op.reduce("ReduceMean", log_probs, 1, keep=True), -smoothing)
        losses = uniform if smoothing == 1 else op.Add(op.Mul(losses, 1 - smoothing), uniform)
    losses = op.Reshape(losses, op.Shape(labels))
    if form.shift:
        losses = _shift_right(op, losses)
    losses = op.Where(invalid, float("nan"), op.Where(op.Greater(counted, 0.0), losses, 0.0))

    row_sums, row_counts = op.reduce("ReduceSum", losses, 1), op.reduce("ReduceSum", counted, 1)
    total, count = op.reduce("ReduceSum", row_sums, 0), op.reduce("ReduceSum", row_counts, 0)
    op.output(op.Div(total, op.Max(count, 1.0)), "loss", FLOAT, [])
    op.output(losses, "token_loss", FLOAT, ROWS)
    op.output(op.cast(count, INT64), "token_count", INT64, [])
    op.output(op.Div(row_sums, op.Max(row_counts, 1.0)), "sequence_loss", FLOAT, ["batch"])
    op.output(op.cast(row_counts, INT64), "sequence_count", INT64, ["batch"])


def stand_alone(form: LossForm, dtype: str, int32: bool) -> ir.Model:
    """The logits + labels -> loss graph."""
    check_choice("dtype", dtype, DTYPES)
    if not 0 <= form.label_smoothing <= 1:
        raise OnnxLossError(f"Label smoothing must be between 0 and 1, not {form.label_smoothing}.")
    op = Ops(ir.Graph([], [], nodes=[], opset_imports={"": 18}, name=GRAPH_NAME))
    logits = op.input("logits", DTYPES[dtype], [*ROWS, "vocabulary"])
    labels = op.input("labels", ir.DataType.INT32 if int32 else INT64, ROWS)
    add_loss(op, logits, op.cast(labels, INT64), form)
    return files.finish(ir.Model(op.graph, ir_version=10, producer_name="onnxloss", producer_version=VERSION))


def _outside(op: Ops, ids: ir.Value, size: ir.Value) -> ir.Value:
    return op.Or(op.Less(ids, 0), op.Not(op.Less(ids, size)))


def _shift_right(op: Ops, x: ir.Value) -> ir.Value:
    zeros = op.full(op.join(op.dims(x, 0), [1]), np.float32(0))
    return op.slice(op.Concat(zeros, x, axis=1), 0, -1, 1)
