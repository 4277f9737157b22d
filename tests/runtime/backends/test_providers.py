"""Choosing a provider. None is the CPU in silence, and a lack of memory is never the model's fault."""

import onnxruntime
import pytest
import torch

import onnxloss
from onnxloss.errors import OutOfMemoryError
from onnxloss.runtime import installation
from onnxloss.runtime.backends import cuda_driver, placement
from onnxloss.runtime.runner import Runner
from support import corpora


@pytest.fixture
def gpu_wheel(monkeypatch):
    """A CPU runtime that claims to be the GPU wheel."""
    monkeypatch.setattr(installation, "wheels", lambda: {"onnxruntime-gpu": "1.32.0"})
    monkeypatch.setattr(
        onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider", "CPUExecutionProvider"]
    )
    monkeypatch.setattr(cuda_driver, "wheel_cuda_version", lambda: 13)
    return lambda version: monkeypatch.setattr(cuda_driver, "driver_version", lambda: version)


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


@pytest.mark.skipif("AzureExecutionProvider" not in onnxruntime.get_available_providers(), reason="not in this wheel")
def test_what_a_provider_leaves_to_the_cpu(gpt2, cli, monkeypatch):
    """This one takes no node at all. That is refused for a body, and only named for a head."""
    error = cli("perplexity", gpt2.folder, "--text", "the cat sat", "--provider", "azure", status=2).err
    assert "The azure provider takes no node of this model" in error

    find = placement.heavy_nodes_on_cpu
    monkeypatch.setattr(placement, "heavy_nodes_on_cpu", lambda session, title, may_all_be: find(session, title, True))
    result = cli("check", gpt2.folder, "--provider", "azure", "--json")
    message = "The azure provider leaves these nodes to the CPU: 1 Gemm, 1 LogSoftmax."
    assert message in result.err and message in result.json()["notes"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--provider", "tpu"], "Unknown provider 'tpu'. Choose one of: cpu, cuda, cuda:N"),
        (["--provider", "cpu:1"], "Unknown provider 'cpu:1'"),
        (["--provider-option", "a=1"], "The CPU takes no --provider-option"),
        (["--provider", "cuda", "--provider-option", "a"], "takes KEY=VALUE"),
        (["--provider", "cuda", "--provider-option", "a=1", "--provider-option", "a=2"], "gives a two values"),
    ],
)
@pytest.mark.parametrize("command", ["score", "check"])
def test_bad_providers_and_options(gpt2, cli, command, flags, message):
    assert message in cli(command, gpt2.folder, *["-"] * (command == "score"), *flags, input="a b", status=2).err


def test_a_ray_driver_needs_no_gpu(gpt2, cli, tmp_path, monkeypatch):
    def workers(address, model, *rest):
        raise onnxloss.OnnxLossError(f"The workers got {model.engine.runner.options.provider}.")

    monkeypatch.setattr("onnxloss.corpus.run.cluster.score", workers)
    corpus = corpora.write(tmp_path / "in.jsonl", 3)
    assert (
        "The workers got cuda"
        in cli("score", gpt2.folder, corpus, "--ray", "local", "--provider", "cuda", status=2).err
    )


def test_no_memory_in_the_self_check_is_not_a_reason_to_stop_packing(gpt2, tmp_path, monkeypatch):
    run = Runner.run

    def too_small_for_packed_rows(runner, batches, reduction):
        if not all(batch.has_one_text_a_row for batch in batches):
            raise OutOfMemoryError("Out of memory.")
        return run(runner, batches, reduction)

    monkeypatch.setattr(Runner, "run", too_small_for_packed_rows)
    with pytest.raises(OutOfMemoryError, match=r"^Out of memory while checking runner on cpu"):
        onnxloss.export(gpt2.source, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("longest", [0, 100])
def test_no_memory_in_pytorch_is_not_the_models_fault(longest, tmp_path):
    class Greedy(torch.nn.Module):
        def forward(self, input_ids):
            if not torch.compiler.is_exporting() and input_ids.shape[1] > longest:
                torch.empty(2**60, dtype=torch.uint8)
            return torch.nn.functional.one_hot(input_ids, 50).float()

    with pytest.raises(OutOfMemoryError, match=r"^Out of memory while PyTorch ran"):
        onnxloss.export(Greedy(), tmp_path / "out", context=200)


def test_two_wheels(gpt2, cli, monkeypatch):
    monkeypatch.setattr(installation, "wheels", lambda: {"onnxruntime": "1", "onnxruntime-gpu": "1"})
    installation.runtime.cache_clear()
    fix = "pip uninstall -y onnxruntime onnxruntime-gpu"
    assert fix in cli("perplexity", gpt2.folder, "--text", "a b", status=2).err
    assert fix in cli("doctor", status=1).out
