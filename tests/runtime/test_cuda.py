"""On a real GPU: `make test-cuda`. With none, these fail."""

import warnings

import numpy as np
import pytest

import onnxloss
from onnxloss.runtime.providers import RunOptions
from onnxloss.testing import assert_parity
from support import corpora, tiny, truth

pytestmark = pytest.mark.cuda


@pytest.fixture(autouse=True)
def no_heavy_node_on_the_cpu():
    RunOptions("cuda").ensure_usable()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "CUDA has no kernel")
        yield


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("model_type", ["gpt2", "llama", "mistral", "gemma2", "gpt_neox", "bloom"])
def test_parity(exported, model_type, precision):
    assert_parity(exported(model_type, precision=precision).folder, provider="cuda")


@pytest.mark.parametrize("model_type", ["mixtral", "gpt_oss", "mamba"])
def test_parity_of_experts_and_recurrences(exported, model_type):
    assert_parity(exported(model_type).folder, provider="cuda")


def test_past_state(exported):
    assert_parity(exported("mistral", with_past=True, int32=True, position_ids=True).folder, provider="cuda")


def test_a_corpus_in_large_batches(mistral):
    texts = corpora.texts(2000)
    scores = onnxloss.load(mistral.folder, provider="cuda", device=0).score(texts, rank=True, entropy=True)
    expected = [
        truth.losses(mistral.torch, mistral.words(text).input_ids[: tiny.CONTEXT]).sum() for text in texts[::100]
    ]
    np.testing.assert_allclose([score.nll for score in scores[::100]], expected, atol=1e-3)
