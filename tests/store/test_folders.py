"""Stored folders, sound and damaged, and the cache."""

import json
import os
import shutil
import socket
import subprocess
import sys

import onnx
import pytest
import transformers

import onnxloss
from support import damage, signatures, tiny, truth
from support import tokenizer_family as family
from support.stage_lines import without_stages

pytestmark = pytest.mark.slow
TEXT = "the cat sat on the mat"


def expected(model):
    return pytest.approx(truth.losses(model, tiny.tokenizer()(TEXT).input_ids).mean(), abs=1e-5)


def test_links_as_backups_and_the_hub_make_them(gpt2, copy, tmp_path):
    hard = shutil.copytree(copy, tmp_path / "hard", copy_function=os.link)
    (soft := tmp_path / "snapshot").mkdir()
    for number, file in enumerate(list(copy.iterdir())):
        (soft / file.name).symlink_to(file.rename(copy / f"blob{number}"))
    for folder in (hard, soft):
        assert onnxloss.load(folder).perplexity(TEXT).loss == expected(gpt2.torch)
        assert onnxloss.check(folder, max_length=8).passed


@pytest.mark.parametrize("name", ["model.onnx", "model.onnx.data", "onnxloss.graph", "onnxloss.json", "tokenizer.json"])
@pytest.mark.parametrize("harm", ["cut", "gone"])
def test_a_damaged_folder_is_refused(copy, cli, name, harm):
    cli("perplexity", copy, "--text", TEXT)
    content = (copy / name).read_bytes()
    (copy / name).unlink() if harm == "gone" else (copy / name).write_bytes(content[: len(content) // 2])
    assert name in cli("perplexity", copy, "--text", TEXT, status=2).err
    assert name in cli("check", copy, status=2).err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda record: record.update(format_version=3), "Upgrade onnxloss"),
        (lambda record: record["files"].append("../other"), "outside the folder"),
        (lambda record: record["model"].update(context="long"), "context is 'long'"),
        (lambda record: record.pop("capabilities"), "damaged"),
        (lambda record: record["model"].update(vocab_size=300), "vocabulary"),
    ],
)
def test_a_wrong_manifest_is_refused(copy, cli, change, message):
    damage.edit_json(copy / "onnxloss.json", change)
    assert message in cli("perplexity", copy, "--text", TEXT, status=2).err


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_weights_outside_the_folder_are_refused(copy, cli, tmp_path, way):
    outside = (copy / "model.onnx.data").rename(tmp_path / "outside")
    model = onnx.load(copy / "model.onnx", load_external_data=False)
    for entry in (entry for weight in model.graph.initializer for entry in weight.external_data):
        if entry.key == "location":
            entry.value = {"relative": "../outside", "absolute": str(outside), "link": entry.value}[way]
    (copy / "model.onnx").write_bytes(model.SerializeToString())
    (copy / "model.onnx.data").symlink_to(outside)
    assert "outside its folder" in cli("perplexity", copy, "--text", TEXT, status=2).err


def test_a_loaded_model_never_turns_into_the_next_export(gpt2, mistral, copy):
    used, unused = onnxloss.load(copy), onnxloss.load(copy)
    used.perplexity(TEXT)
    shutil.rmtree(copy)
    shutil.copytree(mistral.folder, copy)
    assert used.perplexity(TEXT).loss == expected(gpt2.torch)
    ids = gpt2.words(TEXT).input_ids
    logits = truth.logits(gpt2.torch, ids)
    ranks = [1 + (logits[index] > logits[index, target]).sum() for index, target in enumerate(ids[1:])]
    assert [token.rank for token in used.score(TEXT, rank=True)[0].per_token[1:]] == ranks
    for call in (lambda: unused.perplexity(TEXT), lambda: unused.loss([[3, 4]])):
        with pytest.raises(onnxloss.OnnxLossError, match="Load it again"):
            call()


def test_the_cache_is_shared_follows_its_source_and_clears(gpt2, cli, tmp_path, monkeypatch):
    monkeypatch.setenv("ONNXLOSS_CACHE", str(tmp_path / "cache"))
    source = shutil.copytree(gpt2.source, tmp_path / "source")
    command = [sys.executable, "-m", "onnxloss", "perplexity", source, "--text", TEXT, "--json"]
    both = [subprocess.Popen(command, stdout=-1, stderr=-1, text=True) for _ in range(2)]
    outputs, notices = zip(*(process.communicate() for process in both), strict=True)
    assert [json.loads(output)["loss"] for output in outputs] == [expected(gpt2.torch)] * 2
    said = [line.split()[0] for line in without_stages("".join(notices)) if "uniform guess" not in line]
    assert said == ["Preparing"]  # once, and with no noise from other libraries

    (changed := tiny.model("gpt2", n_layer=1)).save_pretrained(source)
    assert onnxloss.load(source).perplexity(TEXT).loss == expected(changed)
    assert len(cli("cache", "list", "--json").json()["entries"]) == 1
    cli("cache", "clear")
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]


def test_what_an_earlier_release_cached_is_made_again(tmp_path, monkeypatch):
    monkeypatch.setenv("ONNXLOSS_CACHE", str(tmp_path / "cache"))
    file = signatures.write("plain", tmp_path / "theirs")
    with monkeypatch.context() as earlier:
        earlier.setattr("onnxloss.jobs.load._CACHE_GENERATION", "0.1.1")  # that of every release up to 0.6
        old = onnxloss.load(file).folder
    damage.scale_weight(old, "head", 2)
    assert onnxloss.load(file).perplexity(TEXT).loss == pytest.approx(
        signatures.losses(tiny.tokenizer()(TEXT).input_ids).mean(), abs=1e-5
    )
    assert not old.exists()


def test_a_checkpoint_that_needs_its_task_needs_it_from_a_warm_cache_too(bert, tmp_path):
    source = shutil.copytree(bert.source, tmp_path / "source")
    damage.edit_json(source / "config.json", lambda config: config.update(architectures=["BertModel"]))
    assert onnxloss.load(source, task="masked").task == "masked"
    with pytest.raises(onnxloss.OnnxLossError, match="--task masked"):
        onnxloss.load(source)


def test_a_task_that_was_found_is_not_exported_again_when_it_is_named(gpt2):
    assert onnxloss.load(gpt2.source).folder == onnxloss.load(gpt2.source, task="causal").folder


def test_a_tokenizer_that_did_not_load_is_tried_again(tmp_path, monkeypatch):
    def lacks_a_library(*_, **__):
        raise ImportError("`sentencepiece` is required")

    family.byte_level().model.save(str(tmp_path))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    words = transformers.AutoTokenizer.from_pretrained(tmp_path)
    model = family.Model(len(words))
    model.name_or_path = str(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(transformers.AutoTokenizer, "from_pretrained", lacks_a_library)
        with pytest.raises(onnxloss.OnnxLossError, match="pip install sentencepiece"):
            onnxloss.load(model).score(TEXT)
    assert onnxloss.load(model).score(TEXT)[0].nll == pytest.approx(model.losses(words(TEXT).input_ids).sum(), abs=1e-4)


def test_with_no_network_a_downloaded_model_works_and_an_unknown_one_says_why(gpt2, python, tmp_path, monkeypatch):
    repository = tmp_path / "hub" / "models--ours--tiny"
    shutil.copytree(gpt2.source, repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("a" * 40)
    monkeypatch.setenv("HF_HUB_CACHE", str(repository.parent))
    main = "import time; time.sleep = lambda _: None; from onnxloss.cli.main import main; main()"
    with socket.socket() as deaf:  # a port of our own that refuses connections
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        known = python(main, "perplexity", "ours/tiny", "--text", TEXT, "--json", "--verbose")
        unknown = python(main, "perplexity", "ours/nothing", "--text", TEXT)
    assert json.loads(known.stdout)["loss"] == expected(gpt2.torch) and "Retrying" not in known.stderr
    assert (unknown.returncode, unknown.stderr.count("\n")) == (2, 1) and "is not cached" in unknown.stderr
