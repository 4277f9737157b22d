"""`Model.logprobs` against PyTorch in float64."""

import numpy as np
import pytest
import torch

import onnxloss
from onnxloss import OnnxLossError
from support import tiny, truth


def expected(model, ids, mask, labels=None, temperature=1.0):
    """Which labels count, and every log-probability [batch, sequence, vocabulary] in the column of its label."""
    counted = (mask == 1) & (np.roll(mask, 1, axis=1) == 1) & ((ids if labels is None else labels) != -100)
    counted[:, 0] = False
    log_probs = torch.zeros(*ids.shape, tiny.VOCABULARY, dtype=torch.float64)
    for row in range(len(ids)):
        columns = np.flatnonzero(mask[row])
        log_probs[row, columns[1:]] = (truth.logits(model, ids[row, columns])[:-1] / temperature).log_softmax(-1)
    return counted, log_probs


def assert_where_counted(found, wanted, counted, atol=2e-5):
    np.testing.assert_allclose(found[counted], np.asarray(wanted)[counted], atol=atol)
    assert not found[~counted].any()


@pytest.mark.parametrize("temperature", [1.0, 0.3, 2])
def test_every_array_equals_pytorchs(mistral, temperature):
    ids, mask = truth.padded([40, 40, 17, 2, 1], tiny.VOCABULARY, left=[2])
    ids[1, :25] = ids[0, :25]  # they share predictions, and not candidates
    labels = np.where(ids % 4 == 0, -100, ids[:, ::-1])
    candidates = np.random.default_rng(0).integers(tiny.VOCABULARY, size=(*ids.shape, 3))
    counted, log_probs = expected(mistral.torch, ids, mask, labels, temperature)
    entropy, variance = truth.entropy_and_variance(log_probs)
    for given in (candidates, None):
        found = mistral.model.logprobs(
            torch.tensor(ids), attention_mask=mask, labels=labels, top_k=7, candidates=given, temperature=temperature
        )
        assert (found.counted == counted).all()
        own = log_probs.gather(-1, torch.tensor(labels.clip(0))[..., None])[..., 0]
        assert_where_counted(found.logprob, own, counted)
        assert_where_counted(found.entropy, entropy, counted)
        assert_where_counted(found.variance, variance, counted, atol=1e-4)
        assert_where_counted(found.top_logprobs, log_probs.topk(7).values, counted)
        assert_where_counted(found.top_ids, log_probs.topk(7).indices, counted)
        if given is not None:
            assert_where_counted(found.candidate_logprobs, log_probs.gather(-1, torch.tensor(given)), counted)


def test_ragged_rows_with_one_list_of_candidates_or_their_own(gpt2):
    ids, mask = truth.padded([9, 4], tiny.VOCABULARY)
    counted, log_probs = expected(gpt2.torch, ids, mask)
    rows = [ids[0].tolist(), ids[1, :4].tolist()]
    for candidates in ([5, 319, 5], [[[5, 319, 5]] * len(row) for row in rows]):
        found = gpt2.model.logprobs({"input_ids": rows}, candidates=candidates)
        assert_where_counted(found.candidate_logprobs, log_probs[..., [5, 319, 5]], counted)
        assert found.top_ids is None


def test_a_row_past_the_context_is_cut_into_windows(gpt2):
    ids = np.random.default_rng(0).integers(3, tiny.VOCABULARY, tiny.CONTEXT + 30)
    with pytest.warns(onnxloss.OnnxLossWarning, match="longer than the window"):
        found = gpt2.model.logprobs(ids)
    losses = [*truth.losses(gpt2.torch, ids[: tiny.CONTEXT]), *truth.losses(gpt2.torch, ids[tiny.CONTEXT // 2 :])[-30:]]
    np.testing.assert_allclose(-found.logprob[0, 1:], losses, atol=2e-5)
    assert [notice.kind for notice in found.notices] == ["cut-context"]


@pytest.mark.parametrize("name", ["bert", "t5"])
def test_the_other_tasks(name, request):
    made = request.getfixturevalue(name)
    _, batch, _ = truth.batches_for(made.model.task, tiny.VOCABULARY, 30)
    with torch.no_grad():
        log_probs = made.torch(**{key: torch.tensor(value) for key, value in batch.items()}).logits.log_softmax(-1)
    found = made.model.logprobs(**batch, top_k=2)
    assert_where_counted(found.top_logprobs, log_probs.topk(2).values, batch["labels"] != -100, atol=1e-4)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"temperature": 0}, "temperature must be"),
        ({"top_k": 321}, "past the model's vocabulary"),
        ({"candidates": [1, 320]}, "candidate at row 0, column 1 is 320"),
        ({"candidates": [-1]}, "candidate at row 0, column 1 is -1"),
        ({"candidates": [[1], [2]]}, "one list for each position"),
        ({"candidates": [[1], [2, 3], [4]]}, "one length"),
        ({"labels": [1, 2]}, "They must match"),
    ],
    ids=str,
)
def test_refusals(gpt2, keywords, message):
    with pytest.raises(OnnxLossError, match=message):
        gpt2.model.logprobs([5, 6, 7], **keywords)
