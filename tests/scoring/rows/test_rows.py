"""`.score` and `.loglikelihood`."""

import math

import numpy as np
import pytest

import onnxloss
from support import tiny, truth

TEXT = "the cat é sat"


def test_short_rows_are_null_and_a_long_one_is_windowed(gpt2):
    long = "x" * (tiny.CONTEXT + 1)
    empty, single, short, windowed = gpt2.model.score(["", "a", TEXT, long])
    assert {(s.tokens, s.nll, s.loss, s.perplexity) for s in (empty, single)} == {(0, None, None, None)}
    assert short.nll == pytest.approx(truth.losses(gpt2.torch, gpt2.words(TEXT).input_ids).sum(), abs=1e-4)
    ids = gpt2.words(long).input_ids
    expected = truth.losses(gpt2.torch, ids[:-1]).sum() + truth.losses(gpt2.torch, ids[tiny.CONTEXT // 2 :])[-1]
    assert (windowed.tokens, windowed.nll) == (tiny.CONTEXT, pytest.approx(expected, abs=1e-3))


def test_tokens_ranks_entropy_and_words(gpt2):
    encoded = gpt2.words(TEXT, return_offsets_mapping=True)
    ids = [1, *encoded.input_ids]
    log_probs, losses = (truth.logits(gpt2.torch, ids)[:-1].log_softmax(-1).numpy(), truth.losses(gpt2.torch, ids))
    (score,) = gpt2.model.score([TEXT], bos=True, per_word=True, rank=True, entropy=True)
    assert [(t.id, (t.start, t.end)) for t in score.per_token] == list(
        zip(ids[1:], encoded.offset_mapping, strict=True)
    )
    assert [t.loss for t in score.per_token] == pytest.approx(losses, abs=2e-5)
    assert [t.rank for t in score.per_token] == [
        1 + (row > row[i]).sum() for row, i in zip(log_probs, ids[1:], strict=True)
    ]
    assert [t.entropy for t in score.per_token] == pytest.approx(-(np.exp(log_probs) * log_probs).sum(1), abs=1e-4)
    starts = np.array([start for start, _ in encoded.offset_mapping])
    sums = [losses[(starts >= a) & (starts < b)].sum() for a, b in ((0, 3), (3, 7), (7, 9), (9, 13))]
    assert [word.word for word in score.per_word] == TEXT.split()
    assert [word.surprisal for word in score.per_word] == pytest.approx(np.array(sums) / math.log(2), abs=1e-4)

    (without,) = gpt2.model.score([TEXT], per_token=True, per_word=True)
    assert (without.per_token[0].loss, without.per_word[0].surprisal) == (None, None)


def test_one_bos(mistral):
    expected = truth.losses(mistral.torch, mistral.words(TEXT).input_ids).sum()
    scores = mistral.model.score([TEXT, f"<s>{TEXT}"]) + mistral.model.score([TEXT], bos=True)
    assert [score.nll for score in scores] == pytest.approx([expected] * 3, abs=1e-4)


def test_loglikelihood(gpt2):
    ids, lead = gpt2.words("the cat sat").input_ids, len(gpt2.words("the").input_ids)
    moved, plain, empty, nothing = gpt2.model.loglikelihood(
        [("the ", "cat sat"), ("the", " cat sat"), ("", "the cat sat"), ("the", "")]
    )
    assert [moved.logprob, plain.logprob] == pytest.approx(
        [-truth.losses(gpt2.torch, ids)[lead - 1 :].sum()] * 2, abs=1e-4
    )
    assert empty.logprob == pytest.approx(-truth.losses(gpt2.torch, [1, *ids]).sum(), abs=1e-4)
    assert (nothing.logprob, nothing.tokens) == (0, 0)
    with pytest.warns(onnxloss.OnnxLossWarning, match="loses its beginning"):
        gpt2.model.loglikelihood([("x" * 300, "y")])
    with pytest.warns(onnxloss.OnnxLossWarning, match="no effect"):
        gpt2.model.score(["y"], contexts=["x"], bos=True)


def test_is_greedy(gpt2):
    pairs = [(f"the {letter}", other) for letter in "qxzj" for other in "0123456789QWERTYUIOPASDFGHJKLZXCVBNM"]
    best = {c: gpt2.words.decode(truth.logits(gpt2.torch, gpt2.words(c).input_ids)[-1].argmax()) for c, _ in pairs}
    pairs += [(context, token) for context, token in best.items() if token.isascii()]
    expected = [best[context] == continuation for context, continuation in pairs]
    assert any(expected)
    assert [result.is_greedy for result in gpt2.model.loglikelihood(pairs)] == expected
