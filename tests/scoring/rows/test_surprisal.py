"""Words, regions, the likeliest tokens and choices, against PyTorch."""

import json
import math

import numpy as np
import pandas
import pytest
import torch

import onnxloss
from support import corpora, truth

TEXT = "the cat sat in a zoo, raining"
STIMULI = [
    {"item": item, "condition": condition, "text": region}
    for item, condition, regions in [
        (1, "a", ["the cat", "sat on", "the mat"]),
        (1, "b", ["the cat", "", "ran"]),
        (2, "b", ["one more", "text"]),
    ]
    for region in regions
]


def log_probs(made, text):
    """The ids, and the prediction after each."""
    ids = made.words(text).input_ids
    return ids, truth.logits(made.torch, ids).log_softmax(-1)


def nll(made, text):
    ids = made.words(text).input_ids
    return truth.losses(made.torch, ids).sum() if len(ids) > 1 else 0.0


def prefixes(parts):
    return [" ".join(filter(None, parts[:count])) for count in range(len(parts) + 1)]


@pytest.mark.parametrize("name", ["out.csv", "out.parquet", "out.jsonl"])
def test_a_row_for_each_word(mistral, cli, tmp_path, name):
    corpus = corpora.write_rows(tmp_path / "in.jsonl", [{"id": 7, "text": "the dog"}, {"id": 8, "text": TEXT}])
    cli("score", mistral.folder, corpus, "--rows", "word", "--rank", "--entropy", "-o", path := tmp_path / name)
    read = {".csv": pandas.read_csv, ".parquet": pandas.read_parquet}.get(path.suffix)
    table = read(path) if read else pandas.read_json(path, lines=True)
    columns = ["id", "text", "row", "index", "word", "start", "end", "loss", "surprisal", "rank", "entropy"]
    assert list(table.columns) == columns
    words, (ids, predictions) = table[table.row == 1], log_probs(mistral, TEXT)
    assert list(words.word) == TEXT.split() and list(words["index"]) == list(range(7)) and set(words.id) == {8}
    expected = np.diff([nll(mistral, prefix) for prefix in prefixes(TEXT.split())])
    assert list(words.surprisal) == pytest.approx(expected / math.log(2), abs=1e-3)
    firsts = [len(mistral.words(prefix).input_ids) for prefix in prefixes(TEXT.split())[:-1]]
    assert list(words["rank"]) == [1 + (predictions[n - 1] > predictions[n - 1, ids[n]]).sum() for n in firsts]
    entropies = torch.distributions.Categorical(logits=predictions).entropy()
    assert list(words.entropy) == pytest.approx([entropies[n - 1].item() for n in firsts], abs=1e-4)


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_the_likeliest_tokens(exported, cli, precision):
    made = exported("gpt2") if precision == "fp32" else exported("gpt2", precision="int8")
    rows = cli("score", made.folder, "--text", TEXT, "--rows", "token", "--top-k", 3).rows()
    ids, predictions = log_probs(made, TEXT)
    assert [row["id"] for row in rows] == ids and rows[0]["top"] is None
    for row, prediction in zip(rows[1:], predictions, strict=False):
        top_ids, logprobs = ([other[name] for other in row["top"]] for name in ("id", "logprob"))
        tolerance = 1e-4 if precision == "fp32" else 0.1
        assert logprobs == pytest.approx(prediction.topk(3).values.tolist(), abs=tolerance)
        assert logprobs == pytest.approx(prediction[top_ids].tolist(), abs=tolerance)
        assert [other["token"] for other in row["top"]] == [made.words.decode(id) for id in top_ids]


def test_the_word_boundary(mistral):
    begins_word = torch.zeros(mistral.torch.config.vocab_size, dtype=torch.bool)
    begins_word[[id for token, id in mistral.words.get_vocab().items() if token.startswith("Ġ")]] = True
    boundary = begins_word.clone()
    boundary[mistral.words.eos_token_id] = True

    def log_probability(words):
        """That the text begins with exactly these whole words."""
        then = log_probs(mistral, words)[1][-1][boundary if words else ~begins_word]
        return then.logsumexp(0).item() - nll(mistral, words)

    expected = -np.diff([log_probability(prefix) for prefix in prefixes(TEXT.split())])
    (score,) = mistral.model.score(TEXT, word_boundary=True)
    assert [word.loss for word in score.per_word] == pytest.approx(expected, abs=1e-4)
    assert score.nll == pytest.approx(nll(mistral, TEXT), abs=1e-4)
    (continued,) = mistral.model.score([" sat in"], contexts=["the cat"], word_boundary=True)
    assert [word.loss for word in continued.per_word] == pytest.approx(expected[2:4], abs=1e-4)


def test_each_region_gets_its_own_part_of_its_sentence(mistral, cli, tmp_path):
    pandas.DataFrame(STIMULI).to_csv(path := tmp_path / "stimuli.csv", index=False)
    sentences = (["the cat", "sat on", "the mat"], ["the cat", "", "ran"], ["one more", "text"])
    expected = np.concatenate([np.diff([nll(mistral, prefix) for prefix in prefixes(own)]) for own in sentences])
    rows = cli("score", mistral.folder, path, "--group-by", "item,condition").rows()
    assert [row["nll"] or 0 for row in rows] == pytest.approx(expected, abs=1e-4) and rows[4]["nll"] is None

    words = onnxloss.score(mistral.model, pandas.DataFrame(STIMULI), group_by=["item", "condition"], rows="word")
    table = pandas.DataFrame(words.results)
    assert list(table.groupby("row").loss.sum()) == pytest.approx(expected[expected > 0], abs=1e-4)
    assert all(row["text"][row["start"] : row["end"]] == row["word"] for row in words.results)


def test_spaces_around_a_region_change_nothing(mistral):
    rows = [{"item": 1, "text": part} for part in ("the cat ", "  sat on ", " the mat")]
    expected = np.diff([nll(mistral, prefix) for prefix in prefixes(["the cat", "sat on", "the mat"])])
    words = pandas.DataFrame(onnxloss.score(mistral.model, rows, group_by="item", rows="word").results)
    assert list(words.groupby("row").loss.sum()) == pytest.approx(expected, abs=1e-4)
    assert list(words.word) == ["the", "cat", "sat", "on", "the", "mat"]


def test_a_group_is_never_cut_between_chunks(mistral):
    rows = [{"item": n, "text": part} for n in range(400) for part in ("the cat", "sat on the", "mat")]
    found = [row["nll"] for row in onnxloss.score(mistral.model, rows, group_by="item").results]
    expected = np.diff([nll(mistral, prefix) for prefix in prefixes(["the cat", "sat on the", "mat"])])
    assert found == pytest.approx(np.tile(expected, 400), abs=1e-4)


def test_choices_in_fields_or_in_a_list(gpt2, cli, tmp_path):
    row = {"q": "the cat", "a": "sat on the mat", "b": "ran", "both": ["sat on the mat", "ran"]}
    alone = [nll(gpt2, row[name]) for name in "ab"]
    after = [nll(gpt2, f"the cat {row[name]}") - nll(gpt2, "the cat") for name in "ab"]
    in_context = ("--context-field", "q", "--separator", " ")
    for choices, flags, expected in [("a,b", (), alone), ("a,b", in_context, after), ("both", in_context, after)]:
        (found,) = cli("score", gpt2.folder, "-", "--choices", choices, *flags, input=json.dumps(row)).rows()
        assert (found["choice_nll"], found["best"]) == (pytest.approx(expected, abs=1e-4), np.argmin(expected))

    corpus = corpora.write_rows(tmp_path / "in.jsonl", [row])
    result = cli("score", gpt2.folder, corpus, "--choices", "both", *in_context[:2], "-o", tmp_path / "out.parquet")
    assert "--separator" in result.err
    assert len(pandas.read_parquet(tmp_path / "out.parquet").choice_nll[0]) == 2
    (chosen,) = gpt2.model.choose([[" sat on the mat", " ran"]], contexts=["the cat"])
    assert chosen.choice_nll == pytest.approx(after, abs=1e-4)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--rows", "words"], "word"),
        (["--rows", "word", "--per-token"], "either words or tokens"),
        (["--top-k", 0], "--top-k"),
        (["--top-k", 500], "vocabulary"),
        (["--turns", "last"], "--chat"),
        (["--choices", "text"], "no list of choices"),
        (["--choices", "text,nope"], "no field 'nope'"),
        (["--choices", "text,text", "--rank"], "one sum for each choice"),
        (["--choices", "text", "--choices", "item"], "with commas"),
        (["--group-by", "nope"], "no field 'nope'"),
        (["--group-by", "item", "--skip-bad-rows"], "hole"),
        (["--keep-fraction", 30], "at most 1"),
    ],
)
def test_a_mistake_is_named(gpt2, cli, flags, message):
    assert message in cli("score", gpt2.folder, "-", *flags, input=json.dumps(STIMULI[0]), status=2).err
