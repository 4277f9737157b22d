"""On a real local Ray instance."""

import json
import os
import subprocess
import sys

import psutil
import pytest

from support import chats, corpora, truth

pytestmark = pytest.mark.slow


def workers(process):
    found = []
    for child in process.children(recursive=True):
        try:
            if "MapWorker" in " ".join(child.cmdline()):
                found.append(child)
        except psutil.Error:
            continue
    return found


@pytest.mark.skipif(os.cpu_count() < 2, reason="two workers need two cores")
def test_a_killed_worker_changes_nothing(gpt2, cli, tmp_path):
    corpus = corpora.write(tmp_path / "in.jsonl", 8000)
    threads = str(os.cpu_count() // 2)
    command = [sys.executable, "-m", "onnxloss", "score", gpt2.folder, corpus, "--ray", "local", "--threads", threads]
    process = psutil.Popen(command, stdout=-1, text=True)
    first = process.stdout.readline()
    running = workers(process)
    assert len(running) == 2
    running[0].kill()
    rows = [json.loads(line) for line in (first, *process.stdout)]
    assert process.wait() == 0
    assert rows == cli("score", gpt2.folder, corpus, "--threads", threads).rows()
    assert rows[-1]["nll"] == pytest.approx(
        truth.losses(gpt2.torch, gpt2.words(rows[-1]["text"]).input_ids).sum(), abs=1e-3
    )


def test_workers_score_replies_to_a_conversation(chat, tmp_path):
    prompt, replies = chats.conversation("the cat?"), ["it sat", "one more"]
    corpus = corpora.write_rows(tmp_path / "in.jsonl", [{"prompt": prompt, "replies": replies}])
    flags = ["--context-field", "prompt", "--choices", "replies", "--ray", "local"]
    row = json.loads(subprocess.check_output([sys.executable, "-m", "onnxloss", "score", chat.folder, corpus, *flags]))
    expected = [chats.losses(chat, chats.conversation("the cat?", reply)).sum() for reply in replies]
    assert row["choice_nll"] == pytest.approx(expected, abs=1e-3)


def test_workers_give_arrays_and_measures_of_ids(gpt2, tmp_path):
    ids = [9, 8, 7, 6, 5]
    corpus = corpora.write_rows(tmp_path / "in.jsonl", [{"input_ids": ids, "labels": [-100, -100, *ids[2:]]}])
    flags = ["--ids", "--arrays", "--measure", "ifd", "--ray", "local"]
    row = json.loads(subprocess.check_output([sys.executable, "-m", "onnxloss", "score", gpt2.folder, corpus, *flags]))
    losses = truth.losses(gpt2.torch, ids)[1:]
    assert row["logprob"] == pytest.approx([0, 0, *-losses], abs=1e-4)
    assert row["ifd"] == pytest.approx(losses.sum() / truth.losses(gpt2.torch, [1, *ids[2:]]).sum(), abs=1e-4)


def test_the_callable_in_a_users_own_pipeline(gpt2, python):
    code = """
import json, ray
from onnxloss.ray import Scorer
ray.init("local", include_dashboard=False, log_to_driver=False)
rows = ray.data.from_items([{"text": "the cat sat", "loss": 1}, {"text": "", "loss": 2}])
scored = rows.map_batches(Scorer, fn_constructor_args=[sys.argv[1]], compute=ray.data.ActorPoolStrategy(size=1))
print(json.dumps(sorted(scored.take_all(), key=lambda row: row["input_loss"])))
"""
    result = python(code, gpt2.folder)
    assert result.returncode == 0, result.stderr
    first, second = json.loads(result.stdout.splitlines()[-1])
    assert first["loss"] == pytest.approx(
        truth.losses(gpt2.torch, gpt2.words("the cat sat").input_ids).mean(), abs=1e-5
    )
    assert second["tokens"] == 0
