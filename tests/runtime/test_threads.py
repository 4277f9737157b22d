"""Batches that run side by side on a CPU."""

import dataclasses
import os
from unittest.mock import mock_open

import numpy as np
import onnx
import pytest

import onnxloss
from onnxloss.errors import OutOfMemoryError
from onnxloss.options.models import RunOptions
from onnxloss.runtime import installation, question
from onnxloss.runtime.backends import denormals
from onnxloss.runtime.backends.cpu import CPU
from onnxloss.runtime.session import Session
from onnxloss.scoring import batching
from onnxloss.scoring.request import Request
from onnxloss.scoring.tasks import causal
from support import tiny, truth

BATCH_TOKENS = 128


def requests(lengths, vocab_size=tiny.VOCABULARY):
    generator = np.random.default_rng(0)
    return [Request.next_tokens(generator.integers(3, vocab_size, length)) for length in lengths]


@pytest.fixture(scope="module", params=["fp32", "int8"])
def wide(request, tmp_path_factory):
    """Wide enough that ONNX Runtime shares its products between threads, and with a head of several tiles."""
    model = tiny.model("llama", vocab_size=5000, hidden_size=256, intermediate_size=512)
    folder = onnxloss.export(model, tmp_path_factory.mktemp("wide") / "onnx", precision=request.param)
    return model, folder, {"fp32": 2e-5, "int8": 0.15}[request.param]


@pytest.mark.parametrize("asked", [question.LOSS, question.DETAILS])
def test_every_thread_count_gives_the_same_bits(wide, asked):
    model, folder, mean_error = wide
    work = requests([160, 130, 128, 100, 90, 70, 33, 9, 4, 3, 2], vocab_size=5000)
    expected = np.concatenate([truth.losses(model, request.ids) for request in work])
    results = []
    for threads in (1, 2, 3, 8):
        answers = onnxloss.load(folder, threads=threads, batch_tokens=BATCH_TOKENS).engine.answer(work, asked)
        results.append({name: np.concatenate([answer[name] for answer in answers]) for name in asked.outputs})
        np.testing.assert_equal(results[-1], results[0])
    assert np.abs(results[0]["loss"] - expected).mean() < mean_error


def test_all_batches_of_a_wave_but_one_run_on_the_sessions_own_threads(gpt2, monkeypatch):
    engine = onnxloss.load(gpt2.folder, threads=3, batch_tokens=BATCH_TOKENS).engine
    body, ordinary_runs = engine.runner.open().body, []
    monkeypatch.setattr(body, "run", lambda feeds: ordinary_runs.append(feeds) or Session.run(body, feeds))
    work = requests([120] * 3)
    for request, answer in zip(work, engine.answer(work), strict=True):
        np.testing.assert_allclose(answer["loss"], truth.losses(gpt2.torch, request.ids), atol=2e-5)
    assert len(ordinary_runs) == 1


def test_int8_is_refused_where_the_thread_count_can_make_it_wrong(exported, tmp_path, monkeypatch):
    int8, fp32 = exported("gpt2", precision="int8").folder, exported("gpt2").folder
    monkeypatch.setattr(installation, "CPU_INFO_FILE", cpu_info := tmp_path / "cpuinfo")
    monkeypatch.setattr(installation.runtime(), "__version__", "1.24.4")
    cpu_info.write_text("flags: avx512_vnni")
    onnxloss.load(int8)
    cpu_info.write_text("flags: avx512_vnni amx_int8")
    onnxloss.load(fp32)
    with pytest.raises(onnxloss.OnnxLossError, match="AMX"):
        onnxloss.load(int8)


@pytest.mark.parametrize(("quota", "cores"), [("150000 100000", 2), ("50000 100000", 1), ("max 100000", 32)])
def test_a_containers_quota_limits_the_threads(quota, cores, monkeypatch):
    quota_file, exists = "/sys/fs/cgroup/cpu.max", os.path.exists
    monkeypatch.setattr("os.path.exists", lambda path: path == quota_file or exists(path))
    monkeypatch.setattr("loky.backend.context.open", mock_open(read_data=f"{quota}\n"), raising=False)
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 32)
    monkeypatch.setattr("os.cpu_count", lambda: 64)
    monkeypatch.setattr("os.sched_getaffinity", lambda process: range(64), raising=False)
    monkeypatch.setattr(installation, "cores", installation.cores.__wrapped__)  # without its cache
    assert CPU.thread_count(RunOptions()) == cores


@pytest.mark.parametrize(("length", "sizes"), [(120, [3, 3, 1]), (160, [2, 2, 2, 1])])
def test_a_wave_holds_no_more_than_a_full_batch_for_each_thread(gpt2, length, sizes):
    layout = onnxloss.load(gpt2.folder, batch_tokens=BATCH_TOKENS).engine.layout
    waves = batching.in_waves(causal.TASK.plan(requests([length] * 7), layout), 3, layout)
    assert [len(wave) for wave in waves] == sizes


def test_without_memory_for_two_batches_the_same_ones_run_one_at_a_time(gpt2):
    engine = onnxloss.load(gpt2.folder, threads=2, batch_tokens=BATCH_TOKENS).engine
    run = []

    def room_for_one(batches, reduction):
        if len(batches) > 1 and len(run) >= 2:  # the first wave fits
            raise OutOfMemoryError("Out of memory.")
        run.extend(batch.input_ids.tolist() for batch in batches)
        return engine.runner.run(batches, reduction)

    work = requests([120, 90, 70, 60, 50, 40, 30, 20, 10] * 2)
    with pytest.warns(onnxloss.OnnxLossWarning, match="one at a time"):
        answers = engine.answer(work, run_batches=room_for_one)
    assert sorted(run) == sorted(planned.batch.input_ids.tolist() for planned in causal.TASK.plan(work, engine.layout))
    for request, answer in zip(work, answers, strict=True):
        np.testing.assert_allclose(answer["loss"], truth.losses(gpt2.torch, request.ids), atol=2e-5)


def test_without_memory_for_two_slices_of_the_head_they_run_one_at_a_time(wide, monkeypatch):
    model, folder, mean_error = wide
    engine = onnxloss.load(folder, threads=2).engine
    head = engine.runner.open().head

    def room_for_one(all_feeds):
        if len(all_feeds) > 1:
            raise OutOfMemoryError("Out of memory.")
        return Session.run_together(head, all_feeds)

    monkeypatch.setattr(head, "run_together", room_for_one)
    monkeypatch.setattr(engine.runner, "slice_size", lambda reduction: 32)
    (request,) = requests([120], vocab_size=5000)
    with pytest.warns(onnxloss.OnnxLossWarning, match="one at a time"):
        (answer,) = engine.answer([request])
    assert np.abs(answer["loss"] - truth.losses(model, request.ids)).mean() < mean_error


@pytest.mark.parametrize("cores_left", [1, 2])
def test_a_process_may_lose_cores_after_it_loaded_the_model(gpt2, monkeypatch, cores_left):
    """As a worker does that is forked and then pinned."""
    monkeypatch.setattr(installation, "cores", lambda: 4)
    engine = onnxloss.load(gpt2.folder, batch_tokens=BATCH_TOKENS).engine
    monkeypatch.setattr(installation, "cores", lambda: cores_left)
    work = requests([120] * 4)
    for request, answer in zip(work, engine.answer(work), strict=True):
        np.testing.assert_allclose(answer["loss"], truth.losses(gpt2.torch, request.ids), atol=2e-5)


@pytest.mark.parametrize("failing", [0, 1])
def test_a_failure_on_either_thread_is_raised(gpt2, failing):
    engine = onnxloss.load(gpt2.folder, threads=2, batch_tokens=BATCH_TOKENS).engine
    batches = [planned.batch for planned in causal.TASK.plan(requests([120] * 2), engine.layout)]
    batches[failing] = dataclasses.replace(batches[failing], position_ids=batches[failing].position_ids + 1000)
    with pytest.raises(onnxloss.OnnxLossError, match="could not run the model"):
        engine.runner.run(batches, question.LOSS)


def test_the_callers_own_arithmetic_keeps_its_denormals(gpt2, python):
    """In a new process, since ONNX Runtime changes only the thread that opens its first session."""
    code = "import onnxloss; onnxloss.load(sys.argv[1]).score('the cat'); print(sys.float_info.min / 2)"
    assert float(python(code, gpt2.folder).stdout) == 2.0**-1023


@pytest.mark.skipif(not denormals.CAN_FLUSH, reason="only on x86-64 Linux")
def test_denormals_are_zero_on_every_thread_of_a_session(tmp_path):
    graph = '<ir_version: 10, opset_import: ["": 18]> g (float[1] x) => (float[1] y) { y = Mul(x, x) }'
    onnx.save(onnx.parser.parse_model(graph), tmp_path / "square.onnx")
    x = np.array([1e-20], np.float32)
    results = Session(tmp_path / "square.onnx", RunOptions(threads=2)).run_together([{"x": x}] * 2)
    assert [result["y"].item() for result in results] == [0, 0]
    assert x * x > 0
