"""The head at sizes that take several tiles and several slices."""

import copy

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import torch

import onnxloss
from onnxloss.checks.compare import side_by_side
from onnxloss.checks.parity import cases
from onnxloss.graph.contract import Reduction
from onnxloss.options.models import RunOptions
from onnxloss.runtime.backends.cpu import CPU
from onnxloss.runtime.backends.cuda import CUDA
from onnxloss.runtime.backends.others import OTHER
from onnxloss.runtime.backends.webgpu import WEBGPU
from onnxloss.runtime.question import DETAILS, LOSS, Question
from onnxloss.runtime.runner import Runner
from onnxloss.scoring.engine import Engine
from onnxloss.scoring.request import Request
from support import tiny, truth

VOCABULARY = 70_001  # a narrow last tile on every provider, and enough for model.onnx to take tiles too
LENGTH = 600


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Phi has an output bias. Some ids get a very low one, as in models that ban them."""
    model = tiny.model("phi", vocab_size=VOCABULARY, max_position_embeddings=LENGTH, num_hidden_layers=1)
    model.lm_head.bias.data[[5, 2047, 2048, 69_999]] = -1e4
    return model, onnxloss.export(model, tmp_path_factory.mktemp("wide") / "model")


def engine(folder, provider=CPU):
    return Engine(Runner(folder, onnxloss.load(folder).manifest, RunOptions(), tuned_for=provider))


def random_ids(length, seed=0):
    return np.random.default_rng(seed).integers(2049, 69_999, length)


@pytest.mark.parametrize("provider", [CPU, CUDA, OTHER, WEBGPU], ids=lambda provider: provider.name)
def test_loss_rank_entropy_and_argmax(wide, provider):
    model, folder = wide
    ids = random_ids(LENGTH)
    ids[1:9] = [0, 2046, 2049, 16_383, 16_384, 32_767, 32_768, VOCABULARY - 1]  # at the edges of tiles
    logits = truth.logits(model, ids)[:-1]
    own_logits = logits[np.arange(LENGTH - 1), ids[1:], None]
    scorer = engine(folder, provider)
    (plain,), (details,) = (scorer.answer([Request.next_tokens(ids)], question) for question in (LOSS, DETAILS))
    for found in (plain, details):
        np.testing.assert_allclose(found["loss"], truth.losses(model, ids), atol=2e-5)
    np.testing.assert_allclose(details["entropy"], torch.distributions.Categorical(logits=logits).entropy(), atol=1e-4)
    np.testing.assert_allclose(details["variance"], truth.entropy_and_variance(logits.log_softmax(-1))[1], atol=1e-4)
    assert details["argmax"].tolist() == logits.argmax(-1).tolist()
    # Among 70,001 logits, a few lie within rounding of the target's.
    assert (1 + (logits > own_logits + 1e-5).sum(-1).numpy() <= details["rank"]).all()
    assert (details["rank"] <= (logits >= own_logits - 1e-5).sum(-1).numpy()).all()


def test_any_targets_at_any_positions(wide):
    model, folder = wide
    ids = random_ids(40)
    log_probs = truth.logits(model, ids).log_softmax(-1)
    positions = np.array([0, 7, 7, 7, 20, 39])
    targets = np.array([9, 3, int(log_probs[7].argmax()), 5, 70_000, 4096])
    (found,) = engine(folder).answer([Request(ids, positions, targets)])
    np.testing.assert_allclose(found["loss"], -log_probs[positions, targets], atol=2e-5, rtol=1e-6)
    assert found["greedy"].tolist() == [False, False, True, False, False, False]


@pytest.mark.long
def test_kl_divergence_of_models_that_batch_differently(wide, tmp_path):
    model, folder = wide
    other = copy.deepcopy(model)
    other.lm_head.weight.data *= 0.9
    rows = [random_ids(300), random_ids(300)[:150], random_ids(33, seed=1), random_ids(LENGTH, seed=2)]
    other_engine = engine(onnxloss.export(other, tmp_path / "other"), CUDA)
    requests = [Request.next_tokens(ids) for ids in rows]
    engines = (engine(folder), other_engine)
    sides = [side_by_side.Side(side_by_side.States.of(own, requests), own.runner.head()) for own in engines]
    for ids, paired in zip(rows, side_by_side.run(*sides, requests), strict=True):
        p, q = (truth.logits(m, ids)[:-1].log_softmax(-1) for m in (model, other))
        expected = torch.nn.functional.kl_div(q, p, log_target=True, reduction="none").sum(-1)
        np.testing.assert_allclose(paired.kl, expected, atol=1e-5)
        np.testing.assert_allclose(paired.other_loss, truth.losses(other, ids), atol=2e-5)
        assert paired.same_top1.tolist() == (p.argmax(-1) == q.argmax(-1)).tolist()


def test_model_onnx_in_tiles(wide):
    model, folder = wide
    ids, mask = truth.padded([50, 20], VOCABULARY, left=[1])
    found = truth.run(truth.session(folder), input_ids=ids, attention_mask=mask, labels=ids)
    np.testing.assert_allclose(found["token_loss"], truth.token_loss(model, ids, mask), atol=2e-5)


class Banning(torch.nn.Module):
    """It can never predict an id from 2,000 to 4,999, which covers one whole tile."""

    def __init__(self):
        super().__init__()
        self.table, self.head = torch.nn.Embedding(7000, 8), torch.nn.Linear(8, 7000)
        tiny.randomise(self).head.bias.data[2000:5000] = -torch.inf

    def forward(self, input_ids):
        return self.head(self.table(input_ids))


def test_a_tile_of_banned_ids(tmp_path, monkeypatch):
    model, ids = Banning().requires_grad_(False), np.array([1, 6000, 1999, 5000, 3])
    monkeypatch.setattr(cases._CaseMaker, "random_ids", lambda self, length: np.arange(length))  # none is banned
    folder = onnxloss.export(model, tmp_path / "out", context=200)
    (found,) = engine(folder).answer([Request.next_tokens(ids)], DETAILS)
    predictions = torch.distributions.Categorical(logits=model(torch.tensor(ids[:-1])))
    np.testing.assert_allclose(found["loss"], -predictions.log_prob(torch.tensor(ids[1:])), atol=1e-5)
    np.testing.assert_allclose(found["entropy"], predictions.entropy(), atol=1e-5)
    possible = predictions.logits[:, predictions.probs[0] > 0].double().log_softmax(-1)
    np.testing.assert_allclose(found["variance"], truth.entropy_and_variance(possible)[1], atol=1e-5)


def test_every_reduction_runs_in_the_same_two_sessions(gpt2, monkeypatch):
    opened, real = [], onnxruntime.InferenceSession
    monkeypatch.setattr(onnxruntime, "InferenceSession", lambda *a, **k: opened.append(1) or real(*a, **k))
    model = onnxloss.load(gpt2.folder)
    model.perplexity("the cat sat")
    model.score("the cat sat", rank=True, entropy=True)
    assert onnxloss.compare(model, model, "the cat sat").kl_max == 0
    assert len(opened) == 2


def test_a_devices_top_k_never_meets_minus_infinity(tmp_path, monkeypatch):
    model, ids = Banning().requires_grad_(False), np.array([1, 6000, 1999, 5000, 3])
    monkeypatch.setattr(cases._CaseMaker, "random_ids", lambda self, length: np.arange(length))
    scorer = engine(onnxloss.export(model, tmp_path / "out", context=200), CUDA)
    question = Question(Reduction.EVERYTHING, 4010, np.ones((7000, 1), np.float32))  # ten more than it can predict
    (found,) = scorer.answer([Request.next_tokens(ids)], question)
    expected = model(torch.tensor(ids[:-1])).log_softmax(-1).topk(4010).values
    np.testing.assert_allclose(found["top_log_probs"], expected, atol=1e-5)
    head = ir.from_proto(onnx.ModelProto.FromString(scorer.runner._lowered.heads["LOSS"].content))
    assert [node.inputs[0].producer().op_type for node in head.graph.all_nodes() if node.op_type == "TopK"] == ["Max"]
