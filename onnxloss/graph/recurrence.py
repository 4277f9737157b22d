"""Lower the marked recurrences to a Scan over the sequence.

Recurrence(state, decay, key, value, query, beta?) keeps a state [batch, heads, k, v]. The other inputs have the
sequence as their axis 1, and one step of each is a row vector ([batch, heads, 1, k or v]) or broadcasts. For
each token:

    state *= decay
    value = (value - key @ state) * beta        (the delta rule, only with beta)
    state += key.T @ value
    output = query @ state

RunningMaximum(state, log_decay, x) keeps a state [batch, channels], which is its output too:

    state = max(state + log_decay, x)
"""

import onnx_ir as ir

from onnxloss.graph.ops import FLOAT, Ops, tensor

_INPUT_NAMES = ("state", "decay", "key", "value", "query", "beta")
_STEP_NAME = "recurrence"  # of the Scan's subgraph; `is_scan` looks for it in stored folders
_RANK_2, _RANK_4 = [None] * 2, [None] * 4


def to_scan(op: Ops, node: ir.Node) -> ir.Value:
    inputs = {name: tensor(f"step_{name}", FLOAT, _RANK_4) for name in _INPUT_NAMES[: len(node.inputs)]}
    step = op.subgraph(_STEP_NAME, list(inputs.values()))
    key, value = inputs["key"], inputs["value"]
    state = step.Mul(inputs["state"], inputs["decay"])
    if "beta" in inputs:
        value = step.Mul(step.Sub(value, step.MatMul(key, state)), inputs["beta"])
    state = step.Add(state, step.Mul(step.Transpose(key, perm=[0, 1, 3, 2]), value))
    step.output(state, "next_state", FLOAT, _RANK_4)
    step.output(step.MatMul(inputs["query"], state), "step_output", FLOAT, _RANK_4)
    return _scan(op, node, step)


def is_scan(node: ir.Node) -> bool:
    """Whether `to_scan` made this node."""
    return node.op_type == "Scan" and node.attributes["body"].as_graph().name == _STEP_NAME


def running_maximum_to_scan(op: Ops, node: ir.Node) -> ir.Value:
    state, log_decay, x = (tensor(f"step_{name}", FLOAT, _RANK_2) for name in ("maximum", "log_decay", "x"))
    step = op.subgraph("running_maximum", [state, log_decay, x])
    state = step.Max(step.Add(state, log_decay), x)
    step.output(state, "next_maximum", FLOAT, _RANK_2)
    step.output(state, "step_output", FLOAT, _RANK_2)
    return _scan(op, node, step)


def _scan(op: Ops, node: ir.Node, step: Ops) -> ir.Value:
    scanned_count = len(node.inputs) - 1  # all but the state
    attributes = {
        "body": step.graph,
        "num_scan_inputs": scanned_count,
        "scan_input_axes": [1] * scanned_count,
        "scan_output_axes": [1],
    }
    _final_state, outputs = op.node("Scan", node.inputs, attributes, outputs=2)
    return outputs
