"""A `Model` in other processes, and what the caches and the resume checks can tell apart."""

import copy as copying
import json
import os
import pickle
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time

import datasets
import numpy as np
import onnx
import pytest
import torch

import onnxloss
from onnxloss.jobs.export import attach
from onnxloss.runtime.runner import Runner
from support import corpora, damage, signatures, tiny, truth
from support import tokenizer_family as family

pytestmark = pytest.mark.slow
TEXT = "the cat sat on the mat"
WORKERS = """
import json, multiprocessing, os, onnxloss
folder, texts = sys.argv[1], json.loads(sys.argv[2])

def nlls(_):
    return [model.score(text)[0].nll for text in texts]

for threads in (1, 4):
    model = onnxloss.load(folder, threads=threads)
    model.score("used before the fork")
    with multiprocessing.get_context("fork").Pool(4) as pool:
        print(json.dumps(pool.map_async(nlls, range(4)).get(timeout=60)), flush=True)
with multiprocessing.get_context("spawn").Pool(1) as pool:
    print(json.dumps([[score.nll for score in pool.apply(model.score, [texts])]]), flush=True)
if os.fork():  # this child ends as a program does, which closes what it has open
    assert os.wait()[1] == 0
else:
    __import__("signal").alarm(60)
    print(json.dumps([nlls(0)]))
"""


def nll(model, ids):
    return pytest.approx(truth.losses(model, ids).sum(), abs=1e-3)


def test_forked_and_spawned_workers_give_pytorchs_losses(mistral, python):
    texts = corpora.texts(150)
    expected = [nll(mistral.torch, mistral.words(text).input_ids) for text in texts]
    result = python(WORKERS, mistral.folder, json.dumps(texts))
    assert result.returncode == 0, result.stderr
    assert [nlls for line in result.stdout.splitlines() for nlls in json.loads(line)] == [expected] * 10


def job_with_its_own_temporary_folder(folder, *arguments):
    """As SLURM starts one."""
    (temporary := folder / "another tmp").mkdir()
    command = [sys.executable, "-m", "onnxloss", *map(str, arguments)]
    environment = os.environ | {"TMPDIR": str(temporary)}
    return subprocess.Popen(command, cwd=folder, env=environment, stdout=-1, stderr=-1, text=True)


def test_a_job_with_another_temporary_folder_cannot_write_the_same_output(gpt2, cli, tmp_path, monkeypatch):
    arguments = ("score", gpt2.folder, corpora.write(tmp_path / "in.jsonl", 5), "-o", tmp_path / "out.jsonl")
    run, said = Runner.run, []

    def run_after_the_other_job(*batch):
        said.append(said or job_with_its_own_temporary_folder(tmp_path, *arguments).communicate()[1])
        return run(*batch)

    monkeypatch.setattr(Runner, "run", run_after_the_other_job)
    cli(*arguments, "--threads", 1)
    assert "Another run is writing" in said[0]
    assert not list(tmp_path.glob("*.lock"))


def test_a_job_with_another_temporary_folder_waits_for_the_same_export(tmp_path, monkeypatch):
    file = signatures.write("plain", tmp_path / "theirs")
    monkeypatch.setenv("ONNXLOSS_CACHE", str(tmp_path / "cache"))
    write, other_is_waiting, found = attach.write, threading.Event(), []
    monkeypatch.setattr(time, "sleep", lambda _: other_is_waiting.set())  # filelock sleeps between its tries

    def other_job():
        try:
            found.append(onnxloss.load(file).folder)
        finally:
            other_is_waiting.set()

    def write_while_the_other_job_starts(*arguments):
        monkeypatch.setattr(attach, "write", lambda *_: pytest.fail("Both jobs export."))
        monkeypatch.setattr(tempfile, "tempdir", tempfile.mkdtemp(dir=tmp_path))
        other.start()
        other_is_waiting.wait()
        write(*arguments)

    other = threading.Thread(target=other_job)
    monkeypatch.setattr(attach, "write", write_while_the_other_job_starts)
    model = onnxloss.load(file)
    other.join()
    ids = tiny.tokenizer()(TEXT).input_ids
    assert model.score(TEXT)[0].nll == pytest.approx(signatures.losses(ids).sum(), abs=1e-4)
    assert found == [model.folder]


def test_a_used_model_can_be_pickled_copied_and_hashed(gpt2, mistral, copy):
    model = onnxloss.load(copy)
    unused_hash = datasets.fingerprint.Hasher.hash(model)
    model.score(TEXT)
    assert datasets.fingerprint.Hasher.hash(model) == unused_hash
    pickled = pickle.dumps(model)
    for twin in (pickle.loads(pickled), copying.deepcopy(model)):
        assert twin.score(TEXT)[0].nll == nll(gpt2.torch, gpt2.words(TEXT).input_ids)

    shutil.copy(mistral.folder / "tokenizer.json", copy)
    with pytest.raises(onnxloss.OnnxLossError, match="Load it again"):
        pickle.loads(pickled)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # of forking a process that has threads
def test_datasets_map_with_its_cache_and_a_data_loader(gpt2, mistral, copy, tmp_path):
    texts = corpora.texts(8)
    datasets.Dataset.from_dict({"text": texts}).save_to_disk(tmp_path / "data")

    def mapped(model):
        model.score(TEXT)
        rows = datasets.load_from_disk(tmp_path / "data")
        return rows.map(lambda row: {"nll": model.score(row["text"])[0].nll}, num_proc=2)

    def expected(made):
        return [nll(made.torch, made.words(text).input_ids) for text in texts]

    first, again = mapped(model := onnxloss.load(copy)), mapped(onnxloss.load(copy))
    assert (list(first["nll"]), again.cache_files) == (expected(gpt2), first.cache_files)
    loader = torch.utils.data.DataLoader(texts, batch_size=2, num_workers=2, collate_fn=model.score, timeout=60)
    assert [score.nll for batch in loader for score in batch] == expected(gpt2)
    shutil.rmtree(copy)
    assert list(mapped(onnxloss.load(shutil.copytree(mistral.folder, copy)))["nll"]) == expected(mistral)


def test_an_export_that_changes_only_the_config_is_noticed(copy):
    model = onnxloss.load(copy)
    damage.edit_json(copy / "config.json", lambda config: config.update(layer_norm_epsilon=1.0))
    with pytest.raises(onnxloss.OnnxLossError, match="Load it again"):
        model.loss([3, 4, 5])


class Scaled(family.Model):
    def __init__(self):
        super().__init__(tiny.VOCABULARY)
        self.register_buffer("scale", torch.tensor(1.0))

    def forward(self, ids):
        return super().forward(ids) * self.scale


def test_a_live_models_cache_entry_follows_its_tokenizer_its_buffers_and_its_hooks():
    model = Scaled()

    def assert_right(words):
        found = onnxloss.load(model, tokenizer=words).perplexity(TEXT).nll
        assert found == pytest.approx(model.losses(words(TEXT).input_ids).sum(), abs=1e-3)

    assert_right(tiny.tokenizer())
    assert_right(words := tiny.tokenizer(add_bos=True))
    model.scale.fill_(2)
    assert_right(words)
    model.register_forward_hook(lambda module, inputs, logits: logits * 3)
    assert_right(words)


def test_an_onnx_files_cache_entry_follows_its_weights_and_the_configs_beside_its_tokenizer(tmp_path):
    file = signatures.write("plain", tmp_path / "theirs", save_as_external_data=True, location="weights")
    ids, tokenizer = tiny.tokenizer()(TEXT).input_ids, file.with_name("tokenizer.json")

    def found():
        return onnxloss.load(file, tokenizer=tokenizer).perplexity(TEXT, bos=True).nll

    assert found() == pytest.approx(signatures.losses([1, *ids]).sum(), abs=1e-3)
    damage.edit_json(file.with_name("tokenizer_config.json"), lambda config: config.update(bos_token="</s>"))
    assert found() == pytest.approx(signatures.losses([2, *ids]).sum(), abs=1e-3)

    (head,) = (
        weight for weight in onnx.load(file, load_external_data=False).graph.initializer if weight.name == "head"
    )
    place = {entry.key: entry.value for entry in head.external_data}
    with file.with_name("weights").open("r+b") as weights:
        weights.seek(int(place["offset"]))
        weights.write(bytes(int(place["length"])))
    assert found() == pytest.approx(len(ids) * np.log(tiny.VOCABULARY), abs=1e-3)


@pytest.mark.parametrize(
    ("file", "change"),
    [
        ("onnxloss.json", lambda record: record["model"].update(context=32)),  # all that `export --context 32` changes
        ("onnxloss.json", lambda record: record["model"].update(bos_token_id=2)),
        ("tokenizer_config.json", lambda config: config.update(split_special_tokens=True)),
    ],
    ids=["context", "bos", "split_special_tokens"],
)
def test_a_run_does_not_resume_with_other_settings_of_the_model(copy, cli, tmp_path, monkeypatch, file, change):
    arguments = ("score", copy, corpora.write(tmp_path / "in.jsonl", 200), "-o", tmp_path / "out.jsonl")
    with monkeypatch.context() as patch:
        damage.interrupt_after(patch, Runner, "run", calls=3)
        cli(*arguments, "--threads", 1, status=130)  # each call then runs one batch
    damage.edit_json(copy / file, change)
    assert re.search("the model('s settings)? changed", cli(*arguments, status=2).err)


def test_a_run_does_not_resume_on_the_same_bytes_in_another_format(gpt2, cli, tmp_path, monkeypatch):
    corpus = corpora.write(tmp_path / "in.jsonl", 200)
    with monkeypatch.context() as patch:
        damage.interrupt_after(patch, Runner, "run", calls=3)
        cli("score", gpt2.folder, corpus, "-o", tmp_path / "out.jsonl", "--threads", 1, status=130)
    renamed = corpus.rename(tmp_path / "in.txt")
    assert "format changed" in cli("score", gpt2.folder, renamed, "-o", tmp_path / "out.jsonl", status=2).err
