"""Compute the end of the model for the scored positions only.

From a cut onwards, the graph must treat each token alone. Then:

1. Every [batch, sequence, ...] value that enters that part, such as the residual stream, is gathered to
   [1, scored, ...].
2. Any other value that enters it and depends on the inputs, such as a shape, is computed again from gathered ones.
"""

from collections.abc import Iterable, Sequence

import onnx_ir as ir

from onnxloss.graph.ops import BATCH_SEQUENCE, Ops


def narrow_after(op: Ops, cut: ir.Value, scored: ir.Value) -> None:
    """Make everything downstream of `cut` work on the positions `scored` of the flattened batch."""
    nodes = list(op.graph)
    downstream = reached_from([cut], nodes) - {cut}
    depends_on_inputs = reached_from(op.graph.inputs, nodes)

    def gather(value: ir.Value) -> ir.Value:
        return op.Gather(op.flatten_batch(value), op.unsqueeze(scored, 0))

    narrowed = {cut: gather(cut)}

    def narrow(value: ir.Value | None) -> ir.Value | None:
        if value is None or value not in depends_on_inputs or value in downstream:
            return value
        if value not in narrowed:
            node = value.producer()
            if node is None or _has_entry_for_each_token(value):
                narrowed[value] = gather(value)
            else:
                copies = op.copy_node(node, [narrow(x) for x in node.inputs])
                narrowed.update(zip(node.outputs, copies, strict=True))
        return narrowed[value]

    for node in nodes:
        if node.outputs[0] in downstream:
            for index, value in enumerate(node.inputs):
                node.replace_input_with(index, narrow(value))


def _has_entry_for_each_token(value: ir.Value) -> bool:
    return value.shape is not None and list(value.shape[:2]) == BATCH_SEQUENCE


def reached_from(sources: Iterable[ir.Value], nodes: Sequence[ir.Node]) -> set[ir.Value]:
    """The sources, and every value that is computed from one of them. `nodes` is in running order."""
    reached = set(sources)
    for node in nodes:
        if any(value in reached for value in node.inputs):
            reached.update(node.outputs)
    return reached
