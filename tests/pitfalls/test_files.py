"""Corpora as they are published, and outputs that other programs must read."""

import array
import bz2
import fcntl
import gzip
import io
import json
import lzma
import os
import pickle
import pty
import subprocess
import sys
import termios
import time
import tracemalloc
import zipfile

import datasets
import numpy as np
import pandas
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

from onnxloss.runtime.runner import Runner
from onnxloss.store import staging
from support import corpora, damage, truth

TEXTS = ["one text", "another é"]
LINES = "".join(json.dumps({"text": text}) + "\n" for text in TEXTS).encode()
COMPRESS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda content: pyarrow.compress(content, "zstd", asbytes=True),
}


def assert_scored(made, rows, texts=TEXTS):
    expected = [truth.losses(made.torch, made.words(text).input_ids).sum() for text in texts]
    assert [row["nll"] for row in rows] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("suffix", COMPRESS)
def test_compressed_files_by_name_in_a_folder_and_through_a_pipe(gpt2, cli, tmp_path, suffix):
    (path := tmp_path / f"in.jsonl.{suffix}").write_bytes(
        content := COMPRESS[suffix](LINES[:21]) + COMPRESS[suffix](LINES[21:])
    )
    for name in (path, tmp_path, "-"):
        assert_scored(gpt2, cli("score", gpt2.folder, name, input=content).rows())
    cli("score", gpt2.folder, path, "-o", output := tmp_path / f"out.csv.{suffix}")
    assert_scored(gpt2, cli("score", gpt2.folder, output).rows())
    assert output.read_bytes()[:2] == content[:2]
    second_part = len(COMPRESS[suffix](LINES[:21]))
    for damaged in (content[:-9], content[:second_part] + b"??" + content[second_part + 2 :]):
        path.write_bytes(damaged)
        assert "truncated or damaged" in cli("score", gpt2.folder, path, "--skip-bad-rows", status=2).err
    path.write_bytes(LINES)  # as a browser leaves it
    assert_scored(gpt2, cli("score", gpt2.folder, path).rows())


def test_arrow_files_and_a_saved_data_set(gpt2, cli, tmp_path):
    datasets.Dataset.from_dict({"text": TEXTS}).save_to_disk(tmp_path / "saved")
    pyarrow.feather.write_feather(pyarrow.table({"text": TEXTS}), tmp_path / "in.arrow")
    for path in (tmp_path / "in.arrow", *tmp_path.glob("saved/*.arrow")):
        assert_scored(gpt2, cli("score", gpt2.folder, path).rows())
        assert_scored(gpt2, cli("score", gpt2.folder, "-", input=gzip.compress(path.read_bytes())).rows())
    datasets.load_from_disk(tmp_path / "saved").map(lambda row: {"more": 1})  # which leaves its cache there
    assert_scored(gpt2, cli("score", gpt2.folder, tmp_path / "saved").rows())


def test_links_that_a_folder_leaves_out_are_named(gpt2, cli, tmp_path):
    (tmp_path / "in.jsonl").write_bytes(LINES)
    (tmp_path / "gone.jsonl").symlink_to("nowhere")
    (tmp_path / "more").symlink_to(gpt2.folder)
    said = cli("score", gpt2.folder, tmp_path).err
    assert "gone.jsonl is left out" in said and "more is left out" in said


def test_a_slow_pipe_is_read_in_the_same_format(gpt2):
    process = subprocess.Popen([sys.executable, "-m", "onnxloss", "score", gpt2.folder, "-"], stdin=-1, stdout=-1)
    os.write(process.stdin.fileno(), b"[\n")
    while array.array("i", fcntl.ioctl(process.stdin, termios.FIONREAD, bytes(4)))[0] and process.poll() is None:
        time.sleep(0.01)  # until it has taken that
    printed, _ = process.communicate(json.dumps(TEXTS)[1:].encode())
    assert_scored(gpt2, map(json.loads, printed.splitlines()))


def test_skipped_rows_are_reported_when_reading_stops_early(gpt2, cli, tmp_path):
    (tmp_path / "in.jsonl").write_bytes(b"\0" * 100 + b"\n" + LINES)
    assert "line 1" in cli("perplexity", gpt2.folder, tmp_path, "--skip-bad-rows", "--max-windows", 1).err


def zipped():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("in.txt", "\n".join(corpora.texts(99)))
    return buffer.getvalue()


@pytest.mark.parametrize(
    "content",
    [
        zipped(),
        np.random.default_rng(0).bytes(9999),
        pickle.dumps(["a line\n" * 9] * 9),
        pyarrow.compress(LINES * 99, "lz4", asbytes=True),
    ],
    ids=["zip", "random", "pickle", "lz4"],
)
def test_any_other_binary_file_cannot_be_skipped_row_by_row(gpt2, cli, tmp_path, content):
    (tmp_path / "in.data").write_bytes(content)
    assert "is a binary file" in cli("score", gpt2.folder, tmp_path / "in.data", "--skip-bad-rows", status=2).err


def test_a_quote_that_swallows_rows_of_a_tsv_is_named_and_both_fixes_work(gpt2, cli, tmp_path):
    texts = ['"He left', "She stayed", 'It was 5"']
    (path := tmp_path / "in.tsv").write_text("id\ttext\n" + "".join(f"{n}\t{text}\n" for n, text in enumerate(texts)))
    said = cli("score", gpt2.folder, path, "--skip-bad-rows", status=2).err
    assert "line 2: a quote opens here" in said and "--format plain-tsv" in said and "--format csv" in said
    assert_scored(gpt2, cli("score", gpt2.folder, path, "--format", "plain-tsv").rows(), texts)
    assert_scored(
        gpt2, cli("score", gpt2.folder, path, "--format", "csv").rows(), ["He left\n1\tShe stayed\n2\tIt was 5"]
    )


TABLE = pandas.DataFrame({"id": [7, 8], "text": TEXTS})
JSON_FORMS = {
    "texts": json.dumps(TEXTS),
    "wrapped": json.dumps({"version": 1, "data": [{"text": text} for text in TEXTS]}, indent=2),
    "lists": json.dumps({"text": TEXTS}),
    **{orient: TABLE.to_json(orient=orient) for orient in ("columns", "split", "index", "table")},
}


@pytest.mark.parametrize("form", JSON_FORMS)
def test_json_that_is_not_a_list_of_objects(gpt2, cli, tmp_path, form):
    (tmp_path / "in.json").write_text(JSON_FORMS[form])
    for name in ("-", tmp_path / "in.json"):
        assert_scored(gpt2, cli("score", gpt2.folder, name, input=JSON_FORMS[form]).rows())


def test_a_table_keeps_its_labels_and_a_row_is_not_taken_for_a_table(gpt2, cli, tmp_path):
    for orient in ("columns", "split", "index"):
        rows = cli("score", gpt2.folder, "-", input=TABLE.set_axis(["a", "b"]).to_json(orient=orient)).rows()
        assert [(row["index"], row["id"]) for row in rows] == [("a", 7), ("b", 8)]
    row = json.dumps({"body": "a post", "replies": [{"text": text} for text in TEXTS]})
    for name, content in (("in.jsonl", row), ("in.json", f"[{row}]")):
        (tmp_path / name).write_text(content)
        assert "there is no field 'text'" in cli("score", gpt2.folder, tmp_path / name, status=2).err


def test_a_nested_field_is_named_and_read(gpt2, cli, tmp_path):
    rows = [{"doc": {"text": text}, "turns": [{"said": text}], "a.b": text, "a": {"b": "not this"}} for text in TEXTS]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "in.parquet")
    for path in list(tmp_path.iterdir()):
        assert "'doc.text', 'turns.0.said'" in cli("score", gpt2.folder, path, status=2).err
        for field in ("doc.text", "turns.0.said", "a.b"):
            assert_scored(gpt2, cli("score", gpt2.folder, path, "--field", field).rows())


def test_json_out_is_strict(gpt2, copy, cli, tmp_path):
    def parse(text):
        return json.loads(text, parse_constant=pytest.fail)

    damage.scale_weight(copy, "transformer.wte.weight", 1e4)
    given = '{"text": "the cat", "x": [NaN, -Infinity]}'
    cli("score", copy, "-", "--per-token", "-o", tmp_path / "out.jsonl", input=given)
    rows = [parse(cli("score", copy, "-", input=given).out), parse((tmp_path / "out.jsonl").read_text())]
    for row in (*rows, *parse(cli("score", copy, "-", "--json", input=given).out)["results"]):
        assert (row["x"], row["perplexity"]) == ([None, None], None) and row["loss"] > 709


def test_parquet_keeps_its_schema_also_when_no_row_is_kept(gpt2, cli, tmp_path):
    columns = {
        "text": pyarrow.array(TEXTS, pyarrow.large_string()),
        "small": pyarrow.array([1, None], pyarrow.int32()),
        "large": pyarrow.array([2**64 - 1, 0], pyarrow.uint64()),
        "map": pyarrow.array([[("a", 1)], []], pyarrow.map_(pyarrow.string(), pyarrow.int8())),
        "kind": pyarrow.array(["a", "b"]).dictionary_encode(),
        "when": pyarrow.array([1, 10**18 + 1], pyarrow.timestamp("ns", "UTC")),
        "time": pyarrow.array([1, 2], pyarrow.time64("ns")),
        "none": pyarrow.array([None, None], pyarrow.float32()),
    }
    pyarrow.parquet.write_table(pyarrow.table(columns, metadata={"mine": "kept"}), source := tmp_path / "in.parquet")
    cli("score", gpt2.folder, source, "--per-token", "-o", tmp_path / "all.parquet")
    cli("score", gpt2.folder, source, "--per-token", "-o", tmp_path / "none.parquet", "--max-perplexity", 1)
    given, every, none = (pyarrow.parquet.read_table(tmp_path / f"{name}.parquet") for name in ("in", "all", "none"))
    assert every.select(list(columns)).equals(given) and every.schema.metadata[b"mine"] == b"kept"
    assert (none.schema, len(none)) == (every.schema, 0)
    assert_scored(gpt2, every.select(["nll"]).to_pylist())
    assert ["".join(token["token"] for token in tokens) for tokens in every["per_token"].to_pylist()] == TEXTS
    assert cli("score", gpt2.folder, source).rows()[0]["time"] == "00:00:00.000000001"


def test_rows_with_heavy_fields_are_not_all_held_at_once(gpt2, cli, tmp_path, monkeypatch):
    """`make bench-files` measures this. Here, the batches show that rows were scored before all were read."""
    table = pyarrow.table(
        {"text": [f"{number}!" for number in range(60)], "blob": [bytes([n]) * 10**6 for n in range(60)]}
    )
    pyarrow.parquet.write_table(table, tmp_path / "in.parquet", compression="zstd")
    batches, run = [], Runner.run
    monkeypatch.setattr(Runner, "run", lambda self, wave, how: batches.extend(wave) or run(self, wave, how))
    cli("score", gpt2.folder, tmp_path / "in.parquet", "-o", tmp_path / "out.parquet")
    assert len(batches) > 2  # all these texts would fit in one
    assert pyarrow.parquet.read_table(tmp_path / "out.parquet", columns=["text", "blob"]).equals(table)


def test_the_lists_of_a_long_row_are_not_held_as_objects(gpt2, cli, tmp_path):
    """Counts what Python allocates, which does not vary with the machine. `make bench-files` measures the process."""
    (tmp_path / "in.txt").write_text(text := "x y z " * 5000)
    cli("score", gpt2.folder, "-", "-o", tmp_path / "warm.jsonl", input="a b")
    tracemalloc.start()
    try:
        cli("score", gpt2.folder, tmp_path / "in.txt", "--per-token", "--per-word", "-o", tmp_path / "out.jsonl")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    written = (tmp_path / "out.jsonl").read_text()
    assert "".join(token["token"] for token in json.loads(written)["per_token"]) == text
    assert peak < 5 * len(written)


def test_the_names_of_many_columns_are_not_compared_each_with_each(gpt2, cli, tmp_path):
    """Counts searches through a list. `make bench-files` measures the time."""
    names, calls = ",".join(f"c{number}" for number in range(2000)), []
    (tmp_path / "in.csv").write_text(f"text,{names}\n{TEXTS[0]}{',' * 2000}\n")
    sys.setprofile(lambda frame, event, function: event == "c_call" and calls.append(function.__qualname__))
    try:
        rows = cli("score", gpt2.folder, tmp_path / "in.csv").rows()
    finally:
        sys.setprofile(None)
    assert_scored(gpt2, rows, TEXTS[:1])
    assert calls.count("list.count") + calls.count("list.index") < 1000


def test_an_input_that_grows_during_the_final_write(gpt2, cli, tmp_path, monkeypatch):
    corpus, staged_file = corpora.write(tmp_path / "in.jsonl", 5), staging.staged_file

    def grow_first(path, **options):
        if path.name == "out.jsonl":
            corpora.write(corpus, 6)
        return staged_file(path, **options)

    arguments = ("score", gpt2.folder, corpus, "-o", tmp_path / "out.jsonl")
    with monkeypatch.context() as patch:
        patch.setattr(staging, "staged_file", grow_first)
        assert "The input changed" in cli(*arguments, status=2).err
    assert not (tmp_path / "out.jsonl").exists()
    assert "Scored 6 rows" in cli(*arguments, "--overwrite").err


@pytest.mark.parametrize(
    ("fault", "status", "message"),
    [(MemoryError, 2, "Out of memory. Use a smaller"), (ZeroDivisionError, 70, "a fault in onnxloss")],
)
def test_only_a_failed_check_exits_with_1(gpt2, cli, monkeypatch, fault, status, message):
    def fail(*_):
        raise fault

    monkeypatch.setattr(Runner, "run", fail)
    said = cli("perplexity", gpt2.folder, "-", input="the cat", status=status).err
    assert message in said and ("Traceback" in said) == (status == 70)


def test_a_terminal_shows_the_scored_text_and_not_a_field_of_a_like_name(gpt2):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "onnxloss", "score", gpt2.folder, "-", "--per-token"]
    subprocess.run(command, input=b'{"text": "the cat", "input_text": "something else"}', stdout=theirs, check=True)
    assert " cat" in os.read(ours, 2**16).decode()


def test_control_characters_reach_neither_stream_raw(gpt2, cli, tmp_path):
    (tmp_path / "in.csv").write_text("a\x1b[2J,text\n1\n")
    assert "a\\x1b[2J" in cli("score", gpt2.folder, tmp_path / "in.csv", status=2).err
    result = cli("score", gpt2.folder, "-", "--per-token", input="a\x9b2J\u2028b")
    assert result.out.isascii() and result.rows()[0]["text"] == "a\x9b2J\u2028b"
