"""Windows' rule, imitated: what is open or mapped cannot be renamed or removed. tests/platforms/ has the real thing."""

import os
from pathlib import Path

import psutil
import pytest

import onnxloss
from onnxloss.runtime.runner import Runner
from support import signatures, tiny, truth

TEXT = "the cat sat on the mat"


def in_use():
    process = psutil.Process()
    return {Path(file.path) for file in (*process.open_files(), *process.memory_maps())}


@pytest.fixture(autouse=True)
def windows_rule(monkeypatch, tmp_path):
    rename, unlink = os.rename, os.unlink

    def refuse(path):
        if path.is_relative_to(tmp_path) and any(file.is_relative_to(path) for file in in_use()):
            error = PermissionError(13, "The file is being used by another process", str(path))
            error.winerror = 32
            raise error

    def strict_rename(source, destination):
        refuse(Path(source))
        rename(source, destination)

    def strict_unlink(path, *, dir_fd=None):
        refuse(Path(path) if dir_fd is None else Path(f"/proc/self/fd/{dir_fd}").resolve() / path)
        unlink(path, dir_fd=dir_fd)

    monkeypatch.setattr(os, "rename", strict_rename)
    monkeypatch.setattr(os, "unlink", strict_unlink)
    monkeypatch.setenv("ONNXLOSS_CACHE", str(tmp_path / "cache"))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def hidden(folder):
    return list(folder.glob(".*.onnxloss-*"))


def their_loss():
    return pytest.approx(signatures.losses(tiny.tokenizer()(TEXT).input_ids).mean(), abs=1e-5)


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_an_export_closes_its_weights_before_it_moves_them(gpt2, tmp_path, precision):
    folder = onnxloss.export(gpt2.source, tmp_path / "out", precision=precision)
    expected = truth.losses(gpt2.torch, gpt2.words(TEXT).input_ids).mean()
    assert onnxloss.load(folder).perplexity(TEXT).loss == pytest.approx(expected, abs=0.05)
    assert not hidden(tmp_path) and not (folder / "fp32").exists()


def test_a_loaded_folder_stays_whole_and_is_replaced_once_its_model_is_deleted(gpt2, copy, tmp_path):
    file, model = signatures.write("plain", tmp_path / "theirs"), onnxloss.load(copy).open()
    with pytest.raises(onnxloss.OnnxLossError, match=r"model\.onnx\.data is open in"):
        onnxloss.attach(file, copy)
    assert contents(copy) == contents(gpt2.folder) and not hidden(tmp_path)
    del model
    assert onnxloss.load(onnxloss.attach(file, copy)).perplexity(TEXT).loss == their_loss()


def test_ctrl_c_in_the_self_check_leaves_no_weights_behind(tmp_path, monkeypatch):
    def interrupt(runner, *_):
        runner.open()
        raise KeyboardInterrupt

    monkeypatch.setattr(Runner, "run", interrupt)
    with pytest.raises(KeyboardInterrupt):
        onnxloss.attach(signatures.write("plain", tmp_path / "theirs"), tmp_path / "out")
    assert not hidden(tmp_path)


def test_a_loaded_model_stays_whole_in_the_cache(cli, tmp_path):
    file = signatures.write("plain", tmp_path / "theirs")
    model = onnxloss.load(file).open()
    before = contents(model.folder)
    assert "is open in" in cli("cache", "clear", status=2).err
    os.utime(file, (1, 1))  # so the cached folder is stale
    assert onnxloss.load(file).perplexity(TEXT).loss == their_loss()
    assert contents(model.folder) == before


def test_an_output_that_is_open_is_refused_before_the_work(gpt2, cli, tmp_path):
    (output := tmp_path / "out.csv").write_text("mine")
    with output.open():
        assert "is open in" in cli("score", gpt2.folder, "--text", TEXT, "-o", output, "--overwrite", status=2).err
    assert not list(tmp_path.glob(".out.csv*"))
