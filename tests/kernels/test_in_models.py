"""The kernels inside ONNX Runtime, and the path without them."""

import dataclasses
import json
import platform
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest

import onnxloss
from onnxloss.corpus.run import chunk_scoring
from onnxloss.kernels import build
from onnxloss.options.models import RunOptions
from onnxloss.runtime import backends, kernel_library
from onnxloss.runtime.runner import Runner
from onnxloss.scoring.engine import Engine
from onnxloss.scoring.request import Request
from support import corpora, tiny, truth

MODELS = {
    "gpt2": ({}, {"TreeAttention", "Activate"}),
    "mistral": ({"add_bos": True}, {"TreeAttention", "Activate"}),
    "bert": ({"task": "masked"}, {"BiasedAttention", "Activate"}),
    "t5": ({"task": "seq2seq"}, {"BiasedAttention"}),
}


def operators(graph):
    return {node.op_type for node in onnx.ModelProto.FromString(graph.content).graph.node}


def loaded(folder, own_kernels, threads=None):
    model, options = onnxloss.load(folder), RunOptions(threads=threads)
    backend = backends.of(options).with_lowering(own_kernels=own_kernels)
    model.engine = Engine(Runner(model.folder, model.manifest, options, backend))
    return model


def test_they_are_built():
    assert kernel_library.describe() in kernel_library.instruction_sets()


@pytest.mark.parametrize("own_kernels", [True, False])
@pytest.mark.parametrize("name", MODELS)
def test_both_paths_equal_pytorch(exported, name, own_kernels):
    keywords, kernels = MODELS[name]
    made = exported(name, **keywords)
    model = loaded(made.folder, own_kernels)
    assert truth.worst_error(made.torch, model) < 5e-5
    in_body = operators(model.engine.runner._lowered.body)
    assert (kernels <= in_body and "Softmax" not in in_body) == own_kernels == (model.kernels is not None)
    stored = (onnx.load(made.folder / file, format="protobuf") for file in ("model.onnx", "onnxloss.graph"))
    assert not any("kernels" in node.domain for graph in stored for node in graph.graph.node)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "task"),
    [("gpt2", "causal"), ("llama", "causal"), ("gemma2", "causal"), ("mixtral", "causal"), ("bert", "masked")],
)
def test_int8_is_as_near_pytorch_as_without_them(exported, name, task):
    made = exported(name, task=task, precision="int8")
    ids, mask = truth.padded([150] * 8, tiny.VOCABULARY)
    batch = {"input_ids": ids, "attention_mask": mask, "labels": ids}
    expected = (
        truth.token_loss(made.torch, ids, mask) if task == "causal" else truth.own_token_loss(made.torch, **batch)[0]
    )
    models = [loaded(made.folder, own_kernels) for own_kernels in (True, False)]
    with_them, without = (np.median(np.abs(model.loss(**batch).token_loss - expected)) for model in models)
    assert with_them < 1.15 * without < 0.05
    lowered = models[0].engine.runner._lowered
    for graph in (lowered.body, lowered.heads["LOSS"]):
        assert not operators(graph) & {"QuantizeLinear", "MatMulIntegerToFloat", "FastGelu"}


def test_the_bits_are_the_same_at_any_thread_count(mistral):
    ids, mask = truth.padded([160, 150, 90, 7], tiny.VOCABULARY)
    first, *others = (
        loaded(mistral.folder, True, threads).logprobs(ids, attention_mask=mask, top_k=5) for threads in (1, 2, 5)
    )
    np.testing.assert_allclose(-first.logprob, truth.token_loss(mistral.torch, ids, mask), atol=2e-5)
    for other in others:
        for name in ("logprob", "entropy", "variance", "top_logprobs"):
            np.testing.assert_array_equal(getattr(other, name), getattr(first, name))


def test_a_kernels_error_reaches_python(gpt2):
    runner = gpt2.model.engine.runner
    request = Request.next_tokens(np.arange(5))
    (planned,) = gpt2.model.engine.task.plan([request], gpt2.model.engine.layout)
    with pytest.raises(onnxloss.OnnxLossError, match="a depth is out of range"):
        runner.run_bodies([dataclasses.replace(planned.batch, depths=planned.batch.depths - 1)])


@pytest.mark.slow
@pytest.mark.parametrize("choice", ["off", *kernel_library.instruction_sets()])
def test_the_variable_chooses_the_path_and_results_name_it(gpt2, monkeypatch, choice):
    monkeypatch.setenv("ONNXLOSS_KERNELS", choice)
    command = [sys.executable, "-m", "onnxloss", "perplexity", gpt2.folder, "--text", "the cat sat", "--json"]
    result = json.loads(subprocess.check_output(command))
    assert result["kernels"] == (None if choice == "off" else choice)
    assert result["nll"] == pytest.approx(truth.losses(gpt2.torch, gpt2.words("the cat sat").input_ids).sum(), abs=1e-4)


@pytest.mark.parametrize(
    ("compiler", "machine", "reason"),
    [
        ("no-such-compiler", "x86_64", "did not start"),
        ("false", "x86_64", "compiler failed"),
        ("cc", "riscv64", "riscv64"),
    ],
)
def test_a_failed_build_leaves_its_reason_for_doctor(tmp_path, monkeypatch, cli, compiler, machine, reason):
    monkeypatch.setattr(
        build,
        "SOURCES",
        shutil.copytree(build.SOURCES, tmp_path / "kernels", ignore=shutil.ignore_patterns("library-*")),
    )
    monkeypatch.setenv("CC", compiler)
    with monkeypatch.context() as patch:
        patch.setattr(platform, "machine", lambda: machine)
        assert reason in build.build_in(build.SOURCES)
    monkeypatch.setattr(kernel_library, "_load", kernel_library._load.__wrapped__)
    assert reason in cli("doctor", "--json").json()["features"]["Own CPU kernels"]
    assert not backends.of(RunOptions()).lowering.own_kernels


def test_a_run_that_is_resumed_on_the_other_path_says_so(gpt2, tmp_path, monkeypatch):
    corpus, output = corpora.write(tmp_path / "in.jsonl", 400), tmp_path / "out.jsonl"
    score, calls = chunk_scoring.score, iter([True, False])
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(chunk_scoring, "score", lambda *arguments: score(*arguments) if next(calls) else 1 / 0)
        onnxloss.score(loaded(gpt2.folder, own_kernels=False), corpus, output)
    with pytest.warns(onnxloss.OnnxLossWarning, match="other CPU kernels"):
        assert onnxloss.score(gpt2.model, corpus, output).kernels == gpt2.model.kernels
    assert onnxloss.score(gpt2.model, corpus, tmp_path / "again.jsonl").kernels is None  # all its scores were stored
