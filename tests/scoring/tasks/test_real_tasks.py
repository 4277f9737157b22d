"""BERT and T5 from the Hub: `make test-large`."""

import numpy as np
import pytest
import transformers

import onnxloss
from onnxloss.checks.parity.cases import PROSE

pytestmark = pytest.mark.large
SOURCE, TARGET = "translate English to German: The house is wonderful.", "Das Haus ist wunderbar."


def test_berts_published_values():
    model, sentence = onnxloss.load("google-bert/bert-base-uncased"), "The traveler lost the souvenir."
    found = [model.score(sentence, masking=masking)[0].nll for masking in ("token", "word")]
    assert found == pytest.approx([18.014726, 32.779836], abs=2e-4)
    assert onnxloss.check(model.folder).passed


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("int8", 0.02)])
def test_t5s_published_value(precision, tolerance):
    model = onnxloss.load("google-t5/t5-small", precision=precision)
    assert model.score([TARGET], contexts=[SOURCE])[0].loss == pytest.approx(0.2542, abs=tolerance)
    assert onnxloss.check(model.folder, max_length=600).passed


@pytest.mark.filterwarnings("ignore::onnxloss.OnnxLossWarning")
@pytest.mark.parametrize("add_bos_token", [None, True, False])
def test_lm_eval_on_flan_t5_gets_what_its_own_backend_gives(add_bos_token, monkeypatch):
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    from onnxloss.lm_eval import OnnxLossLM

    name = "google/flan-t5-small"
    # `hf` ties the weights once more after loading, which puts the embedding table in place of this model's own head.
    tie_weights = transformers.T5ForConditionalGeneration.tie_weights
    monkeypatch.setattr(
        transformers.T5ForConditionalGeneration,
        "tie_weights",
        lambda model, **while_loading: while_loading and tie_weights(model, **while_loading),
    )
    ours, theirs = (
        OnnxLossLM(name, add_bos_token=add_bos_token),
        HFLM(name, device="cpu", dtype="float32", add_bos_token=add_bos_token),
    )
    contexts = ["Question: What melts in the sun?\nAnswer:", "Is it ready? ", "", PROSE[0] * 9]
    pairs = [(context, answer) for context in contexts for answer in (" ice", "yes", " solid granite.")]
    requests = [Instance("loglikelihood", {}, pair, 0) for pair in pairs]
    np.testing.assert_allclose(ours.loglikelihood(requests), theirs.loglikelihood(requests), atol=2e-4)
    texts = [Instance("loglikelihood_rolling", {}, (text,), 0) for text in (PROSE[1], PROSE[0] * 9)]
    np.testing.assert_allclose(ours.loglikelihood_rolling(texts), theirs.loglikelihood_rolling(texts), rtol=1e-5)
