"""Bring a freshly traced graph into the form of a core.

1. Only the model's own parameters and buffers are initializers. Other constants are nodes.
2. Every product with a weight is a MatMul on a weight stored [in, out], which runtimes pack at load and
   quantisers recognise. Its name ends in ".T" where that transposes PyTorch's.
3. The output projection alone stays [vocabulary, width]: it may be the embedding table too, and its tiles are then
   ranges of the same bytes.
4. The experts of a mixture get a weight each, and the tokens, sorted by expert, are split between them.
   That is faster than ONNX Runtime's MoE.
5. A recurrence is a Scan, and each layer's output is a named value.
"""

import functools
from collections.abc import Collection
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxloss.graph import cleanup, marks, projection, recurrence, weights
from onnxloss.graph.contract import LAYER_PREFIX
from onnxloss.graph.ops import Ops, input_of, replace

TRANSPOSED_SUFFIX = ".T"


def to_core(model: ir.Model, weight_names: Collection[str]) -> ir.Model:
    op = Ops(model.graph)
    for name, value in list(model.graph.initializers.items()):
        if name not in weight_names:
            value.replace_all_uses_with(op.constant(weights.to_array(value.const_value)))
    _drop_metadata(model)
    for node in list(model.graph):
        if node.op_type == "Gemm":
            _gemm_to_matmul(op, node)
    marks.lower(op, "ExpertMatMul", _split_experts)
    marks.lower(op, "Recurrence", recurrence.to_scan)
    marks.lower(op, "RunningMaximum", recurrence.running_maximum_to_scan)
    _name_layer_outputs(op)
    cleanup.finish(model)

    output_projection = projection.find_matrix(model.graph.outputs[0])
    projection_node = None if output_projection is None else output_projection.matmul
    for node in list(model.graph):
        if node.op_type == "MatMul" and node is not projection_node:
            _store_transposed(op, node)
    return cleanup.finish(model)


def _drop_metadata(model: ir.Model) -> None:
    """It holds stack traces, with the paths of the exporting machine."""
    graph = model.graph
    node_outputs = [value for node in graph for value in node.outputs]
    items: list[Any] = [model, graph, *graph, *node_outputs, *graph.inputs, *graph.initializers.values()]
    for item in items:
        item.metadata_props.clear()


def _name_layer_outputs(op: Ops) -> None:
    """`onnxloss check` reads these to find the first layer that diverges."""
    for node in marks.find(op.graph, "Layer"):
        named = op.Identity(node.inputs[0])
        replace(node.outputs[0], named)
        named.name = f"{LAYER_PREFIX}{node.attributes.get_int('index')}"
        op.graph.remove(node, safe=True)


def _gemm_to_matmul(op: Ops, node: ir.Node) -> None:
    attributes = node.attributes
    is_scaled = attributes.get_float("alpha", 1.0) != 1 or attributes.get_float("beta", 1.0) != 1
    if is_scaled or attributes.get_int("transA"):
        return
    activation, weight = node.inputs[:2]
    if attributes.get_int("transB", 0):
        weight = op.Transpose(weight, perm=[1, 0])
    result = op.MatMul(activation, weight)
    bias = node.inputs[2] if len(node.inputs) > 2 else None
    replace(node.outputs[0], result if bias is None else op.Add(result, bias))


def _store_transposed(op: Ops, matmul: ir.Node) -> None:
    """Rewrite MatMul(x, Transpose(W)) as MatMul(x, W.T), unless something needs W as it is."""
    transpose = input_of(matmul, 1).producer()
    if transpose is None or transpose.op_type != "Transpose":
        return
    weight = input_of(transpose, 0)
    data = weight.const_value
    if data is None or len(data.shape) != 2 or any(node.op_type != "Transpose" for node in weight.consumers()):
        return
    matmul.replace_input_with(1, op.weight(f"{weight.name}{TRANSPOSED_SUFFIX}", weights.transposed(data)))


def _split_experts(op: Ops, node: ir.Node) -> ir.Value:
    """Lower ExpertMatMul(tokens, stacked, counts; in_first) to one MatMul for each expert.

    `tokens` [visits, in] is sorted by expert, and `counts` [experts] says how many each has. `stacked` is
    [experts, in, out] if `in_first`, else [experts, out, in].
    """
    tokens, stacked, counts = (input_of(node, index) for index in range(3))
    data = stacked.const_value
    assert data is not None
    expert_count, *matrix_shape = data.shape.numpy()
    tokens_by_expert = op.node("Split", [tokens, counts], {"axis": 0}, outputs=expert_count)
    results = []
    for expert, own_tokens in enumerate(tokens_by_expert):
        matrix = weights.lazy(data.dtype, matrix_shape, functools.partial(_one_expert, data, expert))
        weight = op.weight(f"{stacked.name}.{expert}", matrix)
        if not node.attributes.get_int("in_first"):
            weight = op.Transpose(weight)
        results.append(op.MatMul(own_tokens, weight))
    return op.Concat(*results, axis=0)


def _one_expert(stacked: ir.TensorProtocol, expert: int) -> np.ndarray:
    return weights.to_view(stacked)[expert]
