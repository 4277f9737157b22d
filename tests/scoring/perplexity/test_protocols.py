"""Each protocol against its definition, written out in plain PyTorch."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import onnxloss
from onnxloss.scoring.perplexity.windows import sliding
from support import tiny, truth

ROWS = ["the cat sat on the mat, and the dog ran in the park.", "", "It was raining there; one more text é!"] * 3


@pytest.fixture(params=["gpt2", "mistral"])
def made(request):
    return request.getfixturevalue(request.param)


def check(result, groups):
    """`groups` has the losses of each document, window or token: whatever the standard error takes as independent."""
    losses = np.concatenate(groups)
    assert (result.loss, result.tokens) == (pytest.approx(losses.mean(), abs=1e-5), len(losses))
    assert result.perplexity_stderr == pytest.approx(result.perplexity * truth.clustered_stderr(groups), 1e-3)


@given(st.integers(0, 40), st.integers(2, 12), st.integers(1, 12))
def test_sliding_scores_every_token_after_the_first_once(length, window, stride):
    requests = list(sliding(np.arange(length), window, min(stride, window)))
    assert [target for request in requests for target in request.targets] == list(range(1, length))
    assert all(len(request.ids) <= window and request.positions[0] >= 0 for request in requests)


@pytest.mark.parametrize(("window", "stride"), [(4, 2), (16, 5), (16, 16), (tiny.CONTEXT, None)])
def test_sliding(made, window, stride):
    text = " ".join(ROWS * 2)
    ids, losses, done = made.words(text).input_ids, [], 1
    assert len(ids) > tiny.CONTEXT
    for start in range(0, len(ids), min(stride or window // 2, window - 1)):
        piece = ids[start : start + window]
        piece[0] = 1 if ids[0] == 1 else piece[0]
        losses.append(truth.losses(made.torch, piece)[done - start - 1 :])
        if (done := start + len(piece)) == len(ids):
            break
    result = made.model.perplexity(text, window=window, stride=stride)
    check(result, losses)
    nll = np.concatenate(losses).sum()
    text = made.words.decode(ids[1:])  # a first token that has no BOS before it is not scored
    assert result.bits_per_byte == pytest.approx(nll / math.log(2) / len(text.encode()), 1e-5)
    assert result.word_perplexity == pytest.approx(math.exp(nll / len(text.split())), 1e-3)


def test_documents_are_apart_and_tokens_weigh_alike(made):
    check(made.model.perplexity(ROWS), [truth.losses(made.torch, made.words(row).input_ids) for row in ROWS if row])


@pytest.mark.parametrize("stride", [7, 16])
def test_hf(made, stride):
    ids = made.words("\n\n".join(ROWS), return_tensors="pt").input_ids
    total = count = seen = 0
    for begin in range(0, ids.shape[1], stride):
        end = min(begin + 16, ids.shape[1])
        labels = ids[:, begin:end].clone()
        labels[:, : -(end - seen)] = -100
        if weight := int((labels != -100).sum()) - 1:
            with torch.no_grad():
                total += made.torch(ids[:, begin:end], labels=labels).loss.item() * weight
        count, seen = count + weight, end
        if end == ids.shape[1]:
            break
    assert made.model.perplexity(ROWS, protocol="hf", window=16, stride=stride).loss == pytest.approx(
        total / count, abs=1e-5
    )


def chunks(ids):
    return [ids[start : start + 16] for start in range(0, len(ids) - 15, 16)]


def test_gptq(made):
    ids = made.words("\n\n".join(ROWS)).input_ids
    check(made.model.perplexity(ROWS, protocol="gptq", window=16), [truth.losses(made.torch, c) for c in chunks(ids)])


def test_llama_cpp(made):
    ids = made.words(text := "</s>\n".join(ROWS), split_special_tokens=True).input_ids
    pieces = [[1, *chunk[1:]] if ids[0] == 1 else chunk for chunk in chunks(ids)][:5]
    result = made.model.perplexity(text, protocol="llama.cpp", window=16, max_windows=5)
    check(result, np.concatenate([truth.losses(made.torch, piece)[8:] for piece in pieces])[:, None])


def test_run_clm(made):
    rows = ["a b", "the cat"] * 510
    groups = [[token for row in group for token in made.words(row).input_ids] for group in (rows[:1000], rows[1000:])]
    losses = [truth.losses(made.torch, chunk) for group in groups for chunk in chunks(group)]
    check(made.model.perplexity(rows, protocol="run-clm", window=16), losses)


@pytest.mark.parametrize("bos", [None, False])
def test_evaluate(made, bos):
    texts = ROWS[0::2][:2]
    rows = [[1] * (bos is None) + made.words(text, add_special_tokens=False).input_ids for text in texts]
    expected = np.mean([np.exp(truth.losses(made.torch, row).mean()) for row in rows])
    assert made.model.perplexity(texts, protocol="evaluate", bos=bos).perplexity == pytest.approx(expected, 1e-4)


def test_evaluate_says_when_a_text_is_left_out_of_its_mean(gpt2):
    expected = np.exp(truth.losses(gpt2.torch, gpt2.words(ROWS[0]).input_ids).mean())
    with pytest.warns(onnxloss.OnnxLossWarning, match="left out"):
        found = gpt2.model.perplexity([ROWS[0], "a"], protocol="evaluate", bos=False)
    assert found.perplexity == pytest.approx(expected, 1e-4)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (["", "a"], {}, "Nothing to score"),
        ([], {}, "Nothing to score"),
        ("a b", {"protocol": "gptq"}, "a whole window"),
        ("a b", {"window": tiny.CONTEXT + 1}, "past the model's context"),
        ("a b", {"window": 1}, "at least 2"),
        ("a b", {"window": 8, "stride": 9}, "would skip"),
        ("a b", {"protocol": "gptq", "stride": 3}, "no stride"),
        ("a b", {"protocol": "mine"}, "Choose one of: sliding"),
        ("a b " * 200, {"protocol": "evaluate"}, "one window"),
        ([None], {}, "Expected text"),
        ([None], {"protocol": "hf"}, "Expected text"),
        (b"bytes", {}, "Expected a text"),
        ("a \ud800", {}, "surrogate"),
    ],
)
def test_bad_requests_are_named(gpt2, text, options, message):
    with pytest.raises(onnxloss.OnnxLossError, match=message):
        gpt2.model.perplexity(text, **options)
