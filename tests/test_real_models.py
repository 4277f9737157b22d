"""The small models from the Hub."""

import pydoc_data.topics
import shutil

import numpy as np
import pytest
import torch
import transformers

import onnxloss
from onnxloss.checks.parity.cases import PROSE
from support import chats, damage, data, truth

pytestmark = pytest.mark.slow
SENTENCE = "here is an example of gpt2 model"
LOSSES = {
    "gpt2": 5.35063,
    "distilgpt2": 5.67944,
    "HuggingFaceTB/SmolLM2-135M": 5.03515,
    "HuggingFaceTB/SmolLM2-360M": 3.54863,
    "EleutherAI/pythia-70m": 4.7118,
}


def pytorch(name):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.large] if "SmolLM2" in name else []) for name in LOSSES]
)
def test_the_command_the_api_and_a_bare_session_give_pytorchs_loss(name, cli):
    model = onnxloss.load(name)
    ids = transformers.AutoTokenizer.from_pretrained(name)(SENTENCE, return_tensors="np").input_ids
    bare = truth.run(truth.session(model.folder), input_ids=ids, attention_mask=np.ones_like(ids), labels=ids)
    command = cli("perplexity", name, "--text", SENTENCE, "--json").json()
    found = [command["loss"], model.perplexity(SENTENCE).loss, model.loss(input_ids=ids).loss, bare["loss"]]
    # Rounding alone moves one of Pythia's token losses by up to 5e-3 in PyTorch, and here are only eight.
    assert found == pytest.approx([LOSSES[name]] * 4, abs=1e-3 if "pythia" in name else 1e-4)
    assert model.path == "fused, packed"

    long = model.tokenizer.encode(" ".join(PROSE * 2)).ids
    assert model.loss(input_ids=long).loss == pytest.approx(truth.losses(pytorch(name), long).mean(), abs=1e-4)
    report = onnxloss.check(model.folder, max_length=200)
    assert report.passed, str(report)


def test_gpt2s_surprisal_with_and_without_the_word_boundary():
    model, sentence = onnxloss.load("gpt2"), "The horse raced past the barn fell"
    found = [model.score(sentence, per_word=True, word_boundary=on)[0].per_word[-1].surprisal for on in (False, True)]
    assert found == pytest.approx([18.578, 19.014], abs=1e-3)


@pytest.mark.parametrize("word_boundary", [False, True])
def test_words_equal_those_of_minicons(word_boundary):
    from minicons import scorer

    sentence = "The archaeologists near Holyhead, who were unimpressed, have left"
    (theirs,) = scorer.IncrementalLMScorer("gpt2", "cpu").word_score_tokenized(
        [sentence], str.split, bos_token=True, bow_correction=word_boundary, surprisal=True, base_two=True
    )
    (ours,) = onnxloss.load("gpt2").score(sentence, bos=True, per_word=True, word_boundary=word_boundary)
    # minicons does not count EOS as a word's end, and does not correct the first token that it scores.
    first, tolerance = (1, 0.01) if word_boundary else (0, 1e-3)
    expected = [(word, pytest.approx(surprisal, abs=tolerance)) for word, surprisal in theirs[first:]]
    assert [(word.word, word.surprisal) for word in ours.per_word[first:]] == expected and len(expected) > 6


@pytest.mark.large
def test_each_turn_of_a_real_chat_model():
    model = onnxloss.load("HuggingFaceTB/SmolLM2-135M-Instruct")
    messages = chats.conversation("Name a port in Wales.", "Holyhead, on Anglesey.", "And one in Ireland?", "Rosslare.")
    first, last = model.score([messages[:2], messages], chat=True, turns="last")
    assert [first.nll, last.nll] == pytest.approx([40.0674, 20.7013], abs=1e-3)
    assert (first.tokens, last.tokens, model.perplexity(messages, chat=True).tokens) == (10, 6, 16)


def test_gpt2_is_stored_once():
    assert sum(file.stat().st_size for file in onnxloss.load("gpt2").folder.iterdir()) < 520e6


@pytest.mark.parametrize(
    ("name", "weight"),
    [
        ("distilgpt2", "transformer.h.3.attn.c_proj.weight"),
        ("EleutherAI/pythia-70m", "gpt_neox.layers.3.mlp.dense_4h_to_h.weight.T"),
    ],
)
def test_check_sees_one_matrix_off_by_one_percent(name, weight, tmp_path):
    folder = shutil.copytree(onnxloss.load(name).folder, tmp_path / "copy")
    damage.scale_weight(folder, weight, 1.01)
    report = onnxloss.check(folder, max_length=64)
    assert not report.passed
    assert "diverges: layer 3 " in str(report)


def test_int8_stays_near_pytorch():
    model = onnxloss.load("distilgpt2", precision="int8")
    ids = model.tokenizer.encode(" ".join(PROSE)).ids
    found = model.loss(input_ids=ids)
    assert found.loss == pytest.approx(truth.losses(pytorch("distilgpt2"), ids).mean(), abs=np.log(1.015))
    assert found.token_loss.min() >= 0
    assert 0 < model.manifest.drift["mean_token_loss_change"] < 0.1


def test_published_scores():
    scores = onnxloss.load("distilgpt2").score([f"The keys to the cabinet {v} on the table." for v in ("are", "is")])
    assert [score.nll for score in scores] == pytest.approx([39.8797, 42.7585], abs=1e-3)
    texts = ["lorem ipsum", "Happy Birthday!", "Bienvenue"]
    result = onnxloss.load("gpt2").perplexity(texts, protocol="evaluate", bos=False)
    assert result.perplexity == pytest.approx(646.74, abs=0.05)


def test_a_wrong_tokenizer_draws_a_warning(tmp_path):
    folder = shutil.copytree(onnxloss.load("EleutherAI/pythia-70m").folder, tmp_path / "copy")
    shutil.copy(onnxloss.load("distilgpt2").folder / "tokenizer.json", folder)
    with pytest.warns(onnxloss.OnnxLossWarning, match="uniform guess"):
        onnxloss.load(folder).perplexity(PROSE[0])


@pytest.mark.parametrize("name", ["distilgpt2", "EleutherAI/pythia-70m"])
@pytest.mark.parametrize(
    "read",
    [
        pytest.param(lambda: "\n\n".join(pydoc_data.topics.topics.values()), id="Python's manual"),
        pytest.param(data.wikitext, id="WikiText", marks=pytest.mark.skipif(not data.folder(), reason=data.MISSING)),
    ],
)
def test_a_whole_book_is_tokenised_as_transformers_does(name, read):
    text = read()
    expected = transformers.AutoTokenizer.from_pretrained(name)(text).input_ids
    assert onnxloss.load(name).tokenizer.encode(text).ids.tolist() == expected and len(expected) > 100_000
