"""The graph that a GPU would get, checked where there is none."""

import numpy as np
import onnx
import pytest

from onnxloss.runtime import lowered
from onnxloss.runtime.providers import CUDA, RunOptions
from onnxloss.runtime.runner import Reduction, Runner
from onnxloss.scoring import batching, tensors
from onnxloss.scoring.engine import Engine
from onnxloss.scoring.request import Request
from support import tiny, truth

T = onnx.TensorProto
REAL, BOOL = {T.FLOAT, T.FLOAT16}, {T.BOOL}
NUMBERS = REAL | {T.INT32, T.INT64}
# From the CUDA section of ONNX Runtime's docs/OperatorKernels.md (commit 008eeb96): the operators that have a
# kernel at opset 18 (version 1 in com.microsoft), and which of the types that we use each takes as its data.
KERNELS = {
    name: types
    for names, types in {
        "Cast Concat Expand Flatten Gather GatherElements Identity Reshape Shape Slice Split Squeeze": NUMBERS | BOOL,
        "Transpose Unsqueeze Equal": NUMBERS | BOOL,
        "Add Sub Mul Div Max Min Mod Neg Pow Greater GreaterOrEqual Less LessOrEqual": NUMBERS,
        "ReduceMax ReduceSum TopK CumSum Where": NUMBERS,
        "ArgMax Cos Sin Erf Exp Log Sqrt Sigmoid Tanh Softmax LogSoftmax MatMul Gemm": REAL,
        "LayerNormalization SimplifiedLayerNormalization": REAL,
        "com.microsoft.FastGelu com.microsoft.Gelu com.microsoft.MultiHeadAttention": REAL,
        "Clip": REAL | {T.INT64},
        "ReduceMean": REAL | {T.INT32},
        "Range": {T.FLOAT, T.INT32, T.INT64},
        "ConstantOfShape": {T.INT64},
        "And Or Not If": BOOL,
    }.items()
    for name in names.split()
}
MODELS = [
    ("gpt2", {}),
    ("mistral", {"add_bos": True}),
    ("gpt2", {"precision": "fp16"}),
    ("mixtral", {"precision": "fp16"}),
    ("gpt_oss", {}),
]


@pytest.mark.parametrize(("model_type", "options"), MODELS)
def test_it_matches_pytorch_on_the_cpu(exported, model_type, options):
    made = exported(model_type, **options)
    engine = Engine(Runner(made.folder, made.model.manifest, RunOptions(), tuned_for=CUDA))
    ids, mask = truth.padded([tiny.CONTEXT, 150, 120, 140, 33, 33, 20, 2] * 2, tiny.VOCABULARY, left=[4])
    ids[1, :50] = ids[0, :50]
    errors = np.abs(
        tensors.loss(engine, tensors.Tensors(ids, mask, ids)).token_loss - truth.token_loss(made.torch, ids, mask)
    )
    assert np.quantile(errors, 0.99) < 2e-2 if "precision" in options else errors.max() < 5e-5

    # Only integers go to the device, and for a loss only two values a target come back.
    runner = engine.runner
    assert {value.type for value in runner.open().body.inputs.values()} == {"tensor(int64)"}
    batch = next(batching.plan([Request.next_tokens(ids[0])], engine.layout)).batch
    returned = []
    run_head = runner.open().head.run
    runner.open().head.run = lambda feeds: returned.append(run_head(feeds)) or returned[-1]
    runner.run(batch, Reduction.LOSS)
    assert {name: x.size for name, x in returned[0].items() if x.size} == dict.fromkeys(("loss", "greedy"), 159)


def without_a_kernel(model):
    """Types are followed through the graph by hand, since onnx knows nothing of com.microsoft."""
    assert {(opset.domain, opset.version) for opset in model.opset_import} <= {("", 18), ("com.microsoft", 1)}
    return nodes_without_a_kernel(model.graph, {})


def nodes_without_a_kernel(graph, outer_types):
    types = outer_types | {value.name: value.type.tensor_type.elem_type for value in graph.input}
    types |= {weight.name: weight.data_type for weight in graph.initializer}
    missing = set()
    for node in graph.node:
        attributes = {attribute.name: attribute for attribute in node.attribute}
        if node.op_type == "Constant":
            (value,) = attributes.values()
            types[node.output[0]] = value.t.data_type or (T.FLOAT if "float" in value.name else T.INT64)
            continue
        data = types[node.input[node.op_type == "Where"]] if node.input else None
        if data not in KERNELS.get(".".join(filter(None, (node.domain, node.op_type))), ()):
            missing.add((node.op_type, data))
        if node.op_type == "If":
            for branch in attributes.values():
                missing |= nodes_without_a_kernel(branch.g, types)
        elif node.op_type == "Cast":
            data = attributes["to"].i
        elif node.op_type == "ConstantOfShape":
            data = attributes["value"].t.data_type
        elif node.op_type in ("Shape", "ArgMax"):
            data = T.INT64
        elif node.op_type.startswith(("Equal", "Greater", "Less")):
            data = T.BOOL
        types |= dict.fromkeys(node.output, data) | ({node.output[1]: T.INT64} if node.op_type == "TopK" else {})
    return missing


@pytest.mark.parametrize(("model_type", "options"), MODELS)
def test_every_node_has_a_cuda_kernel(exported, model_type, options):
    made = exported(model_type, **options)
    assert without_a_kernel(onnx.load(made.folder / "model.onnx")) == set()
    parts = lowered.lower(made.folder, made.model.manifest, CUDA.lowering)
    for graph in (parts.body, parts.head):
        assert without_a_kernel(onnx.ModelProto.FromString(graph.content)) == set()


def test_the_table_can_fail(exported):
    missing = without_a_kernel(onnx.load(exported("gpt2", precision="int8").folder / "model.onnx"))
    assert ("MatMulIntegerToFloat", T.FLOAT) in missing or ("MatMulIntegerToFloat", T.UINT8) in missing
