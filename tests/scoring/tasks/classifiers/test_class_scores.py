"""From texts and labels to predictions and losses, in Python."""

import dataclasses

import numpy as np
import pandas
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from onnxloss import OnnxLossError
from onnxloss.errors import BadRowError
from onnxloss.scoring.rows.examples import Example
from onnxloss.scoring.tasks.classification import labels
from onnxloss.scoring.tasks.classification.problems import REGRESSION, SEVERAL_LABELS
from onnxloss.training import new_head
from support import chats, classes, tiny

TEXTS = ["the cat sat on the mat", "it", "the dog ran in the park while it was raining"]
pytestmark = pytest.mark.filterwarnings("ignore::onnxloss.OnnxLossWarning")


def logits(made, *texts, **options):
    batch = made.words(*texts, return_tensors="pt", **options)
    if made.torch.config.model_type != "bert":
        del batch["token_type_ids"]
    return classes.logits(made.torch, **batch)[0]


def test_one_label(classifier):
    for text, label, found in zip(
        TEXTS, [2, 0, 1], classifier.model.score(TEXTS, labels=["good", 0, " Fair"]), strict=True
    ):
        expected = logits(classifier, text).softmax(-1)
        assert found.probabilities == pytest.approx(dict(zip(tiny.CLASSES, expected.tolist(), strict=True)), abs=1e-5)
        assert (found.prediction, found.correct) == (tiny.CLASSES[expected.argmax()], expected.argmax() == label)
        assert found.loss == pytest.approx(-expected[label].log().item(), abs=1e-5)


def test_several_labels_in_each_spelling(exported):
    made = exported("distilbert", task="classification", head="several", chat=False)
    expected = logits(made, TEXTS[0])
    loss = torch.nn.functional.binary_cross_entropy_with_logits(expected, torch.tensor([1.0, 0, 1]).double()).item()
    spellings = [
        ["bad", "good"],
        [0, 2],
        [1, 0, 1],
        "[1.0, 0.0, 1.0]",
        "bad, good",
        "['good','bad']",
        "['bad'\n 'good']",
        "[1. 0. 1.]",
        {"bad", "good"},
        np.array([2, 0]),
    ]
    for found in made.model.score(TEXTS[:1] * len(spellings), labels=spellings):
        assert found.loss == pytest.approx(loss, abs=1e-5)
        assert list(found.probabilities.values()) == pytest.approx(expected.sigmoid().tolist(), abs=1e-5)
        assert found.prediction == [name for name, own in zip(tiny.CLASSES, expected, strict=True) if own > 0]


def test_a_reward_model_reads_conversations(reward):
    conversations = [chats.conversation("the cat?", reply) for reply in ("it sat", "it ran in the park")]
    for messages, found in zip(
        conversations, reward.model.score(conversations, chat=True, labels=[2, "2"]), strict=True
    ):
        batch = reward.words.apply_chat_template(messages, return_dict=True)
        expected = classes.logits(reward.torch, input_ids=[batch["input_ids"]]).item()
        assert (found.prediction, found.loss) == pytest.approx((expected, (expected - 2) ** 2), abs=1e-4)
        assert found.probabilities is None


@given(st.integers(0, 30), st.integers(1, 30), st.integers(5, 40))
def test_a_pair_is_read_and_cut_as_by_the_tokenizer(classifier, first_length, second_length, window):
    first, second = (
        " ".join((text.split() * 9)[:n]) for text, n in [(TEXTS[0], first_length), (TEXTS[2], second_length)]
    )
    (found,) = classifier.model.score([second], contexts=[first], window=window)
    expected = logits(classifier, [first], [second], truncation=True, max_length=window)
    assert found.logits == pytest.approx(expected.tolist(), abs=1e-5)
    is_cut = len(classifier.words(first, second).input_ids) > window
    assert ("cut-text" in [notice.kind for notice in found.notices]) == is_cut


def test_a_text_past_the_context_is_cut_with_a_notice(classifier):
    (found,) = classifier.model.score([text := " ".join(TEXTS * 20)])
    expected = logits(classifier, text, truncation=True, max_length=tiny.CONTEXT)
    assert found.logits == pytest.approx(expected.tolist(), abs=1e-5)
    assert f"{len(classifier.words(text).input_ids) - tiny.CONTEXT} token(s) are not read" in found.notices[0].message


def test_a_word_is_classified_by_its_first_token(tagger):
    words, own_labels = ["the", "zebra", "sat", "quietly"], ["good", 0, -100, "fair"]
    (found,) = tagger.model.score([words], labels=[own_labels])
    word_ids = tagger.words(words, is_split_into_words=True).word_ids()
    expected = logits(tagger, words, is_split_into_words=True)[[word_ids.index(index) for index in range(4)]]
    assert np.array(found.logits) == pytest.approx(expected.numpy(), abs=1e-5)
    assert (found.words, found.prediction) == (words, [tiny.CLASSES[index] for index in expected.argmax(-1)])
    loss = torch.nn.functional.cross_entropy(expected, torch.tensor([2, 0, -100, 1]))
    assert found.loss == pytest.approx(loss.item(), abs=1e-5)


def test_every_word_of_a_long_text_is_classified_in_a_window_around_it(tagger):
    text = " ".join(["the", "cat", "sat", "in", "the", "park"] * 3)
    ids = tagger.words(text, add_special_tokens=False).input_ids
    (found,) = tagger.model.score([text], window=10)
    assert (found.words, len(ids), found.notices[0].kind) == (text.split(), 18, "in-windows")
    for start, own in [(0, range(6)), (4, range(6, 10)), (8, range(10, 13)), (10, range(13, 18))]:
        expected = classes.logits(tagger.torch, input_ids=[[1, *ids[start : start + 8], 2]])[0, 1:]
        assert np.array(found.logits)[own] == pytest.approx(expected[np.array(own) - start].numpy(), abs=1e-5)


@pytest.mark.parametrize(
    ("names", "label", "kind", "expected"),
    [
        ("neg pos", "1.0", None, 1),
        ("neg pos", True, None, 1),
        ("true false", "True", "name", 0),
        ("true false", "True", None, "name or its number"),
        ("1 2 3", 1, None, "name or its number"),
        ("1 2 3", 1, "name", 0),
        ("1 2 3", "1", "number", 1),
        ("a A", "A", None, 1),
        ("neg pos", -1, None, r"unknown. The model's are 0 \(neg\), 1 \(pos\)"),
        ("neg pos", 0.5, None, "unknown"),
    ],
)
def test_what_a_label_means(classifier, names, label, kind, expected):
    facts = dataclasses.replace(classifier.model.manifest.model, labels=tuple(names.split()))
    if isinstance(expected, int):
        assert labels.of_text(label, kind, facts).item() == expected
    else:
        with pytest.raises(BadRowError, match=expected):
            labels.of_text(label, kind, facts)


def test_what_does_not_apply_is_refused_by_name(classifier, tagger, gpt2):
    model = classifier.model
    refused = {
        "`perplexity`": lambda: model.perplexity("the cat"),
        "Model.logprobs": lambda: model.logprobs([[4, 5]]),
        "Model.loglikelihood": lambda: model.loglikelihood([("a", "b")]),
        "--choices": lambda: model.choose([["a", "b"]]),
        "--per-token": lambda: model.score(["a"], per_token=True),
        "--stride": lambda: model.score(["a"], stride=3),
        "--chat": lambda: tagger.model.score([chats.conversation("a", "b")], chat=True),
        "--label-field": lambda: gpt2.model.score(["a"], labels=[1]),
    }
    for name, call in refused.items():
        with pytest.raises(OnnxLossError, match=f"{name}.* does not apply"):
            call()
    with pytest.raises(OnnxLossError, match="labels"):
        model.score(TEXTS, labels=[0, 1])


def test_a_tables_columns_with_a_missing_label(classifier):
    found = classifier.model.score(pandas.Series(TEXTS), labels=pandas.array([1, None, -100], dtype="Int64"))
    loss = -logits(classifier, TEXTS[0]).log_softmax(-1)[1].item()
    assert [own.loss for own in found] == [pytest.approx(loss, abs=1e-5), None, None]


def test_a_missing_label_is_no_class_of_a_new_head():
    def head(*own):
        return new_head.for_examples([Example("a text", label=label) for label in own])

    assert head("b", "a", "-100", " ", "B").names == ["a", "b"]
    assert (head("[0 1 0]", "[1 0 0]").problem_type, head("0.5", "2").problem_type) == (SEVERAL_LABELS, REGRESSION)
    with pytest.raises(OnnxLossError, match="'n/a' is not"):
        head("0.5", "1.7", "n/a")
