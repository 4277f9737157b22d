"""What only a CPU's body gets, compared with PyTorch. Each test also shows that the body has the nodes in question."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxloss
from onnxloss.runtime import installation, lowered
from onnxloss.runtime.backends.cpu import CPU
from onnxloss.scoring.request import Request
from onnxloss.store.manifest import read_manifest
from support import lowerings, tiny, truth

pytestmark = pytest.mark.slow
needs_the_kernel = pytest.mark.skipif(not installation.has_linear_attention(), reason="this ONNX Runtime lacks it")


def operators(folder, provider):
    body = lowered.lower(folder, read_manifest(folder), provider.lowering).body
    return [node.op_type for node in onnx.ModelProto.FromString(body.content).graph.node]


@needs_the_kernel
@pytest.mark.parametrize(
    ("model_type", "kernels", "scans"), [("qwen3_5_text", 1, 0), ("mamba2", 2, 0), ("mamba", 0, 2)]
)
def test_recurrences_with_and_without_the_kernel(exported, model_type, kernels, scans):
    made = exported(model_type)
    fused = made.model.engine.runner.backend
    found = operators(made.folder, fused)
    assert (found.count("LinearAttention"), found.count("Scan")) == (kernels, scans)
    assert operators(made.folder, CPU).count("Scan") == kernels + scans
    for provider in (fused, CPU):
        assert lowerings.errors(made.torch, made.folder, provider).max() < 5e-5


@needs_the_kernel
def test_a_decay_of_zero_has_no_finite_log(tmp_path):
    model = tiny.model("mamba2")
    for layer in model.backbone.layers:
        layer.mixer.A_log.data[0] = 20
    made = onnxloss.load(onnxloss.export(model, tmp_path / "onnx"))
    provider = made.engine.runner.backend
    assert "LinearAttention" in operators(made.folder, provider)
    assert lowerings.errors(model, made.folder, provider).max() < 5e-5


def test_a_product_whose_rows_would_clash_is_split(tmp_path):
    model = tiny.model("llama", intermediate_size=1024)
    folder = onnxloss.export(model, tmp_path / "onnx")
    provider = CPU.with_lowering(uneven_rows=True)
    assert (operators(folder, provider).count("Gemm"), operators(folder, CPU).count("Gemm")) == (2, 0)
    assert lowerings.errors(model, folder, provider).max() < 5e-5


def test_int8_of_an_earlier_release_gets_no_new_kernel():
    """A kernel would change last bits, and the rounding would carry that into its scores."""
    stored = Path(__file__).parents[2] / "fixtures" / "format-1"
    assert "RotaryEmbedding" in operators(stored / "fp32", CPU)
    assert "RotaryEmbedding" not in operators(stored / "int8", CPU)


@pytest.mark.parametrize("length", [2, 100])
def test_int8_experts_even_if_some_get_no_token(exported, length):
    """One token visits two of the four experts. Rounding may send a few tokens to another."""
    made = exported("mixtral", precision="int8")
    ids = np.random.default_rng(0).integers(3, tiny.VOCABULARY, length)
    (found,) = made.model.engine.answer([Request.next_tokens(ids)])
    assert np.quantile(np.abs(found["loss"] - truth.losses(made.torch, ids)), 0.9) < 0.1
