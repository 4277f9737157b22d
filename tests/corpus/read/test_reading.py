"""Files as people save them."""

import csv
import gzip
import io
import json

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnxloss.corpus.read import formats, json_format
from support import truth

TEXTS = ['the cat, "Tom"; sat', "é 東京\nand a second line", "one more"]
RECORDS = [{"id": str(number), "text": text} for number, text in enumerate(TEXTS)]


def table(separator):
    writer = csv.DictWriter(buffer := io.StringIO(), ["id", "text"], delimiter=separator, lineterminator="\n")
    writer.writeheader()
    writer.writerows(RECORDS)
    return buffer.getvalue()


FILES = {
    "a.jsonl": "\n\n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS),
    "a.json": json.dumps(RECORDS, indent=2),
    "lines.json": "\n".join(map(json.dumps, RECORDS)),
    "a.csv": "\n" + table(",") + ",\n\n",
    "semicolons.csv": "sep=;\n" + table(";"),
    "spaced.csv": table(";").replace("id;", "id; ").replace("\n0;", "\n0; ").replace("\n2;", "\n2; "),
    "a.tsv": table("\t"),
}
SAVES = {
    "clean": str.encode,
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16, big-endian": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "gzip": lambda text: gzip.compress(text.encode()),
}


def expected(made, texts=TEXTS):
    return pytest.approx([truth.losses(made.torch, made.words(text).input_ids).sum() for text in texts], abs=1e-4)


@pytest.mark.parametrize("save", SAVES)
@pytest.mark.parametrize("name", FILES)
def test_every_form_gives_the_same_rows(gpt2, cli, tmp_path, name, save):
    (path := tmp_path / (name + ".gz" * (save == "gzip"))).write_bytes(SAVES[save](FILES[name]))
    rows = cli("score", gpt2.folder, path).rows()
    assert [{"id": row["id"], "text": row["text"]} for row in rows] == RECORDS
    assert [row["nll"] for row in rows] == expected(gpt2)


@pytest.mark.parametrize("save", SAVES)
def test_text_by_line_and_by_file_from_standard_input(gpt2, cli, save):
    text = "the cat\n\nthe dog\n"
    assert [r["nll"] for r in cli("score", gpt2.folder, "-", input=SAVES[save](text)).rows()] == expected(
        gpt2, ["the cat", "the dog"]
    )
    assert [cli("perplexity", gpt2.folder, "-", "--json", input=SAVES[save](text)).json()["nll"]] == expected(
        gpt2, [text]
    )


def test_folders_patterns_and_parquet(gpt2, cli, tmp_path):
    (tmp_path / "in").mkdir()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS[:2]), tmp_path / "in" / "1.parquet")
    (tmp_path / "in" / "2.txt").write_text(TEXTS[2])
    for name in (tmp_path / "in", tmp_path / "**" / "[12].*"):
        assert [row["nll"] for row in cli("score", gpt2.folder, name).rows()] == expected(gpt2)
    assert [row["nll"] for row in cli("score", gpt2.folder, "-", input=FILES["a.jsonl"]).rows()] == expected(gpt2)


def test_a_json_array_is_read_in_blocks(gpt2, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(json_format, "_READ_SIZE", 3)
    (tmp_path / "a.json").write_text(json.dumps([TEXTS[0], RECORDS[1], 12345, TEXTS[2]], indent=1))
    result = cli("score", gpt2.folder, tmp_path / "a.json", "--skip-bad-rows")
    assert [row["nll"] for row in result.rows()] == expected(gpt2)
    assert "line 7: it is 12345" in result.err


JSON_VALUES = st.recursive(
    st.none() | st.integers() | st.floats() | st.text(st.characters(codec="utf-8")),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(st.characters(codec="utf-8")), inner),
    max_leaves=6,
)


@given(st.lists(JSON_VALUES), st.sampled_from([None, 1]), st.integers(1, 9))
def test_a_streamed_array_has_the_items_that_were_saved(items, indent, read_size):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_format, "_READ_SIZE", read_size)
        found = [value for _, value in json_format.read(io.StringIO(json.dumps(items, indent=indent)))]
    assert json.dumps(found) == json.dumps(items)


def test_plain_tsv_keeps_its_quotes(gpt2, cli, tmp_path):
    (tmp_path / "a.tsv").write_text('id\ttext\n1\t"Hello," she said\n')
    assert cli("score", gpt2.folder, tmp_path / "a.tsv").rows()[0]["text"] == '"Hello," she said'


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a b"}\n{"text": \n', "line 2: it is not valid JSON"),
        ("a.jsonl", b'{"text": "a b"}\n\n{"text": null}\n', "line 3: the field 'text' is null"),
        (
            "a.jsonl",
            b'{"text": "a b"}\n{"body": "a", "id": 1}\n',
            "line 2: there is no field 'text'. The fields are: 'body', 'id'",
        ),
        ("a.jsonl", b'{"text": "a b"}\n{"text": "\\ud800"}\n', "line 2: the field 'text' holds half"),
        ("a.csv", b"id,text\n1,a b\n2,a, b\n", "line 3: it has 3 cell(s)"),
        ("a.csv", b'id,text\n1,a b\n2,"open\n', "line 3: its quotes"),
        ("a.txt", b"a b\ncaf\xe9\n", "line 2: it is not UTF-8"),
        ("a.txt", b"a b\n" + b"x" * (formats.ROW_LIMIT + 1), "line 2: the row is past the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_row_stops_the_run_or_is_counted(gpt2, cli, tmp_path, name, content, message):
    (path := tmp_path / name).write_bytes(content)
    for command in ("score", "perplexity"):
        assert f"{path}, {message}" in cli(command, gpt2.folder, path, "--unit", "line", status=2).err
    result = cli("score", gpt2.folder, path, "--skip-bad-rows")
    assert [row["nll"] for row in result.rows()] == expected(gpt2, ["a b"])
    assert "Skipped 1 bad row" in result.err


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", b'[{"text": "a b"},', "cut short"),
        ("a.jsonl.gz", gzip.compress(b'{"text": "a b"}\n' * 99)[:-12], "truncated or damaged gzip"),
        ("a.parquet", b"PAR1", "not whole Parquet"),
        ("a.csv", b"text,text\na,b\n", "two columns"),
        ("a.csv", b"A report,\n\nid,text\n1,a b\n", "If line 3 is the header"),
        ("a.csv", b"body\na b\n", "All 1 rows are bad"),
        ("a.txt", b"", "no rows"),
        ("a.txt", b"a\nb\n", "all 2 rows are empty or a single token"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_skipping_cannot_mend(gpt2, cli, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    assert message in cli("score", gpt2.folder, tmp_path / name, "--skip-bad-rows", status=2).err


@pytest.mark.parametrize(
    "command", [["perplexity"], ["score"], ["compare", "other"], ["check", "--text-file"], ["train"]]
)
def test_a_name_that_matches_nothing(gpt2, cli, tmp_path, command):
    for name in (tmp_path / "*.txt", tmp_path):
        assert f"{name} matches no file" in cli(command[0], gpt2.folder, *command[1:], name, status=2).err
