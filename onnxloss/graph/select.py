"""Compute the end of the model for the scored positions only.

From a cut onwards the graph must treat each token alone. Every [batch, sequence, ...] value that enters
that part is gathered to [1, scored, ...], and the shape arithmetic that it uses is copied to follow suit.
"""

import onnx_ir as ir

from onnxloss.graph.ops import Ops

_KEEPS_NUMBERS = {"Add", "Sub", "Mul", "Div", "Mod", "Cast", "Expand", "Reshape", "Slice", "Unsqueeze", "Identity"}


def gather(op: Ops, x: ir.Value, rows: ir.Value) -> ir.Value:
    """[batch, sequence, ...] to [1, scored, ...], where `rows` indexes the flattened batch."""
    return op.Gather(op.rows(x), op.unsqueeze(rows, 0))


def narrow_after(op: Ops, cut: ir.Value, rows: ir.Value) -> None:
    """Make everything downstream of `cut` work on `rows` alone."""
    nodes = list(op.graph)
    downstream = _reached_from({cut}, nodes)
    varying = _reached_from(set(op.graph.inputs), nodes)
    narrowed = {cut: gather(op, cut, rows)}

    def narrow(value: ir.Value | None) -> ir.Value | None:
        if value is None or value not in varying or (value in downstream and value is not cut):
            return value
        if value not in narrowed:
            node = value.producer()
            if node is None or (value.shape is not None and list(value.shape[:2]) == ["batch", "sequence"]):
                narrowed[value] = gather(op, value, rows)
            else:
                inputs = [narrow(x) for x in node.inputs]
                copies = op.node(node.op_type, inputs, dict(node.attributes), len(node.outputs), node.domain)
                narrowed.update(zip(node.outputs, copies, strict=True))
        return narrowed[value]

    for node in nodes:
        if node.outputs[0] in downstream and node is not cut.producer():
            for index, value in enumerate(node.inputs):
                node.replace_input_with(index, narrow(value))


def _reached_from(sources: set[ir.Value], nodes: list[ir.Node]) -> set[ir.Value]:
    reached = set(sources)
    for node in nodes:
        if any(value in reached for value in node.inputs):
            reached.update(node.outputs)
    return reached


def counts_columns(graph: ir.Graph) -> bool:
    """Whether column numbers enter the arithmetic, as against only indexing. A packed row would change them."""
    nodes = list(graph)
    counting = {node.outputs[0] for node in nodes if node.op_type == "Range"}
    for node in nodes:
        if node.op_type in _KEEPS_NUMBERS and any(value in counting for value in node.inputs):
            counting.update(node.outputs)
    return any(value.dtype is not None and value.dtype.is_floating_point() for value in counting)
