"""Leave embedding tables on disk, and take each batch's embeddings as an input.

A mapped table comes into memory in large pages, so a few hundred tokens load all of it: a fifth of GPT-2's
footprint. On a GPU, a table that is the output projection too would be held by both the body and the head. The runner
reads just the embeddings that it needs instead.
"""

from pathlib import Path

import onnx_ir as ir

from onnxloss.graph.contract import EMBEDDING_INDEX, EmbeddingTable
from onnxloss.graph.ops import BFLOAT16, FLOAT, INT64, Ops, input_of
from onnxloss.store.manifest import WEIGHTS_FILE


def take_as_inputs(op: Ops) -> list[EmbeddingTable]:
    """Rewrite each Gather(table, input_ids) as Gather(batch's embeddings, Gather(index, input_ids))."""
    lookups: dict[ir.Value, list[ir.Node]] = {}
    for node in op.graph:
        if looks_up_input_ids(node):
            lookups.setdefault(input_of(node, 0), []).append(node)
    if not lookups:
        return []

    index = op.input(EMBEDDING_INDEX, INT64, ["ids"])
    tables = []
    for number, (weight, nodes) in enumerate(lookups.items()):
        data = weight.const_value
        assert isinstance(data, ir.ExternalTensor)
        width = data.shape.numpy()[1]
        table = EmbeddingTable(f"embeddings/{number}", data.offset or 0, width, data.dtype.numpy().name)
        dtype = FLOAT if data.dtype == BFLOAT16 else data.dtype  # a session takes no bf16 from NumPy
        batch_embeddings = op.input(table.input_name, dtype, ["distinct_ids", width])
        for node in nodes:
            node.replace_input_with(0, batch_embeddings)
            node.replace_input_with(1, op.Gather(index, node.inputs[1]))
            node.outputs[0].dtype = dtype
        tables.append(table)
    return tables


def looks_up_input_ids(node: ir.Node) -> bool:
    """Whether this node takes rows of a matrix in the weights file, by the ids that are fed."""
    if node.op_type != "Gather" or node.attributes.get_int("axis", 0) != 0:
        return False
    table = input_of(node, 0).const_value
    if not isinstance(table, ir.ExternalTensor) or len(table.shape) != 2 or Path(table.path).name != WEIGHTS_FILE:
        return False
    ids = input_of(node, 1)
    while (source := ids.producer()) is not None and source.op_type in ("Reshape", "Identity"):
        ids = input_of(source, 0)
    return ids.name in ("input_ids", "decoder_input_ids")
