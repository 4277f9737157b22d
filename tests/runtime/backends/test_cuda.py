"""On a real GPU: `make test-cuda`. With none, these fail. They make their own models, and need no network.

test_on_a_device.py has those that WebGPU takes too.
"""

import warnings

import numpy as np
import pytest
import torch

import onnxloss
from onnxloss.jobs import doctor
from onnxloss.testing import assert_parity
from support import corpora, lowerings, tiny, truth

pytestmark = pytest.mark.cuda
PROVIDER = "cuda"
LONG = 2100  # tokens: several blocks of queries, and no bucket's width
# Heads of real sizes, since the kernels differ by size. The soft cap is low enough to matter.
LONG_MODELS = {
    "llama": {"num_attention_heads": 8, "head_dim": 64, "vocab_size": 151_936},
    "mistral": {"head_dim": 128, "sliding_window": 700},
    "gemma2": {"head_dim": 256, "sliding_window": 700, "attn_logit_softcapping": 1.0},
    # Every token visits every expert, so that rounding cannot change its route.
    "gpt_oss": {"num_attention_heads": 16, "head_dim": 64, "sliding_window": 128, "num_experts_per_tok": 4},
}


@pytest.fixture(autouse=True)
def no_heavy_node_on_the_cpu_and_no_plainer_lowering():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".* (to the CPU|failed its proof)")
        yield


def test_doctor():
    assert doctor.diagnose().features["CUDA"] == "ready"


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("model_type", ["gpt2", "llama", "mistral", "gemma2", "gpt_oss", "gpt_neox", "bloom"])
def test_parity(exported, model_type, precision):
    assert_parity(exported(model_type, precision=precision).folder, provider=PROVIDER)


@pytest.mark.parametrize("model_type", ["mixtral", "deepseek_v3", "deepseek_v32", "mamba"])
def test_parity_of_experts_latent_attention_indexers_and_recurrences(exported, model_type):
    assert_parity(exported(model_type).folder, provider=PROVIDER)


def test_parity_in_int8_with_a_last_tile_like_gpt2s(tmp_path):
    folder = onnxloss.export(tiny.model("llama", vocab_size=2048 + 1105), tmp_path / "int8", precision="int8")
    assert_parity(folder, tiny.model("llama", vocab_size=2048 + 1105), provider=PROVIDER)


def test_past_state(exported):
    assert_parity(exported("mistral", with_past=True, int32=True, position_ids=True).folder, provider=PROVIDER)


@pytest.mark.parametrize("model_type", LONG_MODELS)
def test_long_texts_alone_and_behind_one_prefix(model_type, tmp_path):
    model = tiny.model(model_type, max_position_embeddings=4096, **LONG_MODELS[model_type])
    fp32 = onnxloss.export(model, tmp_path / "fp32", provider=PROVIDER)
    ids, mask = truth.padded([LONG, LONG - 50, 600], model.config.vocab_size)
    ids[1, :1900] = ids[0, :1900]
    expected = truth.token_loss(model, ids, mask)
    for folder, tolerance in ((fp32, 2e-4), (lowerings.in_fp16(fp32, tmp_path / "fp16"), 3e-2)):
        loaded = onnxloss.load(folder, PROVIDER)
        for rows in (slice(None), slice(1), slice(2, 3)):
            found = loaded.loss(ids[rows], attention_mask=mask[rows]).token_loss
            np.testing.assert_allclose(found, expected[rows], atol=tolerance, err_msg=folder.name)


def test_a_corpus_with_ranks_and_entropy(mistral):
    texts = corpora.texts(2000)
    scores = onnxloss.load(mistral.folder, PROVIDER).score(texts, rank=True, entropy=True)
    for text, score in list(zip(texts, scores, strict=True))[::100]:
        ids = mistral.words(text).input_ids
        logits, tokens = truth.logits(mistral.torch, ids)[:-1], score.per_token[1 - len(ids) :]
        assert score.nll == pytest.approx(truth.losses(mistral.torch, ids).sum(), abs=1e-3)
        entropies = torch.distributions.Categorical(logits=logits).entropy()
        np.testing.assert_allclose([token.entropy for token in tokens], entropies, atol=1e-4)
        ranks = 1 + (logits > logits[range(len(logits)), ids[1:], None]).sum(-1)
        np.testing.assert_allclose([token.rank for token in tokens], ranks, atol=1)  # neighbours tie in rounding


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
@pytest.mark.parametrize(("task", "model_type"), [("masked", "bert"), ("seq2seq", "t5")])
def test_parity_of_the_other_tasks(exported, task, model_type, precision):
    assert_parity(exported(model_type, task=task, precision=precision).folder, provider=PROVIDER)
