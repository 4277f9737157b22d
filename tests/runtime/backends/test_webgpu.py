"""What is particular to WebGPU: `make test-webgpu`. test_on_a_device.py has most of its values."""

import dataclasses
import json

import numpy as np
import pytest

import onnxloss
from onnxloss.graph.contract import AttentionLowering
from onnxloss.runtime import backends
from onnxloss.runtime.backends.backend import Backend
from onnxloss.runtime.backends.webgpu import LEAST_LIMIT, WEBGPU, WebGpu
from onnxloss.testing import assert_parity
from support import lowerings, tiny, truth

pytestmark = pytest.mark.webgpu
SMALLEST_DEVICE = {"maxStorageBufferBindingSize": LEAST_LIMIT}


@pytest.fixture
def traced(monkeypatch, tmp_path):
    """Loads a model. Calling the result gives each node that has run since: its operator, and its outputs' sizes."""

    def load(folder):
        onnxloss.load(folder, "webgpu", provider_options=SMALLEST_DEVICE)  # so that its proof is not traced
        sessions = []

        def open_with_profile(backend, graph, settings, *rest):
            settings.enable_profiling, settings.profile_file_prefix = True, str(tmp_path / f"profile{len(sessions)}")
            sessions.append(Backend.open(backend, graph, settings, *rest))
            return sessions[-1]

        def nodes():
            events = [event for own in sessions for event in json.loads((tmp_path / own.end_profiling()).read_text())]
            ran = [event["args"] for event in events if "output_type_shape" in event["args"]]
            return [
                (node["op_name"], node["provider"], int(node["output_size"]), node["output_type_shape"]) for node in ran
            ]

        monkeypatch.setattr(WebGpu, "open", open_with_profile)
        return onnxloss.load(folder, "webgpu", provider_options=SMALLEST_DEVICE), nodes

    return load


def test_hidden_states_stay_on_the_device(traced, exported):
    made = exported("gemma2", precision="fp16")
    model, nodes = traced(made.folder)
    model.score(["the cat sat on the mat " * 20, "the dog ran"], rank=True, entropy=True)
    ran = nodes()
    assert sum(name == "MatMul" for name, *_ in ran) > 10
    assert not [shapes for name, _, _, shapes in ran if name == "MemcpyToHost" and "float" in str(shapes)]


def test_a_long_window_stays_within_one_buffer(traced, tmp_path):
    """Taken whole, its scores would be 2.5 times the limit."""
    model = tiny.model("mistral", max_position_embeddings=8192, sliding_window=3000, num_hidden_layers=1, head_dim=8)
    loaded, nodes = traced(onnxloss.export(model, tmp_path / "out"))
    ids = np.random.default_rng(0).integers(0, tiny.VOCABULARY, 4500)
    np.testing.assert_allclose(loaded.loss(ids[None]).token_loss[0, 1:], truth.losses(model, ids), atol=2e-4)
    ran = nodes()
    assert LEAST_LIMIT / 2 < max(size for _, _, size, _ in ran) <= LEAST_LIMIT
    assert not [name for name, where, *_ in ran if name in ("MatMul", "Softmax") and where.startswith("CPU")]


@pytest.mark.filterwarnings("ignore:Out of memory with")
def test_a_models_own_attention_never_exceeds_a_buffer(tmp_path):
    """ONNX Runtime's softmax would then be wrong, without an error. Two rows are run apart, and one is refused."""
    model = tiny.model("bloom", n_head=16, n_layer=1)
    folder = onnxloss.export(model, tmp_path / "out", context=4096)
    loaded = onnxloss.load(folder, "webgpu", provider_options=SMALLEST_DEVICE, batch_tokens=4096)
    ids, mask = truth.padded([1200, 1200], tiny.VOCABULARY)
    np.testing.assert_allclose(loaded.loss(ids).token_loss, truth.token_loss(model, ids, mask), atol=2e-4)
    with pytest.raises(onnxloss.OnnxLossError, match="more than one buffer"):
        loaded.loss(ids.reshape(1, -1)[:, :1500])


def test_its_fused_kernels_are_caught_by_the_proof(gpt2, monkeypatch):
    """A causal MultiHeadAttention is really wrong there. If this fails, the plugin has mended that."""

    class WithKernels(WebGpu):
        def with_standard_operators(self):
            return WEBGPU

    fused = dataclasses.replace(WEBGPU.lowering, attention=AttentionLowering.GPU_KERNELS)
    monkeypatch.setitem(backends._BY_NAME, "webgpu", WithKernels(**vars(WEBGPU) | {"lowering": fused}))
    with pytest.warns(onnxloss.OnnxLossWarning, match="failed its proof.* nats from PyTorch's"):
        loaded = onnxloss.load(gpt2.folder, "webgpu")
    assert lowerings.errors_of(gpt2.torch, loaded.engine).max() < 1e-4


def test_check_passes(mistral):
    assert_parity(mistral.folder, provider="webgpu")


def test_it_needs_no_pytorch(mistral, python, tmp_path, monkeypatch):
    monkeypatch.setenv("ONNXLOSS_CACHE", str(tmp_path))
    code = "import sys, onnxloss; print(onnxloss.load(sys.argv[1], 'webgpu').score(['the cat sat'])[0].nll)"
    result = python(code, mistral.folder, without=["torch", "transformers"])
    assert float(result.stdout) == pytest.approx(
        truth.losses(mistral.torch, mistral.words("the cat sat").input_ids).sum(), abs=1e-4
    )
    assert len(list(tmp_path.glob("proofs/*"))) == 1


def test_no_mask_gets_another_masks_shader(exported, t5):
    """ModernBERT has two masks that broadcast unlike. T5 and BLOOM have one each, and share a process here."""
    ids = np.arange(3, 35)[None]
    models = [exported("modernbert", task="masked"), t5, exported("bloom")]
    loaded = [onnxloss.load(made.folder, "webgpu") for made in models]
    for made, model in zip(models, loaded, strict=True):
        expected = truth.own_token_loss(made.torch, input_ids=ids, labels=ids)[1]
        assert model.loss(ids, labels=ids).loss == pytest.approx(expected, abs=1e-5)


def test_threads_may_share_it(gpt2, python):
    """In a process of its own, since the fault is a crash. Two threads share a model, and two load and drop theirs."""
    code = """
import sys, onnxloss
from concurrent.futures import ThreadPoolExecutor
shared = onnxloss.load(sys.argv[1], "webgpu")
def work(number):
    model = shared if number % 2 else onnxloss.load(sys.argv[1], "webgpu")
    return [model.loss([list(range(3, 40))]).loss for _ in range(5)]
print(*(loss for losses in ThreadPoolExecutor(4).map(work, range(16)) for loss in losses))
"""
    result = python(code, gpt2.folder)
    assert result.returncode == 0, result.stderr
    expected = [truth.losses(gpt2.torch, range(3, 40)).mean()] * 80
    np.testing.assert_allclose(list(map(float, result.stdout.split())), expected, atol=1e-5)
