"""Bring a freshly traced graph into the form of a core.

- Every product with a weight becomes a MatMul on a weight stored [in, out], which runtimes pack at load
  and quantisers recognise. Its name ends in ".T" where that transposes PyTorch's.
- The vocabulary matrix alone stays [vocabulary, width]: it may be the embedding too, and its tiles are then
  ranges of the same bytes.
- The experts of a mixture get a weight each, and the tokens, sorted by expert, are split between them.
- Only the model's own parameters and buffers are initializers.
"""

from collections.abc import Collection

import onnx_ir as ir

from onnxloss.graph import files, head, marks, recurrence
from onnxloss.graph.names import LAYER_PREFIX
from onnxloss.graph.ops import Ops, input_of, replace

TRANSPOSED = ".T"


def tidy(model: ir.Model, weight_names: Collection[str]) -> ir.Model:
    op = Ops(model.graph)
    for name, value in list(model.graph.initializers.items()):
        if name not in weight_names:
            value.replace_all_uses_with(op.constant(files.array(value.const_value)))
    for node in list(model.graph):
        node.metadata_props.clear()  # stack traces, with the paths of the exporting machine
        for value in node.outputs:
            value.metadata_props.clear()
        if node.op_type == "Gemm":
            _gemm_to_matmul(op, node)
    for value in (*model.graph.inputs, *model.graph.initializers.values()):
        value.metadata_props.clear()
    model.graph.metadata_props.clear()
    model.metadata_props.clear()

    marks.lower(op, "ExpertMatMul", _split_experts)
    marks.lower(op, "Recurrence", recurrence.to_scan)
    for node in marks.find(model.graph, "Layer"):
        replace(node.outputs[0], named := op.Identity(node.inputs[0]))
        named.name = f"{LAYER_PREFIX}{node.attributes.get_int('index')}"
        model.graph.remove(node, safe=True)
    files.finish(model)

    found = head.find(model.graph.outputs[0])
    for node in list(model.graph):
        if node.op_type == "MatMul" and (found is None or node is not found.matmul):
            _store_transposed(op, node)
    return files.finish(model)


def _gemm_to_matmul(op: Ops, node: ir.Node) -> None:
    get = node.attributes
    if get.get_int("transA", 0) or get.get_float("alpha", 1.0) != 1 or get.get_float("beta", 1.0) != 1:
        return
    x, weight, *bias = node.inputs
    product = op.MatMul(x, op.Transpose(weight, perm=[1, 0]) if get.get_int("transB", 0) else weight)
    replace(node.outputs[0], op.Add(product, bias[0]) if bias and bias[0] is not None else product)


def _store_transposed(op: Ops, matmul: ir.Node) -> None:
    transpose = input_of(matmul, 1).producer()
    if transpose is None or transpose.op_type != "Transpose":
        return
    weight = input_of(transpose, 0)
    data = weight.const_value
    if data is None or len(data.shape) != 2 or any(node.op_type != "Transpose" for node in weight.consumers()):
        return
    matmul.replace_input_with(1, op.weight(f"{weight.name}{TRANSPOSED}", transposed(data)))


def transposed(data: ir.TensorProtocol) -> ir.TensorProtocol:
    return files.lazy(data.dtype, data.shape.numpy()[::-1], lambda: files.array(data).T)


def _split_experts(op: Ops, node: ir.Node) -> ir.Value:
    """ExpertMatMul(tokens sorted by expert, weights [experts, ...], tokens for each expert; in_first)."""
    stacked = input_of(node, 1)
    data = stacked.const_value
    assert data is not None
    count, *shape = data.shape.numpy()
    products = []
    for expert, tokens in enumerate(op.node("Split", [node.inputs[0], node.inputs[2]], {"axis": 0}, count)):
        one = files.lazy(data.dtype, shape, lambda expert=expert: files.array(data)[expert])
        weight = op.weight(f"{stacked.name}.{expert}", one)
        products.append(op.MatMul(tokens, weight if node.attributes.get_int("in_first") else op.Transpose(weight)))
    return op.Concat(*products, axis=0)
