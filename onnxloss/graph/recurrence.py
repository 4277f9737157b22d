"""Lower a marked recurrence to a Scan over the sequence.

Recurrence(state, decay, key, value, query, beta?) keeps a state [batch, heads, k, v]. For each token:

    state *= decay
    value = (value - key @ state) * beta        (the delta rule, only with beta)
    state += key.T @ value
    output = query @ state
"""

import onnx_ir as ir

from onnxloss.graph.ops import FLOAT, Ops, tensor


def to_scan(op: Ops, node: ir.Node) -> ir.Value:
    names = ("state", "decay", "key", "value", "query", "beta")[: len(node.inputs)]
    inputs = [tensor(f"step_{name}", FLOAT, [None] * 4) for name in names]
    body = Ops(ir.Graph(inputs, [], nodes=[], name="recurrence"), op.opset)
    state, decay, key, value, query, *beta = inputs
    state = body.Mul(state, decay)
    if beta:
        value = body.Mul(body.Sub(value, body.MatMul(key, state)), beta[0])
    state = body.Add(state, body.Mul(body.Transpose(key, perm=[0, 1, 3, 2]), value))
    body.output(state, "next_state", FLOAT, [None] * 4)
    body.output(body.MatMul(query, state), "step_output", FLOAT, [None] * 4)
    steps = len(names) - 1
    attributes = {"body": body.graph, "num_scan_inputs": steps, "scan_input_axes": [1] * steps, "scan_output_axes": [1]}
    return op.node("Scan", node.inputs, attributes, outputs=2)[1]
