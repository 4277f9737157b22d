"""A shard for each shard, the best share of all of them, and scores that serve again."""

import gzip
import json
import shutil
import sqlite3

import numpy as np
import pandas
import pytest

import onnxloss
from onnxloss.runtime.runner import Runner
from support import chats, corpora, truth

TEXTS = corpora.texts(120)
ROWS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
NAMES = ["a.jsonl", "deep/a.jsonl.gz", "deep/b.parquet"]


@pytest.fixture(scope="module")
def perplexities(gpt2):
    return np.exp([truth.losses(gpt2.torch, gpt2.words(text).input_ids).mean() for text in TEXTS])


@pytest.fixture
def shards(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    corpora.write_rows(tmp_path / "in" / NAMES[0], ROWS[:50])
    (tmp_path / "in" / "deep").mkdir()
    pandas.DataFrame(ROWS[50:90]).to_json(f"in/{NAMES[1]}", orient="records", lines=True)
    pandas.DataFrame(ROWS[90:]).to_parquet(f"in/{NAMES[2]}")
    return tmp_path / "in"


@pytest.fixture
def batches(monkeypatch):
    """Those that the model has run."""
    seen, run = [], Runner.run
    monkeypatch.setattr(Runner, "run", lambda self, wave, how: seen.extend(wave) or run(self, wave, how))
    return seen


def read(folder):
    tables = [pandas.read_json(f"{folder}/{name}", lines=True) for name in NAMES[:2]]
    return [*tables, pandas.read_parquet(f"{folder}/{NAMES[2]}")]


def kept_ids(folder):
    return [id for table in read(folder) if len(table) for id in table.id]


def test_each_shard_keeps_its_name_its_format_and_its_rows(gpt2, cli, shards, perplexities):
    result = cli("score", gpt2.folder, "in", "-o", "out/", "--json")
    tables, summary = read("out"), result.json()
    assert [len(table) for table in tables] == [50, 40, 30] and kept_ids("out") == list(range(120))
    assert list(pandas.concat(tables).perplexity) == pytest.approx(perplexities, rel=1e-4)
    quantiles = summary["perplexity_quantiles"]
    assert list(quantiles.values()) == pytest.approx(np.quantile(perplexities, list(map(float, quantiles))), rel=1e-4)
    assert summary["tokens_per_second"] == pytest.approx(summary["tokens"] / summary["seconds"])
    assert f"median {np.median(perplexities):,.1f}" in result.err and "tokens a second" in result.err
    assert "Already finished" in cli("score", gpt2.folder, "in", "-o", "out/").err


def test_the_best_share_is_of_all_shards_and_another_threshold_runs_no_model(gpt2, cli, shards, perplexities, batches):
    best_first = np.argsort(perplexities)
    cli("score", gpt2.folder, "in", "-o", "out/", "--keep-fraction", 0.25)
    assert kept_ids("out") == sorted(best_first[:30]) and batches
    batches.clear()

    assert "stored scores" in cli("score", gpt2.folder, "in", "-o", "out/", "--keep-fraction", 0.5).err
    assert kept_ids("out") == sorted(best_first[:60])
    cli("score", gpt2.folder, "in", "-o", "strict/", "--max-perplexity", perplexities[best_first[:2]].mean())
    assert kept_ids("strict") == [best_first[0]]
    cli("score", gpt2.folder, "in", "-o", "all.csv")
    assert list(pandas.read_csv("all.csv").perplexity) == pytest.approx(perplexities, rel=1e-4)
    assert not batches

    cli("score", gpt2.folder, "in", "-o", "with-bos/", "--bos")
    assert batches


def test_the_best_share_of_a_stream_and_of_rows_in_python(gpt2, cli, perplexities):
    expected = sorted(np.argsort(perplexities)[:12])
    piped = cli("score", gpt2.folder, "-", "--keep-fraction", 0.1, input="\n".join(map(json.dumps, ROWS))).rows()
    in_python = onnxloss.score(gpt2.model, pandas.DataFrame(ROWS), keep_fraction=0.1).results
    assert [row["id"] for row in piped] == [row["id"] for row in in_python] == expected


def test_of_equal_rows_the_share_is_still_exact(gpt2):
    rows = [{"id": number, "text": "the cat sat"} for number in range(9)] + [{"id": 9, "text": ""}]
    assert [row["id"] for row in onnxloss.score(gpt2.model, rows, keep_fraction=0.3).results] == [0, 1, 2]


@pytest.mark.parametrize("output", ["in/first/", "in/first.jsonl"])
def test_an_earlier_output_is_not_read_with_its_input(gpt2, cli, shards, output):
    cli("score", gpt2.folder, "in", "-o", output)
    for arguments in (["score", "in", "-o", "second/"], ["perplexity", "in/**/*.jsonl"]):
        assert "output of an earlier run" in cli(arguments[0], gpt2.folder, *arguments[1:], status=2).err
    assert len(cli("score", gpt2.folder, output).rows()) == 120
    assert len(cli("score", gpt2.folder, "in", "--allow", "earlier-output").rows()) == 240


def test_other_files_in_an_output_folder_are_pointed_out(gpt2, cli, shards):
    assert "also holds" not in cli("score", gpt2.folder, "in", "-o", "out/").err
    assert "also holds 2 file(s)" in cli("score", gpt2.folder, "in/a.jsonl", "-o", "out/", "--overwrite").err


def test_the_work_for_each_small_shard_does_not_grow_with_their_number(gpt2, tmp_path, monkeypatch):
    """Counts the JSON that is parsed, and the commits to the journal, each of which waits for the disk."""
    for number, row in enumerate(ROWS):
        corpora.write_rows(tmp_path / "in" / f"{number:03}.jsonl", [row])
    parsed, statements, loads, connect = [], [], json.loads, sqlite3.connect

    def traced(*arguments, **keywords):
        (database := connect(*arguments, **keywords)).set_trace_callback(statements.append)
        return database

    monkeypatch.setattr(json, "loads", lambda text, **keywords: parsed.append(len(text)) or loads(text, **keywords))
    monkeypatch.setattr(sqlite3, "connect", traced)
    costs = []
    for output in ("one/all.jsonl", "many/out/"):
        onnxloss.score(gpt2.model, tmp_path / "in", f"{tmp_path}/{output}")
        costs.append(np.array([sum(parsed), statements.count("COMMIT")]))
        parsed.clear(), statements.clear()
    assert (costs[1] < 2 * costs[0]).all()
    assert [corpora.read_rows(path)[0]["id"] for path in sorted(tmp_path.glob("many/out/*.jsonl"))] == list(range(120))


@pytest.mark.parametrize("name", ["tokenizer_config.json", "chat_template.jinja"])
def test_stored_scores_do_not_outlive_an_edit_of_the_model(chat, cli, tmp_path, name):
    folder = shutil.copytree(chat.folder, tmp_path / "model")
    template = "{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}{% endfor %}"
    (folder / "chat_template.jinja").write_text(template)
    corpus = corpora.write_rows(tmp_path / "in.jsonl", [{"messages": chats.conversation("the cat", "sat")}])
    loaded = onnxloss.load(folder)
    onnxloss.score(loaded, corpus, tmp_path / "before.jsonl", chat=True, turns="all")
    edited = (folder / name).read_text().replace('"</s>"', '"<unk>"').replace("{{ eos_token }}", "<unk>")
    (folder / name).write_text(edited)

    cli("score", folder, corpus, "--chat", "--turns", "all", "-o", tmp_path / "after.jsonl")
    ids = chat.words("user: the cat<unk>assistant: sat<unk>", add_special_tokens=False).input_ids
    (row,) = corpora.read_rows(tmp_path / "after.jsonl")
    assert row["nll"] == pytest.approx(truth.losses(chat.torch, ids).sum(), abs=1e-3)
    with pytest.raises(onnxloss.OnnxLossError, match="oad it again"):  # it holds the earlier template
        onnxloss.score(loaded, corpus, tmp_path / "stale.jsonl", chat=True)


def test_only_the_allowed_words_that_change_rows_make_another_run(gpt2, cli, shards):
    cli("score", gpt2.folder, "in", "-o", "out/")
    assert "Already finished" in cli("score", gpt2.folder, "in", "-o", "out/", "--allow", "unused-weights").err
    assert "options changed" in cli("score", gpt2.folder, "in", "-o", "out/", "--allow", "unknown-role", status=2).err


def test_a_table_that_keeps_no_row_keeps_its_columns(gpt2, tmp_path):
    onnxloss.score(gpt2.model, ROWS[:3], tmp_path / "out.csv", max_perplexity=1)
    assert list(pandas.read_csv(tmp_path / "out.csv")) == ["id", "text", "nll", "tokens", "loss", "perplexity"]


def test_a_shard_that_the_user_changed_is_not_replaced(gpt2, cli, shards, tmp_path):
    cli("score", gpt2.folder, "in", "-o", "out/")
    (tmp_path / "out" / NAMES[1]).write_bytes(mine := gzip.compress(b"mine"))
    assert "did not write it" in cli("score", gpt2.folder, "in", "-o", "out/", "--keep-fraction", 0.5, status=2).err
    assert (tmp_path / "out" / NAMES[1]).read_bytes() == mine
    assert len(corpora.read_rows(tmp_path / "out" / NAMES[0])) == 50


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["in", "-o", "in/"], "is an input"),
        (["in", "-o", "in/deep/"], "is an input"),
        (["in", "-o", "in/a.jsonl/"], "is a file"),
        (["-", "-o", "out/"], "Give -o a file's name"),
        (["in", "in/a.txt", "-o", "out/"], "Leave one out"),
    ],
)
def test_shards_that_would_clash_are_refused(gpt2, cli, shards, arguments, message):
    if "in/a.txt" in arguments:
        (shards / "a.txt").write_text("the cat")
    assert message in cli("score", gpt2.folder, *arguments, input="the cat", status=2).err
    assert corpora.read_rows(shards / "a.jsonl") == ROWS[:50]


@pytest.mark.parametrize(
    "flags",
    [
        ["--keep-fraction", 0.4],
        ["--chat"],
        ["--choices", "text,other", "--context-field", "messages"],
        ["--group-by", "item", "--rows", "word", "--word-boundary", "--top-k", 2],
    ],
    ids=lambda flags: flags[0],
)
def test_each_kind_of_run_resumes_and_repeats_no_batch(chat, cli, tmp_path, monkeypatch, flags):
    rows = [
        {"item": n // 2, "text": text, "other": "the dog", "messages": chats.conversation(text[:30], text[-20:])}
        for n, text in enumerate(TEXTS)
    ]
    corpora.write_rows(tmp_path / "in" / "a.jsonl", rows[:70])
    corpora.write_rows(tmp_path / "in" / "b.jsonl", rows[70:])
    arguments = ("score", chat.folder, tmp_path / "in", *flags, "--batch-tokens", 256, "--threads", 1, "-o")
    seen, stop_after, run = [], None, Runner.run

    def interruptible(self, wave, question):
        if len(seen) == stop_after:
            raise KeyboardInterrupt
        seen.extend(wave)
        return run(self, wave, question)

    monkeypatch.setattr(Runner, "run", interruptible)
    cli(*arguments, f"{tmp_path}/straight/out/")
    batch_count, stop_after = len(seen), len(seen) - 2
    seen.clear()
    cli(*arguments, f"{tmp_path}/out/", status=130)
    stop_after = None
    assert "Resuming" in cli(*arguments, f"{tmp_path}/out/").err
    assert len(seen) == batch_count > 3
    for name in ("a.jsonl", "b.jsonl"):
        assert (tmp_path / "out" / name).read_bytes() == (tmp_path / "straight" / "out" / name).read_bytes() != b""
