"""Run a core's recurrences in ONNX Runtime's LinearAttention kernel, in place of their Scan.

A Scan starts several operators for each token, and most pass over the whole state. The kernel takes one head through
all tokens while its state stays in the processor's cache. graph/recurrence.py gives the formula, which both compute.
Its GatedDeltaNet kernel is slower than the Scan.
"""

import onnx_ir as ir

from onnxloss.graph import recurrence
from onnxloss.graph.ops import CONTRIB, FLOAT, Ops, input_of, replace


def fuse_scans(op: Ops) -> None:
    for scan in list(op.graph):
        if recurrence.is_scan(scan) and (value_shape := _value_shape_for_kernel(scan)):
            replace(scan.outputs[1], _kernel(op, scan, value_shape))


def _value_shape_for_kernel(scan: ir.Node) -> tuple[int, ...] | None:
    """The shape of one token's value, or None if the kernel does not suit this recurrence.

    Each head needs a decay, a key and a query of its own, and a value of more than one number. With a single number,
    as in the first Mamba, the kernel is no faster.
    """
    _state, decay, key, value, query = (input_of(scan, index) for index in range(5))
    value_shape = _step_shape(value)
    if value_shape is None or value.dtype != FLOAT:
        return None
    heads, _, value_size = value_shape
    each_has_its_own = all(shape is not None and shape[0] == heads for shape in map(_step_shape, (decay, key, query)))
    return value_shape if each_has_its_own and value_size > 1 else None


def _step_shape(x: ir.Value) -> tuple[int, ...] | None:
    """The sizes after batch and sequence, if the trace fixed them."""
    sizes = () if x.shape is None else tuple(size for size in x.shape[2:] if isinstance(size, int))
    return sizes if len(sizes) == 3 else None


def _kernel(op: Ops, scan: ir.Node, value_shape: tuple[int, ...]) -> ir.Value:
    """It takes [batch, sequence, heads * size], and the log of the decay. Its state starts at zero, as ours does."""
    heads = value_shape[0]
    decay, key, value, query, *beta = (op.Reshape(x, [0, 0, -1]) for x in scan.inputs[1:])
    attributes = {
        "q_num_heads": heads,
        "kv_num_heads": heads,
        "scale": 1.0,
        "update_rule": "gated_delta" if beta else "gated",
    }
    inputs = [query, key, value, None, op.Log(decay), *beta]
    outputs, _final_state = op.node("LinearAttention", inputs, attributes, outputs=2, domain=CONTRIB)
    return op.Reshape(outputs, [0, 0, *value_shape])
