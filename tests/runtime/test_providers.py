"""CUDA is never the CPU in silence. These stand in for the GPU's absence or faults; test_cuda.py uses a real one."""

from types import SimpleNamespace

import onnxruntime
import pytest

import onnxloss
from onnxloss.runtime import installation


@pytest.fixture
def gpu_wheel(monkeypatch):
    """A CPU runtime that claims to be the GPU wheel."""
    monkeypatch.setattr(installation, "wheels", lambda: {"onnxruntime-gpu": "1.32.0"})
    monkeypatch.setattr(
        onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider", "CPUExecutionProvider"]
    )
    monkeypatch.setattr(installation, "wheel_cuda_version", lambda: 13)
    return lambda version: monkeypatch.setattr(installation, "driver_version", lambda: version)


@pytest.mark.skipif("CUDAExecutionProvider" in onnxruntime.get_available_providers(), reason="this wheel has CUDA")
@pytest.mark.parametrize("command", ["perplexity", "score", "check", "compare", "export", "eval"])
def test_the_cpu_wheel_refuses_cuda_with_the_fix(command, gpt2, cli, tmp_path):
    rest = {"check": [], "compare": [gpt2.folder, "-"], "export": ["-o", tmp_path / "out"], "eval": ["--tasks", "a"]}
    error = cli(command, gpt2.source, *rest.get(command, ["-"]), "--provider", "cuda:1", input="a b", status=2).err
    assert 'pip install ".[gpu]"' in error


@pytest.mark.parametrize(
    ("driver", "message"),
    [
        (None, "no NVIDIA driver"),
        ((12, 4), "built for CUDA 13, and the driver runs up to CUDA 12.4"),
        ((13, 0), "libraries did not load"),
    ],
)
def test_the_gpu_wheel_without_a_usable_gpu(gpu_wheel, driver, message, gpt2, cli):
    gpu_wheel(driver)
    assert message in cli("perplexity", gpt2.folder, "--text", "a b", "--provider", "cuda", status=2).err
    assert message in cli("doctor", "--json", status=1).json()["problems"][0]


def test_settings_and_a_heavy_node_on_the_cpu(gpu_wheel, gpt2, monkeypatch):
    gpu_wheel((13, 0))
    asked, real = [], onnxruntime.InferenceSession

    def all_on_the_cpu(source, settings, providers, enable_fallback):
        asked.append((providers[0], enable_fallback))
        session = real(source, settings, providers=["CPUExecutionProvider"])
        kept = {
            name: getattr(session, name) for name in ("get_inputs", "get_outputs", "get_provider_graph_assignment_info")
        }
        return SimpleNamespace(get_providers=lambda: ["CUDAExecutionProvider"], **kept)

    monkeypatch.setattr(onnxruntime, "InferenceSession", all_on_the_cpu)
    with pytest.warns(onnxloss.OnnxLossWarning, match="run on the CPU") as caught:
        onnxloss.load(gpt2.folder, provider="cuda", device=2)
    body_warning, head_warning = (str(warning.message) for warning in caught)
    assert "2 MultiHeadAttention" in body_warning and "Gemm" in head_warning
    assert asked == [(("CUDAExecutionProvider", {"device_id": "2", "use_tf32": "0"}), 0)] * 2


def test_two_wheels(gpt2, cli, monkeypatch):
    monkeypatch.setattr(installation, "wheels", lambda: {"onnxruntime": "1", "onnxruntime-gpu": "1"})
    installation.runtime.cache_clear()
    fix = "pip uninstall -y onnxruntime onnxruntime-gpu"
    assert fix in cli("perplexity", gpt2.folder, "--text", "a b", status=2).err
    assert fix in cli("doctor", status=1).out
