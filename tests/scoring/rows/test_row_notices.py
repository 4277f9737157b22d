"""A row whose meaning has changed says so, and wins no filter and no choice by it."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas
import pytest

import onnxloss
from support import corpora, truth
from support import tokenizer_family as family

ENGLISH = ["the cat sat on the mat", "a dog ran in paris", "zq xj vk", "the cat"]
EMOJI = ["the 🙂 🙂 🙂 🙂", "the 😀🎉 🚀 🙂"]


def kinds(result):
    return [notice["kind"] if isinstance(notice, dict) else notice.kind for notice in result if notice]


@pytest.fixture(scope="module")
def fond_of_unknown(tmp_path_factory):
    """Like a real model, it finds the unknown token easy to predict."""
    folder, model = tmp_path_factory.mktemp("unknown"), family.Model(family.word_piece().get_vocab_size())
    model.table.data[:, 0], model.head.data[0, family.word_piece().token_to_id("<unk>")] = 1, 9
    family.word_piece().save(str(model.write(folder).with_name("tokenizer.json")))
    return onnxloss.load(folder / "model.onnx")


@pytest.mark.parametrize("keeping", [{"keep_fraction": 4 / 6}, {"max_perplexity": 1e7}])
def test_unreadable_rows_say_how_much_and_win_no_filter(fond_of_unknown, keeping):
    rows = [{"text": text} for text in EMOJI + ENGLISH]
    everything = onnxloss.score(fond_of_unknown, rows)
    assert max(row["perplexity"] for row in everything.results[:2]) < min(
        row["perplexity"] for row in everything.results[2:]
    )
    kept = onnxloss.score(fond_of_unknown, rows, **keeping)
    assert [row["text"] for row in kept.results] == ENGLISH
    amounts = [[(notice["kind"], notice["amount"]) for notice in row.get("notices", [])] for row in everything.results]
    assert amounts == [[("unreadable", 16)]] * 2 + [[]] * 4
    assert "In 2 row(s): 32 byte(s)" in next(n.message for n in kept.notices if n.kind == "unreadable")


def test_unreadable_text_wins_no_choice(fond_of_unknown):
    choices = [[" 🙂", " cat"], [" 🙂", " 🚀"]]
    against_a_word, against_another = fond_of_unknown.choose(choices, contexts=["the"] * 2)
    assert against_a_word.choice_nll[0] < against_a_word.choice_nll[1] and against_a_word.best == 1
    assert against_another.best is None
    assert against_a_word.notices[0].message.startswith("Choice 0: 4 byte(s)")


def test_unreadable_context_is_told_from_unreadable_text(fond_of_unknown):
    first, after = *fond_of_unknown.score(["🙂 the cat"]), *fond_of_unknown.score([" cat"], contexts=["the 🙂"])
    assert kinds(first.notices) == kinds(after.notices) == ["unreadable-context"]
    regions = [{"item": 1, "text": text} for text in ("the cat", "🙂 sat", "on")]
    found = onnxloss.score(fond_of_unknown, regions, group_by="item").results
    assert [kinds(row.get("notices", [])) for row in found] == [[], ["unreadable"], []]


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_a_cut_context_is_on_its_row_in_every_format(gpt2, cli, tmp_path, suffix):
    rows = [{"q": "1" * length, "text": "2", "notices": "mine"} for length in (3, 20)]
    file, output = corpora.write_rows(tmp_path / "in.jsonl", rows), tmp_path / f"out.{suffix}"
    arguments = ("score", gpt2.folder, file, "--context-field", "q", "--window", 8, "-o", output, "--json")
    for _ in ("scored", "found finished"):
        assert "cut-context" in kinds(cli(*arguments).json()["notices"])
    read = {"jsonl": lambda path: pandas.read_json(path, lines=True), "csv": pandas.read_csv}
    table = read.get(suffix, pandas.read_parquet)(output)
    (notice,) = json.loads(table["notices"][1]) if suffix == "csv" else table["notices"][1]
    assert (notice["kind"], notice["amount"], list(table["input_notices"])) == ("cut-context", 12, ["mine"] * 2)
    assert table["nll"][1] == pytest.approx(truth.losses(gpt2.torch, gpt2.words("1" * 8 + "2").input_ids)[-1], abs=1e-4)


def test_a_cut_context_wins_no_filter_unless_that_is_allowed(gpt2):
    rows = [{"q": str(digit) * length, "text": "2"} for digit in range(10) for length in (3, 20)]
    options = {"context_field": "q", "window": 8}
    by_figure = sorted(onnxloss.score(gpt2.model, rows, **options).results, key=lambda row: row["perplexity"])
    whole, cut = ([row["q"] for row in by_figure if len(row["q"]) == length] for length in (3, 20))
    assert {row["q"] for row in by_figure[:10]} != set(whole)

    def kept(**more):
        return {row["q"] for row in onnxloss.score(gpt2.model, rows, **options, **more).results}

    assert kept(keep_fraction=0.5) == kept(max_perplexity=1e9) == kept(min_perplexity=1) == set(whole)
    assert kept(keep_fraction=0.6) == {*whole, *cut[:2]}
    assert kept(keep_fraction=0.5, allow="cut-context") == {row["q"] for row in by_figure[:10]}


def test_choices_keep_the_same_part_of_a_long_context(gpt2):
    context, choices = "0123456789" * 2, ["1", "12345"]
    (result,) = gpt2.model.choose([choices], contexts=[context], window=8)
    expected = [truth.losses(gpt2.torch, gpt2.words("6789" + own).input_ids)[3:].sum() for own in choices]
    assert result.choice_nll == pytest.approx(expected, abs=1e-4)
    assert [notice.amount for notice in result.notices] == [16, 16]


def test_a_masked_models_choices_do_too(bert):
    choices = ["1", "123"]
    (result,) = bert.model.choose([choices], contexts=["0123456789" * 2], window=10)
    (short,) = bert.model.choose([choices], contexts=["56789"], window=10)
    ids = bert.words("567891").input_ids
    masked = [[*ids[:-2], bert.words.mask_token_id, ids[-1]]]
    expected = truth.own_token_loss(bert.torch, input_ids=masked, labels=[ids])[0][0, -2]
    assert result.choice_nll == pytest.approx([expected, short.choice_nll[1]], abs=1e-4)


@pytest.mark.parametrize("separator", ["\n", "\n\n", "\t", " \n"])
def test_a_line_break_after_the_context_is_context(gpt2, separator):
    rows = [{"q": "the cat", "text": "sat"}]
    (row,) = onnxloss.score(gpt2.model, rows, context_field="q", separator=separator, per_token=True).results
    count = len(gpt2.words("sat").input_ids)
    expected = truth.losses(gpt2.torch, gpt2.words(f"the cat{separator}sat").input_ids)[-count:]
    assert [token["loss"] for token in row["per_token"]] == pytest.approx(list(expected), abs=1e-4)


def test_each_thread_gets_its_own_notices(fond_of_unknown):
    def amounts(count):
        result = fond_of_unknown.perplexity("the cat" + " 🙂" * count)
        return [notice.message.split()[3] for notice in result.notices if notice.kind == "unreadable"]

    counts = list(np.arange(48) % 4)
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(amounts, counts)) == [[str(4 * count)] if count else [] for count in counts]


@pytest.mark.parametrize("command", ["perplexity", "score", "compare"])
def test_notices_are_in_json_and_on_pages(fond_of_unknown, command, cli, tmp_path):
    models, page = [fond_of_unknown.folder] * (1 + (command == "compare")), tmp_path / "a.html"
    found = cli(command, *models, "-", "--json", "--html", page, input="the cat 🙂").json()
    (message,) = (notice["message"] for notice in found["notices"] if notice["kind"] == "unreadable")
    assert "4 byte(s)" in message and message in page.read_text()


def test_a_mask_wins_no_choice(bert):
    (result,) = bert.model.choose([["the <mask> cat", "the 123 cat"]])
    assert result.choice_nll[0] < result.choice_nll[1] and result.best == 1
