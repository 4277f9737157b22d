"""Values from a device with real fp16: CUDA in `make test-cuda`, and WebGPU in `make test-webgpu`."""

import warnings

import numpy as np
import pytest
import torch

import onnxloss
from onnxloss.graph.contract import Reduction
from onnxloss.options.models import RunOptions
from onnxloss.runtime import backends, bare
from onnxloss.runtime.question import DETAILS, Question
from onnxloss.runtime.runner import Runner
from onnxloss.runtime.session import Session
from onnxloss.scoring.engine import Engine
from onnxloss.scoring.request import Request
from support import lowerings, overflow, quantisers, tiny, truth

SHAPES = [("gpt2", "causal"), ("llama", "causal"), ("gemma2", "causal"), ("bert", "masked"), ("t5", "seq2seq")]
SHAPES += [("bert", "classification")]
TOLERANCES = {"fp32": 1e-4, "fp16": 2e-2}


@pytest.fixture(params=[pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("cuda", "webgpu")])
def provider(request):
    """No heavy node may be left to the CPU, and the tuned lowering must pass its proof."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".* (to the CPU|failed its proof)")
        yield request.param


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize(("model_type", "task"), SHAPES)
def test_losses_are_pytorchs(provider, exported, model_type, task, precision):
    made = exported(model_type, task=task, **({} if precision == "fp32" else {"precision": precision}))
    errors = lowerings.errors_of(made.torch, onnxloss.load(made.folder, provider).engine)
    assert errors.max() < TOLERANCES[precision]


@pytest.mark.parametrize("precision", TOLERANCES)
def test_each_plainer_lowering_is_right_too(provider, exported, precision):
    made, options = (
        exported("gemma2", **({} if precision == "fp32" else {"precision": precision})),
        RunOptions(provider=provider),
    )
    for backend in backends.of(options).plainer(made.model.manifest).values():
        engine = Engine(Runner(made.folder, made.model.manifest, options, backend))
        assert lowerings.errors_of(made.torch, engine).max() < TOLERANCES[precision]


@pytest.mark.parametrize("make", [overflow.t5, overflow.llama])
def test_no_product_overflows_in_scoring_or_in_model_onnx(provider, make, tmp_path):
    model = make()
    folder = onnxloss.export(model, tmp_path / "fp16", precision="fp16")
    assert lowerings.errors_of(model, onnxloss.load(folder, provider).engine).max() < TOLERANCES["fp16"]
    ids, mask = truth.padded([40], tiny.VOCABULARY)
    with warnings.catch_warnings(action="ignore"):  # WebGPU has no LogSoftmax
        found = bare.run(Session(folder / "model.onnx", RunOptions(provider=provider)), ids, mask, ids)
    with torch.no_grad():
        expected = model(input_ids=torch.tensor(ids), labels=torch.tensor(ids)).loss.item()
    assert found["loss"] == pytest.approx(expected, abs=1e-2)


def test_a_folder_that_overflows_gets_its_products_in_fp32(provider, tmp_path):
    """Earlier releases put every product in fp16."""
    model = overflow.t5()
    folder = lowerings.in_fp16(onnxloss.export(model, tmp_path / "fp32"), tmp_path / "fp16")
    with warnings.catch_warnings(action="ignore"):
        loaded = onnxloss.load(folder, provider)
    assert lowerings.errors_of(model, loaded.engine).max() < TOLERANCES["fp16"]


def test_logits_far_from_zero_keep_their_losses_and_ranks(provider, tmp_path):
    model = overflow.gpt2()
    loaded = onnxloss.load(onnxloss.export(model, tmp_path / "fp16", precision="fp16"), provider)
    ids = np.random.default_rng(0).integers(0, 5000, 150)
    (found,) = loaded.engine.answer([Request.next_tokens(ids)], DETAILS)
    np.testing.assert_allclose(found["loss"], truth.losses(model, ids), atol=3e-3)  # a step of fp16 is 0.06
    logits = truth.logits(model, ids)[:-1]
    moves = found["rank"] - 1 - (logits > logits[range(149), ids[1:], None]).sum(-1).numpy()
    assert abs(moves.mean()) < 0.5  # with fp16 logits it is about -40


@pytest.mark.parametrize("precision", ["bf16", "int4"])
def test_small_weights(provider, precision, tmp_path):
    model = tiny.on_a_grid(tiny.model("gpt2", vocab_size=5056)).bfloat16().float()
    loaded = onnxloss.load(onnxloss.export(model, tmp_path / "out", precision=precision), provider)
    assert lowerings.errors_of(model, loaded.engine).max() < 2e-4


def test_a_quantised_source_and_a_comparison(provider, tmp_path):
    """Its attention is in 4 bits, for MatMulNBits, and its MLPs in 8, which WebGPU leaves to the CPU to unpack."""
    expected = quantisers.gptq(
        tmp_path / "source", bits_of=lambda name: 4 if "attn" in name else 8, checkpoint_format="gptq_v2"
    )
    tiny.tokenizer().save_pretrained(tmp_path / "source")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* to the CPU")
        loaded = onnxloss.load(tmp_path / "source", provider)
        assert lowerings.errors_of(expected, loaded.engine).max() < 1e-4
        result = onnxloss.compare(loaded.folder, loaded.folder, "the cat sat on the mat", provider=provider)
    losses = truth.losses(expected, tiny.tokenizer()("the cat sat on the mat").input_ids)
    assert result.base_perplexity == pytest.approx(np.exp(losses.mean()), rel=1e-4) and result.kl_max < 1e-6


def test_the_likeliest_ids(provider, gpt2):
    model, loaded = gpt2.torch, onnxloss.load(gpt2.folder, provider)
    ids = np.arange(3, 40)
    (found,) = loaded.engine.answer(
        [Request.next_tokens(ids)], Question(Reduction.EVERYTHING, 20, np.ones((tiny.VOCABULARY, 1), np.float32))
    )
    expected = truth.logits(model, ids)[:-1].log_softmax(-1).topk(20)
    np.testing.assert_allclose(found["top_log_probs"], expected.values, atol=1e-4)
    assert (found["top_ids"] == expected.indices.numpy()).mean() > 0.99


@pytest.mark.parametrize("precision", TOLERANCES)
def test_rows_that_cannot_be_padded_run_at_every_width(provider, precision, tmp_path):
    model = tiny.model("phi3", **tiny.LONGROPE, sliding_window=20)
    loaded = onnxloss.load(onnxloss.export(model, tmp_path / "out", precision=precision), provider)
    for width in range(48, 54):
        ids = np.arange(3, 3 + width)
        found = loaded.loss(ids[None]).token_loss[0, 1:]
        np.testing.assert_allclose(found, truth.losses(model, ids), atol=TOLERANCES[precision])
