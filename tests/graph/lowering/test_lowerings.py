"""The graphs and batches that other providers get, run on the CPU provider and compared with PyTorch."""

import dataclasses
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import onnxloss
from onnxloss.options.models import RunOptions
from onnxloss.runtime import lowered
from onnxloss.runtime.backends.cuda import CUDA, CUDA_WITHOUT_FLASH
from onnxloss.runtime.backends.others import OTHER
from onnxloss.runtime.backends.webgpu import WEBGPU
from onnxloss.scoring.request import Request
from support import lowerings, tiny, truth

PROVIDERS = {
    "cuda": CUDA,
    "cuda without flash": CUDA_WITHOUT_FLASH,
    "other": OTHER,
    "cuda in standard operators": CUDA.with_standard_operators(),
    "webgpu": WEBGPU,
    "webgpu in small blocks": dataclasses.replace(WEBGPU, buffer_bytes=2**16),
}
MODELS = [
    ("gpt2", {}),
    ("mistral", {"add_bos": True}),
    ("gpt2", {"precision": "fp16"}),
    ("mixtral", {"precision": "fp16"}),
    ("gpt_oss", {}),
    ("gemma2", {"precision": "fp16"}),
    ("phi3", {}),  # it cannot be packed, and padding must not carry a row past its rotary switch
]


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize(("model_type", "options"), MODELS)
def test_it_matches_pytorch(exported, model_type, options, provider):
    made = exported(model_type, **options)
    errors = lowerings.errors(made.torch, made.folder, PROVIDERS[provider])
    if model_type == "mixtral":  # rounding can send a token to another expert
        errors = np.sort(errors)[:-2]
    assert errors.max() < (2e-2 if "precision" in options else 5e-5)


@pytest.mark.parametrize(("model_type", "width"), [("mistral", 2**25), ("bloom", 24_576)])
def test_cuda_refuses_a_tensor_past_32_bits(exported, model_type, width):
    """Mistral's widest product has 64 numbers a token. Bloom's own attention has scores for each of 4 heads."""
    made = exported(model_type, add_bos=True)

    def offer(tokens):
        batch = SimpleNamespace(attention_shapes=[(1, tokens, tokens)])
        CUDA.refuse_batch(batch, made.model.engine.runner.signature, made.folder, RunOptions())

    offer(width * 7 // 8)
    with pytest.raises(onnxloss.OnnxLossError, match="smaller --window"):
        offer(width)


def test_a_gpu_gets_fused_rotations_and_an_activation_in_fp16(exported):
    made = exported("gemma2", precision="fp16")
    body = onnx.ModelProto.FromString(lowered.lower(made.folder, made.model.manifest, CUDA.lowering).body.content)
    producers = {output: node.op_type for node in body.graph.node for output in node.output}
    sources = {
        kind: [producers[node.input[0]] for node in body.graph.node if node.op_type == kind]
        for kind in ("RotaryEmbedding", "FastGelu")
    }
    assert sources == {"RotaryEmbedding": ["Reshape"] * 4, "FastGelu": ["MatMul"] * 2}  # and no Cast


def test_int8_in_signed_products_and_wide_tiles(tmp_path):
    model = tiny.model("gpt2", vocab_size=40_001, n_layer=1)
    made = onnxloss.load(onnxloss.export(model, tmp_path / "int8", precision="int8"))
    ids = np.random.default_rng(0).integers(0, 40_001, 100)
    for provider in (CUDA, OTHER):
        (found,) = lowerings.engine(made.folder, provider).answer([Request.next_tokens(ids)])
        assert np.abs(found["loss"] - truth.losses(model, ids)).mean() < 0.03


@pytest.mark.parametrize(("model_type", "options"), [*MODELS, ("gpt2", {"precision": "int8"})])
def test_other_providers_get_only_standard_operators(exported, model_type, options):
    made = exported(model_type, **options)
    parts = lowered.lower(made.folder, made.model.manifest, OTHER.lowering)
    for graph in (parts.body, *parts.heads.values()):
        model = onnx.ModelProto.FromString(graph.content)
        assert [opset.domain for opset in model.opset_import] == [""]
        assert all(onnx.defs.has(node.op_type) and node.op_type not in ("If", "Loop") for node in model.graph.node)
