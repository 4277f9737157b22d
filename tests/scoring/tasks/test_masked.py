"""Masked models against transformers."""

import numpy as np
import pytest
import torch
import transformers

import onnxloss
from onnxloss import OnnxLossError, OnnxLossWarning
from onnxloss.runtime.backends.cuda import CUDA
from onnxloss.runtime.backends.others import OTHER
from onnxloss.runtime.runner import Runner
from support import lowerings, tiny, truth

TEXTS = ["the cat sat on the mat", "a dog ran, quickly", "it was raining in the park while the cat sat", "x"]


def masked_logits(made, ids, columns):
    ids = torch.tensor(ids)
    ids[columns] = made.words.mask_token_id
    with torch.no_grad():
        return made.torch(input_ids=ids[None]).logits[0].double()


def pseudo_losses(made, text, by_word=False):
    """Each of the text's own tokens, masked in a run of its own."""
    encoded = made.words(text)
    ids, words, losses = encoded.input_ids, encoded.word_ids(), []
    for column in range(1, len(ids) - 1):
        hidden = [k for k in range(column, len(ids)) if k == column or (by_word and words[k] == words[column])]
        losses.append(-masked_logits(made, ids, hidden)[column].log_softmax(-1)[ids[column]].item())
    return np.array(losses)


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_collators_batch_gives_transformers_loss(bert, side):
    words = tiny.tokenizer_for("masked")
    words.padding_side = side
    collator = transformers.DataCollatorForLanguageModeling(words, mlm_probability=0.4, seed=0)
    batch = {name: x.numpy() for name, x in collator([words(t, return_token_type_ids=True) for t in TEXTS]).items()}
    batch["token_type_ids"][:, 3:] = 1
    expected, loss = truth.own_token_loss(bert.torch, **batch)
    for found in (truth.run(truth.session(bert.folder), **batch), vars(bert.model.loss(**batch))):
        assert found["loss"] == pytest.approx(loss, abs=1e-5)
        np.testing.assert_allclose(found["token_loss"], expected, atol=1e-5)
        np.testing.assert_array_equal(found["sequence_count"], (batch["labels"] != -100).sum(axis=1))


def test_a_label_counts_on_padding_too_and_a_bad_id_gives_nan(bert):
    batch = {"input_ids": [[1, 5, 2, 0]], "attention_mask": [[1, 1, 1, 0]], "labels": [[7, -100, -100, 9]]}
    expected, _ = truth.own_token_loss(bert.torch, **batch)
    feeds = {name: np.array(values) for name, values in batch.items()} | {"token_type_ids": np.zeros((1, 4), np.int64)}
    bare = truth.session(bert.folder)
    np.testing.assert_allclose(truth.run(bare, **feeds)["token_loss"], expected, atol=1e-5)
    np.testing.assert_allclose(bert.model.loss(batch).token_loss, expected, atol=1e-5)
    assert np.isnan(truth.run(bare, **feeds | {"input_ids": np.array([[1, -5, 2, 0]])})["loss"])


@pytest.mark.parametrize("model_type", ["roberta", "deberta-v2", "modernbert"])
def test_families_with_positions_of_their_own(exported, model_type):
    made = exported(model_type, task="masked")
    assert truth.worst_error(made.torch, made.model) < 1e-5
    assert "token_type_ids" not in [value.name for value in truth.session(made.folder).get_inputs()]


@pytest.mark.parametrize("provider", [CUDA, OTHER], ids=lambda provider: provider.name)
def test_the_graphs_of_other_providers(bert, provider):
    assert lowerings.errors(bert.torch, bert.folder, provider).max() < 1e-5


@pytest.mark.parametrize("masking", ["token", "word"])
def test_pseudo_log_likelihoods(bert, masking):
    expected = [pseudo_losses(bert, text, masking == "word") for text in TEXTS]
    scores = bert.model.score([*TEXTS, ""], masking=masking, per_token=True, per_word=True)
    for score, text, losses in zip(scores, TEXTS, expected, strict=False):
        np.testing.assert_allclose([token.loss for token in score.per_token], losses, atol=1e-5)
        assert "".join(token.token for token in score.per_token) == text
        assert sum(word.loss for word in score.per_word) == pytest.approx(losses.sum(), abs=1e-4)
    assert (scores[-1].nll, {score.task for score in scores}) == (None, {"masked"})
    whole = bert.model.perplexity(TEXTS, masking=masking)
    assert whole.perplexity == pytest.approx(np.exp(np.concatenate(expected).mean()), rel=1e-5)
    assert (whole.task, whole.masking, whole.bytes) == ("masked", masking, len("".join(TEXTS)))
    assert not np.allclose(expected[1], pseudo_losses(bert, TEXTS[1], masking != "word"), atol=1e-3)


def test_ranks_and_alternatives(bert):
    ids = bert.words(TEXTS[0]).input_ids
    (score,) = bert.model.score(TEXTS[0], rank=True, top_k=3)
    for column, token in enumerate(score.per_token, start=1):
        logits = masked_logits(bert, ids, [column])[column]
        assert token.rank == 1 + (logits > logits[ids[column]]).sum()
        assert [other.id for other in token.top] == logits.topk(3).indices.tolist()


def test_a_context_is_read_and_not_scored(bert):
    whole = pseudo_losses(bert, "the cat sat on the mat")
    count = len(bert.words(" on the mat", add_special_tokens=False).input_ids)
    (score,) = bert.model.score([" on the mat"], contexts=["the cat sat"])
    assert (score.tokens, score.nll) == (count, pytest.approx(whole[-count:].sum(), abs=1e-4))


def test_a_long_text_is_scored_a_stride_at_a_time_in_the_middle_of_its_window(bert):
    text = " the cat sat on the mat and the dog ran in park"
    own = bert.words(text, add_special_tokens=False).input_ids
    assert len(own) == 12
    start_by_token = [0, 0, 0, 0, 2, 2, 4, 4, 6, 6, 6, 6]  # six tokens fit, and two are scored at a time
    expected = []
    for index, start in enumerate(start_by_token):
        column = index - start + 1
        logits = masked_logits(bert, [1, *own[start : start + 6], 2], [column])[column]
        expected.append(-logits.log_softmax(-1)[own[index]].item())
    (score,) = bert.model.score(text, window=8, stride=2, per_token=True)
    np.testing.assert_allclose([token.loss for token in score.per_token], expected, atol=1e-5)
    first_windows = bert.model.perplexity(text, window=8, stride=2, max_windows=3)
    assert (first_windows.nll, first_windows.words) == (pytest.approx(sum(expected[:6]), abs=1e-4), 6)


def test_only_masked_positions_leave_the_body_and_equal_rows_run_once(bert, monkeypatch):
    seen, run_bodies = [], Runner.run_bodies

    def watched(runner, batches):
        states = run_bodies(runner, batches)
        seen.extend((len(b.input_ids), len(s.head_inputs["hidden"])) for b, s in zip(batches, states, strict=True))
        return states

    monkeypatch.setattr(Runner, "run_bodies", watched)
    pair = [" the cat sat on the mat", " the dog sat on the mat"]
    scores = bert.model.score(pair)
    assert seen == [(11, 11)]
    assert [score.nll for score in scores] == pytest.approx([pseudo_losses(bert, text).sum() for text in pair])


def test_the_last_mlp_gets_only_the_selected_tokens(bert):
    from onnxloss.graph import marks, onnx_io
    from onnxloss.graph.lowering import narrow

    graph = onnx_io.load_core(bert.folder).graph
    after = narrow.reached_from([node.outputs[0] for node in marks.find(graph, "Select")], list(graph))
    weights = {node.inputs[1].name for node in graph if node.op_type == "MatMul" and node.outputs[0] in after}
    assert {name for name in weights if name.startswith("bert.")} == {
        f"bert.encoder.layer.1.{part}.dense.weight.T" for part in ("attention.output", "intermediate", "output")
    }


def test_special_tokens_that_a_text_spells_are_fed_once_and_not_scored(bert):
    whole = pseudo_losses(bert, " the cat</s> the dog")
    (score,) = bert.model.score("<s> the cat</s> the dog</s>", per_token=True)
    assert [token.loss for token in score.per_token] == pytest.approx([*whole[:2], None, *whole[3:]], abs=1e-5)
    assert bert.model.perplexity(" the cat</s> the dog").nll == pytest.approx(np.delete(whole, 2).sum(), abs=1e-4)


def test_a_word_is_masked_up_to_the_edge_of_its_window(bert):
    own = bert.words("zzzzzzz", add_special_tokens=False).input_ids
    (score,) = bert.model.score("zzzzzzz", window=6, stride=4, masking="word", per_token=True)
    logits = masked_logits(bert, [1, *own[:4], 2], [2, 3, 4])[2]
    assert score.per_token[1].loss == pytest.approx(-logits.log_softmax(-1)[own[1]].item(), abs=1e-5)
    with pytest.raises(OnnxLossError, match="room for 4"):
        bert.model.score("zzzzzzz", window=6, stride=5)


def test_a_causal_class_that_holds_a_masked_model_takes_its_task_from_the_flag():
    from onnxloss.exporters.load import kinds

    config = transformers.BertConfig(architectures=["BertLMHeadModel"])
    assert kinds.task_of_checkpoint(config, "masked") == "masked"
    own_code = {"AutoModelForCausalLM": "a.A", "AutoModelForMaskedLM": "a.B"}
    assert kinds.task_of_checkpoint(transformers.LlamaConfig(auto_map=own_code), None) == "causal"


def test_a_mask_in_the_text_gets_a_warning(bert):
    with pytest.warns(OnnxLossWarning, match="spell a mask"):
        bert.model.score("the <mask> sat")


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"input_ids": [[1, 2]]}, "needs labels"),
        ({"input_ids": [[1, 2]], "labels": [[1, 2]], "position_ids": [[0, 1]]}, "cannot honour position_ids"),
        ({"input_ids": [[1, 2]], "labels": [[1, 2]], "token_type_ids": [[0, 2]]}, "2 token type"),
        ({"input_ids": [[1] * 161], "labels": [[1] * 161]}, "160 positions"),
    ],
)
def test_bad_batches(bert, batch, message):
    with pytest.raises(OnnxLossError, match=message):
        bert.model.loss(batch)


def test_a_checkpoint_without_a_trained_head_is_refused(tmp_path):
    config = tiny.config("bert", is_decoder=False)
    transformers.BertModel(config).save_pretrained(tmp_path / "bare")
    transformers.BertForSequenceClassification(config).save_pretrained(tmp_path / "classifier")
    transformers.ElectraForPreTraining(tiny.config("electra", is_decoder=False)).save_pretrained(tmp_path / "judge")
    with pytest.raises(OnnxLossError, match=r"no head.*--task masked"):
        onnxloss.export(tmp_path / "bare", tmp_path / "out")
    with pytest.raises(OnnxLossError, match="would be random"):
        onnxloss.export(tmp_path / "bare", tmp_path / "out", task="masked")
    with pytest.raises(OnnxLossError, match="is a classifier, so its task is classification"):
        onnxloss.export(tmp_path / "classifier", tmp_path / "out", task="masked")
    with pytest.raises(OnnxLossError, match="would be random"):
        onnxloss.export(tmp_path / "judge", tmp_path / "out")
    with pytest.raises(OnnxLossError, match="no masked model"):
        onnxloss.export(transformers.BertForMaskedLM(tiny.config("bert", is_decoder=True)), tmp_path / "out")
