"""Outputs, filters, and losing nothing."""

import csv
import datetime
import gzip
import json
import resource
import sqlite3
import subprocess
import sys
import time

import pandas
import pyarrow
import pyarrow.parquet
import pytest

import onnxloss
from onnxloss.runtime.runner import Runner
from support import corpora, damage, truth


@pytest.fixture
def corpus(tmp_path):
    return corpora.write(tmp_path / "in.jsonl", 3000)


def nll(made, text):
    return truth.losses(made.torch, made.words(text).input_ids).sum()


def test_formats_keep_every_field(gpt2, cli, tmp_path):
    rows = [{"text": "=cat()", "loss": "theirs", "input_loss": -5}, {"text": "", "extra": {"a": [1]}}]
    (source := tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for name in ("out.jsonl.gz", "out.csv", "out.parquet"):
        cli("score", gpt2.folder, source, "-o", tmp_path / name, "--per-token")
    lines = list(map(json.loads, gzip.decompress((tmp_path / "out.jsonl.gz").read_bytes()).splitlines()))
    for first, second in (lines, pyarrow.parquet.read_table(tmp_path / "out.parquet").to_pylist()):
        assert (first["input_input_loss"], first["input_loss"], second["extra"]) == ("theirs", -5, {"a": [1]})
        assert first["nll"] == pytest.approx(nll(gpt2, "=cat()"), abs=1e-4)
        assert [second[name] for name in ("tokens", "nll", "loss", "perplexity")] == [0, None, None, None]
    first, second = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    assert (first["text"], first["input_loss"], second["extra"], second["nll"]) == ("'=cat()", "-5", '{"a": [1]}', "")


CUT_ROWS = [
    {"q": "the cat", "text": " sat", "notices": "theirs"},
    {"q": "x y z " * 99, "text": " sat", "notices": "theirs", "late": 1},
]


@pytest.mark.parametrize("flags", [[], ["--per-token"], ["--rows", "word"]], ids=str)
def test_row_notices_in_each_format(gpt2, cli, tmp_path, flags):
    corpus = corpora.write_rows(tmp_path / "in.jsonl", CUT_ROWS)
    for name in ("out.jsonl", "out.csv", "out.parquet"):
        cli("score", gpt2.folder, corpus, "--context-field", "q", *flags, "-o", tmp_path / name)
    lines = corpora.read_rows(tmp_path / "out.jsonl")
    cells = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    table = pyarrow.parquet.read_table(tmp_path / "out.parquet").to_pylist()
    assert [notice["kind"] for notice in lines[1]["notices"]] == ["cut-context"]
    assert json.loads(cells[1]["notices"]) == table[1]["notices"] == lines[1]["notices"]
    assert (cells[0]["notices"], table[0]["notices"]) == ("", []) and list(cells[0])[-1] == list(table[0])[-1]
    for row in (*cells, *table, *lines):
        assert row["input_notices"] == "theirs" and not any(name.startswith("_") for name in row)
    assert "notices" not in lines[0]


@pytest.mark.parametrize("count", [1, 2])
def test_all_shards_have_the_column_of_notices_if_any_row_needs_it(gpt2, tmp_path, count):
    corpora.write_rows(tmp_path / "in" / "c.jsonl", CUT_ROWS[:count])
    pandas.DataFrame(CUT_ROWS[:1]).to_csv(tmp_path / "in" / "a.csv", index=False)
    pandas.DataFrame(CUT_ROWS[:1]).to_parquet(tmp_path / "in" / "b.parquet")
    onnxloss.score(gpt2.model, tmp_path / "in", f"{tmp_path}/out/", context_field="q")
    expected = ["q", "text", "input_notices", "nll", "tokens", "loss", "perplexity"] + ["notices"] * (count - 1)
    assert list(pandas.read_csv(tmp_path / "out" / "a.csv")) == expected
    assert list(pandas.read_parquet(tmp_path / "out" / "b.parquet")) == expected


def test_a_finished_run_keeps_its_notices_and_filters_anew_when_allowed(gpt2, tmp_path):
    def run(**keywords):
        return onnxloss.score(gpt2.model, CUT_ROWS, output, context_field="q", max_perplexity=1e9, **keywords)

    output = tmp_path / "out.jsonl"
    first, again, allowed = run(), run(), run(allow="cut-context")
    assert again.already_done and "cut-context" in [notice.kind for notice in again.notices]
    assert (first.written, allowed.written, allowed.reused_tokens) == (1, 2, first.tokens)


def test_parquet_types_survive(gpt2, cli, tmp_path):
    row = {"text": "the cat", "when": datetime.datetime(2020, 1, 2, 3, 4), "blob": b"\xff"}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "in.parquet")
    cli("score", gpt2.folder, tmp_path / "in.parquet", "-o", tmp_path / "out.parquet")
    assert pyarrow.parquet.read_table(tmp_path / "out.parquet", columns=list(row)).to_pylist() == [row]
    assert cli("score", gpt2.folder, tmp_path / "in.parquet").rows()[0]["when"] == "2020-01-02T03:04:00"


def test_filters_and_contexts(gpt2, cli):
    texts = ["the cat sat", "one more text", "in the park"]
    by_perplexity = sorted((2.718281828 ** truth.losses(gpt2.torch, gpt2.words(t).input_ids).mean(), t) for t in texts)
    low, middle, high = by_perplexity
    bounds = ("--min-perplexity", (low[0] + middle[0]) / 2, "--max-perplexity", (middle[0] + high[0]) / 2)
    summary = cli("score", gpt2.folder, "-", *bounds, "--json", input="\n".join([*texts, "a"])).json()
    assert ([row["text"] for row in summary["results"]], summary["filtered"], summary["null_rows"]) == (
        [middle[1]],
        2,
        1,
    )
    (row,) = cli("score", gpt2.folder, "-", "--context-field", "q", input='{"q": "the cat", "text": " sat"}').rows()
    assert row["nll"] == pytest.approx(nll(gpt2, "the cat sat") - nll(gpt2, "the cat"), abs=1e-4)


def command(gpt2, corpus, output):
    return [sys.executable, "-m", "onnxloss", "score", gpt2.folder, corpus, "-o", output]


def assert_whole(gpt2, corpus, output):
    rows = [json.loads(line) for line in output.read_text().splitlines()]
    assert [row["id"] for row in rows] == list(range(3000))
    assert [row["nll"] for row in rows[::300]] == pytest.approx(
        [nll(gpt2, row["text"]) for row in rows[::300]], abs=1e-3
    )
    subprocess.run(command(gpt2, corpus, straight := output.with_name("straight.jsonl")), check=True)
    assert output.read_bytes() == straight.read_bytes()


def chunks_done(journal):
    try:
        return sqlite3.connect(f"file:{journal}?mode=ro", uri=True).execute("SELECT count(*) FROM chunks").fetchone()[0]
    except sqlite3.OperationalError:
        return 0


def test_kill_9_then_resume_then_nothing_to_do(gpt2, cli, corpus, tmp_path):
    output = tmp_path / "out.jsonl"
    process = subprocess.Popen(command(gpt2, corpus, output))
    while process.poll() is None and chunks_done(tmp_path / ".out.jsonl.onnxloss") < 2:
        time.sleep(0.01)
    process.kill()
    assert (process.wait(), output.exists()) == (-9, False)
    assert "Resuming" in cli("score", gpt2.folder, corpus, "-o", output).err
    assert_whole(gpt2, corpus, output)
    assert "Already finished" in cli("score", gpt2.folder, corpus, "-o", output).err


@pytest.mark.parametrize("room", [60_000, 520_000], ids=["while scoring", "while writing"])
def test_a_full_disk_then_resume(gpt2, cli, corpus, tmp_path, room):
    output = tmp_path / "out.jsonl"
    full = subprocess.run(
        command(gpt2, corpus, output),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)),
        capture_output=True,
        text=True,
    )
    assert (full.returncode, output.exists()) == (2, False)
    assert "Free some space" in full.stderr and "Traceback" not in full.stderr
    cli("score", gpt2.folder, corpus, "-o", output)
    assert_whole(gpt2, corpus, output)


def test_no_batch_runs_twice_and_any_change_is_refused(copy, cli, tmp_path, monkeypatch):
    corpus, run, seen = corpora.write(tmp_path / "in.jsonl", 900), Runner.run, []

    def interrupted(self, batches, reduction):
        if len(seen) >= 9 and not (tmp_path / "interrupted").exists():
            (tmp_path / "interrupted").touch()
            raise KeyboardInterrupt
        seen.extend(batch.input_ids.tobytes() for batch in batches)
        return run(self, batches, reduction)

    monkeypatch.setattr(Runner, "run", interrupted)
    arguments = ("score", copy, corpus, "-o", tmp_path / "out.csv")
    cli(*arguments, status=130)
    assert "the options changed" in cli(*arguments, "--bos", status=2).err
    corpus.write_text((text := corpus.read_text()).replace("cat", "dog", 1))
    assert "the input changed" in cli(*arguments, status=2).err
    corpus.write_text(text)
    cli(*arguments)
    assert len(seen) == len(set(seen)) > 9
    damage.scale_weight(copy, "transformer.wpe.weight", 2)
    assert "the model changed" in cli(*arguments, status=2).err
    assert "Scored 900 rows" in cli(*arguments, "--overwrite").err


def test_inputs_and_other_files_are_never_overwritten(gpt2, cli, tmp_path):
    corpus = corpora.write(tmp_path / "in.jsonl", 3)
    before = corpus.read_bytes()
    (tmp_path / "link.jsonl").symlink_to(corpus)
    for given, output in ((corpus, corpus), (corpus, tmp_path / "link.jsonl"), (tmp_path, corpus)):
        assert "also an input" in cli("score", gpt2.folder, given, "-o", output, "--overwrite", status=2).err
    assert "--overwrite" in cli("score", gpt2.folder, "-", "-o", corpus, input="a b", status=2).err
    assert "not an onnxloss page" in cli("score", gpt2.folder, corpus, "--html", corpus, status=2).err
    assert corpus.read_bytes() == before


def test_an_output_inside_the_input_folder_is_not_read_back(gpt2, cli, tmp_path):
    (tmp_path / "README.md").write_text("a text, which an output of rows beside it must not hide")
    cli("score", gpt2.folder, tmp_path, "-o", tmp_path / "out.jsonl")
    assert "Already finished" in cli("score", gpt2.folder, tmp_path, "-o", tmp_path / "out.jsonl").err
