"""Generation against transformers' `generate`, one prompt at a time."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

import onnxloss
from onnxloss.errors import OutOfMemoryError
from onnxloss.options.models import RunOptions
from onnxloss.runtime.backends.cpu import CPU
from onnxloss.runtime.backends.cuda import CUDA
from onnxloss.runtime.backends.others import OTHER
from onnxloss.runtime.past import Past
from onnxloss.runtime.runner import Runner
from onnxloss.scoring.engine import Engine
from onnxloss.scoring.generation import cache, loop
from onnxloss.scoring.generation.decoding import Decoding
from onnxloss.scoring.generation.text import Text
from support import tiny, truth

RANDOM = np.random.default_rng(0)
SHOTS = RANDOM.integers(3, tiny.VOCABULARY, 50).tolist()
PROMPTS = [
    SHOTS[:shared] + RANDOM.integers(3, tiny.VOCABULARY, own).tolist()
    for shared, own in [(50, 9), (50, 30), (50, 0), (50, 0), (20, 3), (0, 1), (0, 70)]
]
COUNTS = [20, 3, 18, 1, 12, 9, 0]


def by_transformers(model, prompt, count):
    if not count:
        return []
    ids = torch.tensor([prompt])
    settings = {"max_new_tokens": count, "repetition_penalty": 1.3, "do_sample": False, "eos_token_id": None}
    return model.generate(ids, attention_mask=torch.ones_like(ids), pad_token_id=0, **settings)[
        0, len(prompt) :
    ].tolist()


def assert_same_texts(made, engine=None, prompts=PROMPTS, counts=COUNTS):
    pairs = list(zip(prompts, counts, strict=True))
    texts = [Text(prompt, count, Decoding(repetition_penalty=1.3), lambda _: False) for prompt, count in pairs]
    assert sorted(loop.generate(engine or made.model.engine, texts)) == list(range(len(texts)))
    assert [text.new_ids for text in texts] == [by_transformers(made.torch, *pair) for pair in pairs]


@pytest.fixture
def fed(monkeypatch):
    """For each batch that is run with a past, its real tokens, and the bytes that the cache then holds."""
    batches, add = [], Past.add

    def watch(self, rows, batch, states):
        batches.append((int(batch.subtree_ends[:, 0].sum()), len(self.lengths) * self.capacity * self.bytes_per_token))
        add(self, rows, batch, states)

    monkeypatch.setattr(Past, "add", watch)
    return batches


@pytest.mark.parametrize(
    "model_type",
    ["gpt2", "mistral", *(pytest.param(name, marks=pytest.mark.slow) for name in ("gemma2", "gpt_oss", "deepseek_v3"))],
)
def test_windows_soft_caps_and_sinks_are_cached(exported, model_type, fed):
    assert_same_texts(exported(model_type, add_bos=model_type == "mistral"))
    distinct_prompt_tokens = 50 + 9 + 30 + 3 + 1
    # The two prompts that are only the shots each feed their last token again.
    assert sum(tokens for tokens, _ in fed) == distinct_prompt_tokens + 2 + sum(COUNTS) - 6


def test_a_model_that_cannot_be_cached(longrope, fed):
    prompts = [SHOTS[:10], SHOTS[:3], SHOTS]  # the first passes the length at which its rotation changes
    texts = [Text(prompt, 10, Decoding(), lambda _: False) for prompt in prompts]
    list(loop.generate(longrope.model.engine, texts))
    for text in texts:
        for length in range(len(text.ids) - 10, len(text.ids)):
            assert text.ids[length] == truth.logits(longrope.torch, text.ids[:length])[-1].argmax()
    assert not fed


@pytest.mark.parametrize("tokens", [64, 200, 400])
def test_the_cache_keeps_its_bound(mistral, monkeypatch, fed, tokens):
    bytes_per_token = 2 * 2 * 2 * 16 * 4
    monkeypatch.setattr(cache, "MOST_BYTES", tokens * bytes_per_token)
    monkeypatch.setattr(cache, "_ROOM_TO_GROW", 1)
    assert_same_texts(mistral, onnxloss.load(mistral.folder, batch_tokens=64).engine, counts=[20, 3, 18, 30, 50, 70, 1])
    assert max(held for _, held in fed) <= max(tokens, 128) * bytes_per_token  # or one text


def test_later_prompts_take_their_beginning_from_earlier_ones(gpt2, monkeypatch, fed):
    monkeypatch.setattr(cache.Cache.__init__, "__defaults__", (2,))
    assert_same_texts(gpt2, prompts=[[*SHOTS, 5 + number, 7] for number in range(7)], counts=[2] * 7)
    assert sum(tokens for tokens, _ in fed) == 50 + 7 * 3


def test_a_shortage_of_memory_halves_the_texts(gpt2, monkeypatch):
    run = Runner.run_bodies

    def short(self, batches):
        if len(batches[0].input_ids) > 2:
            raise OutOfMemoryError("Out of memory")
        return run(self, batches)

    monkeypatch.setattr(Runner, "run_bodies", short)
    with pytest.warns(onnxloss.OnnxLossWarning, match="Out of memory"):
        assert_same_texts(gpt2)


def test_the_weights_are_held_once(gpt2):
    model = onnxloss.load(gpt2.folder).open()
    runner = model.engine.runner
    assert_same_texts(gpt2, model.engine, [SHOTS], [2])
    assert (runner.is_open, runner.with_past().is_open) == (False, True)
    np.testing.assert_allclose(model.loss(SHOTS).token_loss[0, 1:], truth.losses(gpt2.torch, SHOTS), atol=2e-5)
    assert (runner.is_open, runner.with_past().is_open) == (True, False)


@pytest.mark.parametrize("backend", [CPU, CUDA, OTHER], ids=lambda backend: backend.name)
def test_the_graphs_in_standard_operators(mistral, backend, fed):
    assert_same_texts(mistral, Engine(Runner(mistral.folder, mistral.model.manifest, RunOptions(), backend)))
    assert len(fed) > max(COUNTS)


def test_a_device_that_is_wrong_with_a_cache_goes_without(mistral, monkeypatch):
    monkeypatch.setattr(Past, "copy", lambda self, _, target, length: self.lengths.put(target, length))
    with pytest.warns(onnxloss.OnnxLossWarning, match="failed its trial with a cache"):
        assert_same_texts(mistral, Engine(Runner(mistral.folder, mistral.model.manifest, RunOptions(), OTHER)))


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1), (50, 1), (0, 0.8), (20, 0.5), (5, 0.01)])
def test_sampling_draws_from_transformers_distribution(top_k, top_p):
    logits, earlier = RANDOM.normal(0, 2, 300), [1, 5, 5, 200]
    steps = [transformers.RepetitionPenaltyLogitsProcessor(1.2), transformers.TemperatureLogitsWarper(0.7)]
    steps += [transformers.TopKLogitsWarper(top_k or 300), transformers.TopPLogitsWarper(top_p)]
    wanted = transformers.LogitsProcessorList(steps)(torch.tensor([earlier]), torch.tensor(logits[None])).softmax(-1)[0]
    decoding, random = Decoding(1.2, 0.7, top_k, top_p), np.random.default_rng(1)
    ids, probabilities = decoding.distribution(logits, earlier)
    assert ids.tolist() == wanted.nonzero()[:, 0].tolist()
    np.testing.assert_allclose(probabilities, wanted[ids], atol=1e-12)
    draws = np.bincount([decoding.next_id(logits, earlier, random) for _ in range(2000)], minlength=300)
    np.testing.assert_allclose(draws / 2000, wanted, atol=0.04)


@pytest.mark.slow
def test_keys_that_layers_share_are_cached_once(tmp_path):
    kinds = ["sliding_attention", "full_attention"] * 2
    model = tiny.model("gemma4_text", num_hidden_layers=4, num_kv_shared_layers=2, layer_types=kinds)
    made = SimpleNamespace(torch=model, model=onnxloss.load(onnxloss.export(model, tmp_path / "out")))
    assert_same_texts(made)
    assert len(made.model.engine.runner.with_past().signature.past) == 2 * 2
