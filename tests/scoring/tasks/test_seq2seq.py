"""Encoder-decoder models against transformers."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

import onnxloss
from onnxloss import OnnxLossError
from onnxloss.runtime.backends.cuda import CUDA
from onnxloss.runtime.backends.others import OTHER
from onnxloss.runtime.runner import Runner
from support import lowerings, tiny, truth

pytestmark = pytest.mark.filterwarnings("ignore:Some source is blank")
SOURCES = ["the cat sat on the mat", "the cat sat on the mat", "it was raining", "the cat sat on the mat", ""]
TARGETS = [" the dog ran", " the dog sat on one", " the dog ran", " the dog ran", "x"]


def losses(made, source, target):
    batch = made.words(source, text_target=target, return_tensors="np")
    return truth.own_token_loss(made.torch, **batch)[0][0]


@pytest.fixture(scope="module")
def mbart(exported):
    """Its positions are absolute, and its decoder starts with the target's last token."""
    return exported("mbart", task="seq2seq", int32=True, logits=True)


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_collators_batch_gives_transformers_loss(t5, mbart, side):
    words = tiny.tokenizer_for("seq2seq")
    rows = [words(source, text_target=target) for source, target in zip(SOURCES, TARGETS, strict=True)]
    words.padding_side = side
    for made, dtype in ((t5, np.int64), (mbart, np.int32)):
        collated = transformers.DataCollatorForSeq2Seq(words, made.torch)(rows)
        batch = {name: values.numpy() for name, values in collated.items() if name != "decoder_input_ids"}
        expected, loss = truth.own_token_loss(made.torch, **batch)
        bare = truth.run(truth.session(made.folder), **{name: values.astype(dtype) for name, values in batch.items()})
        for found in (bare, vars(made.model.loss(**collated))):
            assert found["loss"] == pytest.approx(loss, abs=1e-5)
            np.testing.assert_allclose(found["token_loss"], expected, atol=1e-5)
    with torch.no_grad():
        np.testing.assert_allclose(bare["logits"], mbart.torch(**collated).logits, atol=1e-4)


@pytest.mark.parametrize("provider", [CUDA, OTHER], ids=lambda provider: provider.name)
def test_the_graphs_of_other_providers(t5, provider):
    assert lowerings.errors(t5.torch, t5.folder, provider).max() < 1e-5


@pytest.mark.parametrize("batch_tokens", [None, 1])
def test_scores_count_the_end_of_the_target(t5, mbart, batch_tokens):
    for made in (t5, mbart):
        expected = [losses(made, *pair) for pair in zip(SOURCES, TARGETS, strict=True)]
        model = onnxloss.load(made.folder, batch_tokens=batch_tokens)
        for score, own in zip(model.score(TARGETS, contexts=SOURCES, per_token=True), expected, strict=True):
            np.testing.assert_allclose([token.loss for token in score.per_token], own, atol=1e-5)
            assert (score.per_token[-1].token, score.task) == ("</s>", "seq2seq")
        whole = model.perplexity(TARGETS, contexts=SOURCES)
        assert (whole.loss, whole.bytes) == (pytest.approx(np.concatenate(expected).mean()), len("".join(TARGETS)))
        (choices,) = model.choose([TARGETS[:2]], contexts=SOURCES[:1])
        assert choices.choice_nll == pytest.approx([own.sum() for own in expected[:2]], abs=1e-4)


def test_a_blank_candidate_does_not_win(t5):
    (choices,) = t5.model.choose([[" the dog", ""]], contexts=["the cat"])
    assert (choices.choice_nll[1], choices.best) == (None, None)
    assert t5.model.perplexity([" the dog", " "], contexts=["a", "b"]).tokens == 3
    with pytest.warns(onnxloss.OnnxLossWarning, match="source is blank"):
        t5.model.score([" the dog"], contexts=[""])


def test_a_source_is_encoded_once_and_a_shared_beginning_decoded_once(t5, monkeypatch):
    batches, run_bodies = [], Runner.run_bodies
    monkeypatch.setattr(Runner, "run_bodies", lambda runner, own: batches.extend(own) or run_bodies(runner, own))
    t5.model.score([" the dog ran", " the dog sat on one", " in"], contexts=[" the cat sat"] * 3)
    (batch,) = batches
    assert batch.input_ids.shape == (1, 4)
    assert [len(batch.inputs[f"{name}/kept"]) for name in ("sources", "crossed", "targets")] == [4, 4, 8]


def test_every_product_with_a_weight_skips_repeated_tokens(t5):
    from onnxloss.graph import onnx_io

    graph = onnx_io.load_core(t5.folder).graph
    is_selected = {}
    for node in graph:
        kept = node.op_type != "Spread" and any(is_selected.get(value) for value in node.inputs)
        is_selected |= dict.fromkeys(node.outputs, kept or node.op_type == "Select")
    products = [node for node in graph if node.op_type == "MatMul" and node.inputs[1].is_initializer()]
    assert [is_selected[node.outputs[0]] for node in products] == [True] * (2 * 6 + 2 * 10)


@pytest.mark.long
def test_a_model_that_sees_padding_gets_none(tmp_path):
    model = tiny.of_task("seq2seq", "bart")

    def add_mean_of_row(_, __, output):
        return output + output.mean(dim=1, keepdim=True)

    model.get_encoder().layernorm_embedding.register_forward_hook(add_mean_of_row)
    made = SimpleNamespace(torch=model, words=tiny.tokenizer_for("seq2seq"))
    loaded = onnxloss.load(onnxloss.export(model, tmp_path / "out", tokenizer=made.words))
    sources = [" the cat sat on the mat", " the cat sat on the"]
    expected = [losses(made, source, " dog").sum() for source in sources]
    assert [score.nll for score in loaded.score([" dog"] * 2, contexts=sources)] == pytest.approx(expected, abs=1e-4)
    assert truth.worst_error(model, loaded) < 1e-5


def test_a_long_source_is_never_cut(t5, mbart, cli, tmp_path):
    with pytest.raises(OnnxLossError, match=r"201 tokens.*all that the model takes"):
        mbart.model.score([" dog"], contexts=[" the" * 200])
    assert t5.model.score([" dog"], contexts=[" the" * 200])[0].nll == pytest.approx(
        losses(t5, " the" * 200, " dog").sum()
    )
    file = tmp_path / "pairs.jsonl"
    file.write_text("".join(json.dumps({"from": source, "text": " dog"}) + "\n" for source in (" cat", " the" * 50)))
    command = ("score", t5.folder, file, "--context-field", "from", "--window", 40)
    assert "line 2: The source" in cli(*command, status=2).err
    assert [row["from"] for row in cli(*command, "--skip-bad-rows").rows()] == [" cat"]


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"input_ids": [[1, 2]]}, "needs labels"),
        ({"input_ids": [[1, 2]], "labels": [[1], [2]]}, "one source"),
        ({"input_ids": [[1, 2]], "labels": [[4, 5]], "decoder_input_ids": [[7, 4]]}, "other ones"),
        ({"input_ids": [[1, 2]], "labels": [[4, 5]], "decoder_attention_mask": [[0, 1]]}, "cannot honour"),
    ],
)
def test_bad_batches(t5, batch, message):
    with pytest.raises(OnnxLossError, match=message):
        t5.model.loss(batch)


@pytest.mark.filterwarnings("ignore:A context is longer")
def test_lm_eval_gets_what_its_own_backend_gives(t5):
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    from onnxloss.lm_eval import OnnxLossLM

    ours, theirs = OnnxLossLM(t5.model, max_length=12), HFLM(t5.torch, tokenizer=t5.words, max_length=12)
    pairs = [("the cat ", "sat on"), ("the cat", " ran"), ("", "the dog"), (" the dog" * 9, " sat")]
    requests = [Instance("loglikelihood", {}, pair, 0) for pair in pairs]
    np.testing.assert_allclose(ours.loglikelihood(requests), theirs.loglikelihood(requests), atol=1e-4)
    texts = [Instance("loglikelihood_rolling", {}, (text,), 0) for text in ("the cat", " the dog ran" * 9)]
    np.testing.assert_allclose(ours.loglikelihood_rolling(texts), theirs.loglikelihood_rolling(texts), atol=1e-4)
    with pytest.raises(OnnxLossError, match="generates text does not apply"):
        ours.generate_until([Instance("generate_until", {}, ("the", {}), 0)])
