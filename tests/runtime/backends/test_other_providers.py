"""OpenVINO, with real values: as a plugin, and built into an ONNX Runtime wheel."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import onnxloss
from support import corpora, truth

pytestmark = pytest.mark.slow
BUILD = Path(__file__).parents[3] / "build" / "openvino"
CPU_INFO = Path("/proc/cpuinfo")


@pytest.fixture(params=["plugin", "wheel"])
def openvino(request):
    """Runs a command on OpenVINO. The folder of that name goes in front of the installed packages."""
    if not (BUILD / ".ready").exists():
        pytest.skip("needs OpenVINO (make openvino, on x86-64 Linux)")
    launcher = os.environ.get("PLUGIN_LAUNCHER", "").split() if request.param == "plugin" else []
    if request.param == "plugin" and not launcher and "GenuineIntel" not in CPU_INFO.read_text():
        pytest.skip("the plugin takes only Intel's CPUs; PLUGIN_LAUNCHER='qemu-x86_64 -cpu Haswell' emulates one")

    def run(*arguments, status=0):
        command = [*launcher, sys.executable, "-m", "onnxloss", *map(str, arguments), "--provider", "openvino"]
        environment = {**os.environ, "PYTHONPATH": str(BUILD / request.param)}
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert result.returncode == status, result.stdout + result.stderr
        return result

    return run


def test_losses_ranks_and_entropy_are_pytorchs(openvino, mistral, tmp_path):
    corpus = corpora.write(tmp_path / "in.jsonl", 30)
    flags = ("--rank", "--entropy", "--provider-option", "device_type=CPU")
    result = openvino("score", mistral.folder, corpus, *flags)
    assert "to the CPU" not in result.stderr
    for row, text in zip(map(json.loads, result.stdout.splitlines()), corpora.texts(30), strict=True):
        ids = mistral.words(text).input_ids
        logits, tokens = truth.logits(mistral.torch, ids)[:-1], row["per_token"][1 - len(ids) :]
        assert row["nll"] == pytest.approx(truth.losses(mistral.torch, ids).sum(), abs=1e-3)
        entropies = torch.distributions.Categorical(logits=logits).entropy()
        np.testing.assert_allclose([token["entropy"] for token in tokens], entropies, atol=1e-4)
        ranks = 1 + (logits > logits[range(len(logits)), ids[1:], None]).sum(-1)
        np.testing.assert_allclose([token["rank"] for token in tokens], ranks, atol=1)  # neighbours tie in rounding


@pytest.mark.parametrize("options", [{}, {"precision": "fp16"}, {"precision": "int8"}])
def test_check_passes(openvino, exported, options, tmp_path):
    folder, reference = exported("gpt2", **options).folder, tmp_path / "reference.npz"
    onnxloss.check(folder, save_reference=reference)
    report = json.loads(openvino("check", folder, "--reference-file", reference, "--json").stdout)
    assert report["passed"] and any(case["name"].startswith("runner on openvino") for case in report["cases"])


def test_a_device_that_is_not_there_is_refused(openvino, gpt2):
    result = openvino("perplexity", gpt2.folder, "--text", "a b", "--provider-option", "device_type=FPGA", status=2)
    assert "has no device 'FPGA'" in result.stderr or "takes no node" in result.stderr


@pytest.mark.parametrize("openvino", ["wheel"], indirect=True)  # the plugin gets this one right
def test_an_architecture_that_it_gets_wrong_is_refused(openvino, exported):
    folder = exported("deepseek_v4").folder
    result = openvino("perplexity", folder, "--text", "the cat sat", status=2)
    assert "does not give this model's right answers" in result.stderr and not result.stdout
