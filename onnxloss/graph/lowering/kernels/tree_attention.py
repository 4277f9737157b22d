"""Each marked attention node as one TreeAttention. kernels/attention.h has its inputs."""

import onnx_ir as ir

from onnxloss.graph import marks
from onnxloss.graph.attention import Attention, Trees, swap_heads_and_sequence
from onnxloss.graph.contract import PastTensor
from onnxloss.graph.lowering import rotations
from onnxloss.graph.lowering.past_attention import PastInputs
from onnxloss.graph.ops import FLOAT, Ops


def lower(op: Ops, with_past: bool) -> list[PastTensor]:
    """Returns the past that the body now takes."""
    trees, rotary_kernel = Trees.add_to(op), rotations.Kernel(op, FLOAT)
    past = PastInputs(op) if with_past else None

    def rotated(x: ir.Value, heads: int, size: int) -> ir.Value:
        """To [batch, sequence, heads, size]."""
        rotation = rotations.find(x, size)
        if rotation is None:
            return swap_heads_and_sequence(op, x)
        merged = op.Reshape(swap_heads_and_sequence(op, rotation.x), [0, 0, -1])
        return op.Reshape(rotary_kernel.rotate(rotation, merged, heads, size, sequence_axis=1), [0, 0, heads, size])

    def lower_layer(op: Ops, node: ir.Node) -> ir.Value:
        layer = Attention.of(node)
        queries = rotated(layer.query, layer.heads, layer.head_size)
        keys, values = rotated(layer.key, layer.kv_heads, layer.head_size), swap_heads_and_sequence(op, layer.value)
        inputs = [queries, keys, values, [float(layer.scale), float(layer.softcap)], trees.subtree_ends, trees.depths]
        inputs += [[layer.span.window, layer.span.chunk], layer.sinks and op.Reshape(layer.sinks, [-1])]
        if past is not None:
            inputs += [
                past.of(layer.key, swap_heads_and_sequence(op, keys), layer.kv_heads, layer.head_size),
                past.of(layer.value, layer.value, layer.kv_heads, layer.value_size),
                past.places,
            ]
        return op.kernel("TreeAttention", *inputs)[0]

    marks.lower(op, "Attention", lower_layer)
    return [] if past is None else past.tensors
