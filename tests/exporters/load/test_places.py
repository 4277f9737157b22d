"""`--revision` and `--subfolder` pick the model, on every command."""

import shutil

import pytest

import onnxloss
from support import truth

TEXT = "the cat sat on the mat"


def test_a_revision_and_a_subfolder_on_the_hub(gpt2, mistral, hub, cli, tmp_path):
    hub.push("team/model", mistral.source)
    hub.push("team/model", gpt2.source, revision="early", subfolder="runs/a")
    place = ("--revision", "early", "--subfolder", "runs/a")
    (file := tmp_path / "text.txt").write_text(TEXT)
    expected = pytest.approx(truth.losses(gpt2.torch, gpt2.words(TEXT).input_ids).mean(), abs=1e-5)

    assert cli("perplexity", "team/model", *place, "--text", TEXT, "--json").json()["loss"] == expected
    assert cli("score", "team/model", file, *place).rows()[0]["loss"] == expected
    assert onnxloss.load("team/model", revision="early", subfolder="runs/a").perplexity(TEXT).loss == expected
    assert cli("compare", "team/model", gpt2.folder, file, *place, "--json").json()["kl_mean"] < 1e-9
    other_place = ("--other-revision", "early", "--other-subfolder", "runs/a")
    assert cli("compare", gpt2.folder, "team/model", file, *other_place, "--json").json()["kl_mean"] < 1e-9
    cli("check", "team/model", *place, "--max-length", 8)
    cli("check", gpt2.folder, "--reference", "team/model", *place, "--max-length", 8)


def test_a_place_that_is_not_there_is_named(gpt2, hub, cli):
    hub.push("team/model", gpt2.source, subfolder="inner")
    score = ("perplexity", "--text", TEXT)
    assert "name that with --subfolder" in cli(*score, "team/model", status=2).err
    assert "no branch, tag or commit v9" in cli(*score, "team/model", "--revision", "v9", status=2).err
    assert "has no folder inner" in cli(*score, gpt2.source, "--subfolder", "inner", status=2).err


def test_a_trainers_checkpoint_takes_the_tokenizer_above_it(gpt2, cli, tmp_path, monkeypatch):
    shutil.copytree(gpt2.source, tmp_path / "run" / "checkpoint-5", ignore=shutil.ignore_patterns("tokenizer*"))
    gpt2.words.save_pretrained(tmp_path / "run")
    monkeypatch.chdir(tmp_path)
    cli("export", "run", "--subfolder", "checkpoint-5")
    monkeypatch.chdir(tmp_path / "run")
    folder = tmp_path / "run-checkpoint-5-onnx"
    expected = truth.losses(gpt2.torch, gpt2.words(TEXT).input_ids).mean()
    assert onnxloss.load(folder).perplexity(TEXT).loss == pytest.approx(expected, abs=1e-5)
    assert onnxloss.check(folder, max_length=8).passed
