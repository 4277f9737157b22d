"""What users are told when a GPU cannot do the work, from the real onnxruntime-gpu on the stand-in."""

import json

import numpy as np
import onnx
import pytest
import torch
from onnxruntime import quantization

import onnxloss
import standin
from support import corpora, signatures
from support.stage_lines import without_stages

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not standin.IS_BUILT, reason=standin.MISSING)]
needs_cpu_torch = pytest.mark.skipif(
    torch.version.cuda is not None, reason="PyTorch would load the stand-in as its CUDA"
)
ON_CUDA = ("--provider", "cuda")
REGARDLESS = ("--allow", "provider-mismatch")
TEXT = ("--text", "the cat sat")


def refusal(result):
    assert result.returncode == 2, result.stdout + result.stderr
    return result.stderr.splitlines()[-1]


def test_doctor_scores_a_model():
    """The stand-in gives a loss of 0 for every token, so it must not pass."""
    with_cudnn, without = (standin.command("doctor", "--json", with_cudnn=has) for has in (True, False))
    assert (with_cudnn.returncode, without.returncode) == (1, 1)
    assert "losses differ from the CPU's" in json.loads(with_cudnn.stdout)["problems"][0]
    (problem,) = json.loads(without.stdout)["problems"]
    assert "cuDNN is unavailable" in problem and 'pip install ".[gpu]"' in problem and "_src" not in problem


@pytest.mark.parametrize(
    ("flags", "settings", "message"),
    [
        (ON_CUDA, {"memory_mib": 0}, "Out of memory while loading the model's weights onto the GPU"),
        (ON_CUDA, {"with_cudnn": False}, "CUDA is not usable: cuDNN is unavailable"),
        (("--provider", "cuda:1"), {}, "there is no GPU 1"),
        ((*ON_CUDA, "--provider-option", "speed=high"), {}, 'Unknown provider option: "speed"'),
        ((*ON_CUDA, "--provider-option", "device_id=0"), {}, "Use --provider cuda:N"),
    ],
)
def test_the_cause_is_named(gpt2, flags, settings, message):
    result = standin.command("perplexity", gpt2.folder, *TEXT, *flags, **settings)
    assert (
        message in refusal(result) and len(result.stderr.splitlines()) <= 2
    )  # the first may say that the proof begins


def test_a_small_gpu_gets_smaller_batches(gpt2, tmp_path):
    corpus = corpora.write(tmp_path / "in.jsonl", 1000)
    result = standin.command("score", gpt2.folder, corpus, *ON_CUDA, *REGARDLESS, memory_mib=16)
    assert result.returncode == 0 and len(result.stdout.splitlines()) == 1000, result.stderr
    assert "Out of memory with" in result.stderr and "--batch-tokens" in result.stderr


@needs_cpu_torch
def test_a_full_gpu_is_no_verdict_on_the_model(gpt2, tmp_path):
    """It is fp16, where other libraries have most to say. None of that may show."""
    flags = (*TEXT, *ON_CUDA, "--precision", "fp16")
    result = standin.command("perplexity", gpt2.source, *flags, memory_mib=1, ONNXLOSS_CACHE=str(tmp_path))
    assert refusal(result).startswith("Error: Out of memory")
    assert [line.split()[0] for line in without_stages(result.stderr)] == ["Preparing", "Proving", "Error:"]
    assert not list(tmp_path.glob("proofs/*"))


def test_a_gpu_with_wrong_results_gives_no_figure_unless_that_is_allowed(gpt2):
    refused = standin.command("perplexity", gpt2.folder, *TEXT, *ON_CUDA, "--json")
    assert "nats from PyTorch's" in refusal(refused) and "--allow provider-mismatch" in refusal(refused)
    allowed = standin.command("perplexity", gpt2.folder, *TEXT, *ON_CUDA, *REGARDLESS, "--json")
    assert "provider-mismatch" in [notice["kind"] for notice in json.loads(allowed.stdout)["notices"]]
    assert "Proving" not in allowed.stderr


@needs_cpu_torch
def test_a_gpu_with_wrong_results_fails_the_export_and_does_not_blame_the_model(gpt2, tmp_path):
    result = standin.command("export", gpt2.source, "-o", tmp_path / "out", *ON_CUDA)
    assert "right in fp32 on the CPU, but not in fp32 on cuda" in refusal(result)
    assert not (tmp_path / "out").exists()


def test_quantised_products_without_a_kernel_are_refused(tmp_path):
    file = signatures.write("optimum", tmp_path)
    quantization.quantize_dynamic(onnx.load(file), file)
    folder = onnxloss.attach(file, tmp_path / "ours")
    assert "would leave these to the CPU" in refusal(standin.command("perplexity", folder, *TEXT, *ON_CUDA))


def test_a_forked_process_is_refused(gpt2):
    code = """
import os, sys, onnxloss
model = onnxloss.load(sys.argv[1], "cuda", allow="provider-mismatch")
if os.fork():
    os.wait()
else:
    model.score("the cat")
"""
    assert 'Start workers with "spawn"' in standin.run("-c", code, gpt2.folder).stderr


def test_ray_workers_run_on_their_gpus(gpt2, tmp_path):
    corpus = corpora.write(tmp_path / "in.jsonl", 20)
    command, cluster = (
        ("score", gpt2.folder, corpus, "--ray", "local", *ON_CUDA),
        {"RAY_OVERRIDE_RESOURCES": '{"GPU": 1}'},
    )
    assert "On a Ray worker: CUDA does not give" in standin.command(*command, **cluster).stderr
    result = standin.command(*command, *REGARDLESS, **cluster)
    assert result.returncode == 0 and "CUDA does not give" in result.stderr, result.stderr
    rows = [json.loads(line) for line in result.stdout.splitlines()]
    assert [row["id"] for row in rows] == list(range(20))
    np.testing.assert_array_equal([row["nll"] for row in rows], 0)  # the stand-in's answer, and not the CPU's
