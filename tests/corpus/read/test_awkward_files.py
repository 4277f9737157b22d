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
import struct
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

import onnxloss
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
    assert "If it is not compressed" in cli("score", gpt2.folder, path, status=2).err
    (path := tmp_path / "in.jsonl").write_bytes(content)  # as a server that encodes it leaves it
    assert_scored(gpt2, cli("score", gpt2.folder, path).rows())


def test_a_file_of_pzstd_begins_with_a_skippable_frame(gpt2, cli, tmp_path):
    frame = COMPRESS["zst"](LINES)
    (path := tmp_path / "in.jsonl.zst").write_bytes(struct.pack("<III", 0x184D2A50, 4, len(frame)) + frame)
    assert_scored(gpt2, cli("score", gpt2.folder, path).rows())


def test_a_text_that_begins_like_bzip2(gpt2, cli, tmp_path):
    (tmp_path / "in.txt").write_text(text := "BZh9 is how it begins")
    assert_scored(gpt2, cli("score", gpt2.folder, tmp_path / "in.txt").rows(), [text])


def test_arrow_files_and_a_saved_data_set(gpt2, cli, tmp_path):
    datasets.Dataset.from_dict({"text": TEXTS}).save_to_disk(tmp_path / "saved")
    pyarrow.feather.write_feather(pyarrow.table({"text": TEXTS}), tmp_path / "in.arrow")
    for path in (tmp_path / "in.arrow", *tmp_path.glob("saved/*.arrow")):
        assert_scored(gpt2, cli("score", gpt2.folder, path).rows())
        assert_scored(gpt2, cli("score", gpt2.folder, "-", input=gzip.compress(path.read_bytes())).rows())
    datasets.load_from_disk(tmp_path / "saved").map(lambda row: {"more": 1})  # which leaves its cache there
    assert_scored(gpt2, cli("score", gpt2.folder, tmp_path / "saved").rows())


def test_a_linked_folder_is_read_once(gpt2, cli, tmp_path):
    corpora.write_rows(tmp_path / "in" / "a" / "1.jsonl", TEXTS[:1])
    corpora.write_rows(tmp_path / "elsewhere" / "2.jsonl", TEXTS[1:])
    for link, target in {"b": "elsewhere", "c": "elsewhere", "latest": "in/a", "up": "."}.items():
        (tmp_path / "in" / link).symlink_to(tmp_path / target)
    assert_scored(gpt2, cli("score", gpt2.folder, tmp_path / "in").rows())


@pytest.mark.parametrize("name", ["gone.jsonl", "part-00001"])
def test_a_folder_leaves_out_no_data_unless_allowed(gpt2, cli, tmp_path, name):
    (tmp_path / "in.jsonl").write_bytes(LINES)
    if name == "gone.jsonl":
        (tmp_path / name).symlink_to("nowhere")
    else:
        (tmp_path / name).write_bytes(LINES)
        assert_scored(gpt2, cli("score", gpt2.folder, tmp_path, tmp_path / name).rows(), TEXTS * 2)
    for command in ("score", "perplexity"):
        assert name in cli(command, gpt2.folder, tmp_path, status=2).err
    assert_scored(gpt2, cli("score", gpt2.folder, tmp_path / "in*").rows())
    allowed = onnxloss.score(gpt2.model, tmp_path, allow="skipped-files")
    assert_scored(gpt2, allowed.results)
    assert "skipped-files" in [notice.kind for notice in allowed.notices]


def test_what_describes_a_data_set_is_no_part_of_it(gpt2, cli, tmp_path):
    for name in ("README.md", "LICENSE", "_SUCCESS", "logo.png"):
        (tmp_path / name).write_text("about the data")
    assert_scored(gpt2, cli("score", gpt2.folder, tmp_path).rows(), ["about the data"])  # a folder of texts
    (tmp_path / "in.jsonl").write_bytes(LINES)
    (tmp_path / "prepare.py").write_text("pass")
    assert_scored(gpt2, cli("score", gpt2.folder, tmp_path).rows())


@pytest.mark.parametrize(
    ("content", "flags", "real_format"),
    [
        ("body\n" + "\n".join(TEXTS), ["--field", "body"], "csv"),
        ("id\ttext\r\n" + "\r\n".join(f"7\t{text}" for text in TEXTS), [], "tsv"),
        (LINES.decode(), [], "jsonl"),
    ],
    ids=["field", "header", "jsonl"],
)
def test_rows_under_the_name_of_a_text_are_not_scored_as_lines(gpt2, cli, tmp_path, content, flags, real_format):
    (path := tmp_path / "in.txt").write_text(content)
    assert "Pass its --format" in cli("score", gpt2.folder, path, *flags, status=2).err
    assert_scored(gpt2, cli("score", gpt2.folder, path, *flags, "--format", real_format).rows())
    assert_scored(gpt2, cli("score", gpt2.folder, path, *flags, "--format", "text").rows(), content.splitlines())


@pytest.mark.parametrize("files", [[[1, 2, 1]], [[1, 2], [2, 3]]], ids=["comes back", "crosses files"])
def test_a_group_in_two_parts_is_refused(gpt2, cli, tmp_path, files):
    for number, items in enumerate(files):
        corpora.write_rows(tmp_path / f"{number}.jsonl", [{"item": item, "text": "the cat"} for item in items])
    arguments = ("score", gpt2.folder, tmp_path, "--group-by", "item")
    assert "sort the input" in cli(*arguments, status=2).err
    assert_scored(gpt2, cli(*arguments, "--allow", "split-groups").rows(), ["the cat"] * sum(map(len, files)))


def test_flat_rows_are_numbered_by_their_place_in_the_input(gpt2, cli, tmp_path):
    texts = [None, "a b", None, None, "c d", "e f", None, "g h"]
    given = [{"place": place, "text": text} for place, text in enumerate(texts)]
    corpora.write_rows(tmp_path / "in" / "1.jsonl", given[:3])
    corpora.write_rows(tmp_path / "in" / "2.jsonl", given[3:])
    for unit in ("word", "token"):
        arguments = ("score", gpt2.folder, tmp_path / "in", "--rows", unit, "--skip-bad-rows")
        cli(*arguments, "-o", f"{tmp_path}/{unit}/")
        in_shards = [row for name in ("1.jsonl", "2.jsonl") for row in corpora.read_rows(tmp_path / unit / name)]
        for rows in (cli(*arguments).rows(), cli(*arguments, "--keep-fraction", 1).rows(), in_shards):
            assert {(row["place"], row["row"]) for row in rows} == {(1, 1), (4, 4), (5, 5), (7, 7)}


def test_an_empty_text_in_a_table_of_one_column_is_a_row(gpt2, cli, tmp_path):
    pandas.DataFrame({"text": ["a b", "", "c d"]}).to_csv(tmp_path / "in.csv", index=False)
    assert [row["text"] for row in cli("score", gpt2.folder, tmp_path / "in.csv").rows()] == ["a b", "", "c d"]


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
    assert "line 2: a quote opens here" in said and "--format plain-tsv" in said
    assert_scored(gpt2, cli("score", gpt2.folder, path, "--format", "plain-tsv").rows(), texts)
    for flags in (["--format", "csv"], ["--allow", "guessed-format"]):
        assert_scored(gpt2, cli("score", gpt2.folder, path, *flags).rows(), ["He left\n1\tShe stayed\n2\tIt was 5"])


@pytest.mark.parametrize(
    "texts", [['"He left', 'It was 5"'], ['"Yes."', '"No," she said']], ids=["joined", "taken off"]
)
def test_a_tsv_of_one_column_whose_quotes_may_be_text(gpt2, cli, tmp_path, texts):
    (path := tmp_path / "in.tsv").write_text("\n".join(["text", *texts]))
    assert "--format plain-tsv" in cli("score", gpt2.folder, path, status=2).err
    assert_scored(gpt2, cli("score", gpt2.folder, path, "--format", "plain-tsv").rows(), texts)


def test_a_tsv_that_has_shown_its_quotes_to_be_text_keeps_them_all(gpt2, cli, tmp_path):
    texts = ['"No," she said', '"Yes."', '"He left', 'It was 5"']
    (tmp_path / "in.tsv").write_text("\n".join(["text", *texts]))
    assert_scored(gpt2, cli("score", gpt2.folder, tmp_path / "in.tsv").rows(), texts)


TABLE = pandas.DataFrame({"id": [7, 8], "text": TEXTS})
JSON_FORMS = {
    "texts": json.dumps(TEXTS),
    "wrapped": json.dumps({"version": 1, "data": [{"text": text} for text in TEXTS]}, indent=2),
    "only a list": json.dumps({"count": 2, "posts": [{"text": text} for text in TEXTS]}),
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


def test_the_replies_of_a_post_are_not_taken_for_the_rows(gpt2, cli, tmp_path):
    (path := tmp_path / "in.json").write_text(json.dumps({"body": "a post", "replies": [{"text": t} for t in TEXTS]}))
    assert "--field" in cli("score", gpt2.folder, path, status=2).err
    assert_scored(gpt2, cli("score", gpt2.folder, path, "--field", "body").rows(), ["a post"])
    assert_scored(gpt2, cli("score", gpt2.folder, path, "--allow", "guessed-format").rows())


def test_a_field_too_deep_for_parquet_is_refused_before_scoring(gpt2, cli, tmp_path, monkeypatch):
    corpus = corpora.write_rows(tmp_path / "in.jsonl", [{"text": "a b", "deep": json.loads("[" * 70 + "1" + "]" * 70)}])
    monkeypatch.setattr(Runner, "run", lambda self, *_, run=Runner.run: ran.append(1) or run(self, *_))
    ran = []
    assert "write .jsonl" in cli("score", gpt2.folder, corpus, "-o", tmp_path / "out.parquet", status=2).err
    assert not ran and not (tmp_path / "out.parquet").exists()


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


def test_links_lose_no_file_and_repeat_none(gpt2, cli, tmp_path):
    corpora.write_rows(tmp_path / "store" / "sub" / "1.jsonl", TEXTS[:1])
    corpora.write_rows(tmp_path / "store" / "2.jsonl", TEXTS[1:])
    (folder := tmp_path / "in").mkdir()
    for link, target in {"a": "store/sub", "b": "store", "latest.jsonl": "store/2.jsonl"}.items():
        (folder / link).symlink_to(tmp_path / target)
    assert_scored(gpt2, cli("score", gpt2.folder, folder).rows())


def test_a_folder_of_rows_keeps_its_texts_and_passes_over_its_trimmings(gpt2, cli, tmp_path):
    corpora.write_rows(tmp_path / "a.jsonl", TEXTS)
    for name in ("README_zh.md", "LICENSE-MIT", "requirements.txt", "a.jsonl.dvc", "nohup.out", "docs/notice.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    assert_scored(gpt2, cli("score", gpt2.folder, tmp_path).rows(), [*TEXTS, "docs/notice.txt"])


def test_a_table_that_is_compressed_inside_may_say_so_in_its_name(gpt2, cli, tmp_path):
    pandas.DataFrame({"text": TEXTS}).to_parquet(file := tmp_path / "in.parquet.gz", compression="gzip")
    assert_scored(gpt2, cli("score", gpt2.folder, file).rows())
    assert_scored(gpt2, cli("score", gpt2.folder, "-", input="BZh9 and so on").rows(), ["BZh9 and so on"])
