"""A classifier's model.onnx and `Model.loss`, and what an export refuses."""

import copy

import numpy as np
import peft
import pytest
import torch
import transformers

import onnxloss
from onnxloss import OnnxLossError
from onnxloss.runtime.backends.cuda import CUDA
from support import classes, lowerings, tiny, truth

KINDS = {
    "one label": ("bert", "classification", None, False),
    "several labels": ("distilbert", "classification", "several", False),
    "regression": ("roberta", "classification", "numbers", False),
    "tokens": ("distilbert", "token-classification", None, False),
    "reward": ("llama", "classification", "reward", True),
    "causal tokens": ("gpt2", "token-classification", None, False),
}


@pytest.fixture(params=KINDS)
def made(request, exported):
    model_type, task, head, chat = KINDS[request.param]
    return exported(model_type, task=task, head=head, chat=chat)


def test_logits_and_losses_are_pytorchs(made):
    assert truth.worst_error(made.torch, made.model) < 1e-4
    assert lowerings.errors(made.torch, made.folder, CUDA).max() < 1e-4


def test_the_loss_is_the_one_that_transformers_gives(made):
    ids, mask = truth.padded([9, 4, 12, 7], tiny.VOCABULARY)
    batch = {"input_ids": ids * mask, "attention_mask": mask}
    batch["labels"] = classes.labels_for(ids, mask, made.model.manifest.model)
    expected = made.torch(**{name: torch.tensor(values) for name, values in batch.items()}).loss.item()
    bare = truth.session(made.folder)
    of_graph = truth.run(bare, **{own.name: batch.get(own.name, 0 * ids) for own in bare.get_inputs()})
    assert [of_graph["loss"], made.model.loss(**batch).loss] == pytest.approx([expected] * 2, abs=1e-5)


def test_a_causal_body_keeps_the_fast_path_and_skips_the_padding_id_as_transformers_does(reward):
    ids = np.array([[5, 6, 7, 0, 0], [5, 0, 7, 8, 0], [0, 0, 0, 0, 0]])
    expected = classes.logits(reward.torch, input_ids=ids)[:, 0].numpy()
    batch = {"input_ids": ids, "attention_mask": np.ones_like(ids), "labels": np.zeros(3, np.float32)}
    assert reward.model.path == "fused, packed"
    assert truth.run(truth.session(reward.folder), **batch)["logits"][:, 0] == pytest.approx(expected, abs=1e-5)
    assert reward.model.loss(**batch).token_loss[:, 0] == pytest.approx(expected**2, abs=1e-5)


def test_a_class_that_is_not_there_is_refused_or_nan(classifier):
    ids = np.array([[1, 5, 2]])
    batch = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0, "labels": np.array([3])}
    assert np.isnan(truth.run(truth.session(classifier.folder), **batch)["loss"])
    with pytest.raises(OnnxLossError, match="3 classes"):
        classifier.model.loss(**batch)
    with pytest.raises(OnnxLossError, match="whole numbers of shape"):
        classifier.model.loss(ids, labels=[0.5])
    with pytest.raises(OnnxLossError, match="needs labels"):
        classifier.model.loss(ids)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp16", 0.01), ("int8", 0.1)])
def test_lower_precisions(exported, classifier, precision, tolerance):
    lower = exported("bert", task="classification", precision=precision)
    assert 1e-6 < truth.worst_error(classifier.torch, lower.model) < tolerance


def test_check_passes_and_fails_with_another_head(classifier, cli, tmp_path):
    assert cli("check", classifier.folder, "--json").json()["passed"]
    other = copy.deepcopy(classifier.torch)
    with torch.no_grad():
        other.classifier.bias[0] += 0.01
    assert not onnxloss.check(classifier.folder, reference=other).passed


def test_an_adapter_with_a_saved_head(mistral, tmp_path):
    base = transformers.AutoModelForSequenceClassification.from_pretrained(mistral.source, num_labels=4)
    settings = peft.LoraConfig(task_type="SEQ_CLS", r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(base, settings).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    (found,) = onnxloss.load(onnxloss.export(tmp_path / "adapter", tmp_path / "out")).score(["the cat sat"])
    expected = classes.logits(adapted, input_ids=[mistral.words("the cat sat").input_ids])[0]
    assert found.logits == pytest.approx(expected.tolist(), abs=1e-4)


def test_a_head_that_was_never_trained_is_refused(bert, tmp_path):
    with pytest.raises(OnnxLossError, match=r"no head that was trained.*--label-field"):
        onnxloss.export(bert.source, tmp_path / "out", task="classification")
    fresh = transformers.AutoModelForSequenceClassification.from_pretrained(bert.source)
    fresh.save_pretrained(tmp_path / "fresh")
    for source in (fresh, tmp_path / "fresh"):
        with pytest.raises(OnnxLossError, match=r"predictions are random.*untrained-head"):
            onnxloss.export(source, tmp_path / "out")


@pytest.mark.parametrize(
    ("model_type", "name", "what"),
    [
        ("whisper", "WhisperForConditionalGeneration", "turns speech into text"),
        ("bert", "BertForQuestionAnswering", "finds an answer's place"),
        ("bart", "BartForSequenceClassification", "a classifier with both an encoder and a decoder"),
    ],
)
def test_another_kind_of_model_is_told_what_it_is(model_type, name, what, tmp_path):
    transformers.AutoConfig.for_model(model_type, architectures=[name]).save_pretrained(tmp_path / "source")
    with pytest.raises(OnnxLossError, match=f"{name}, .*{what}.*export-loss"):
        onnxloss.export(tmp_path / "source", tmp_path / "out")


@pytest.mark.parametrize(
    ("options", "loss_of", "labels"),
    [
        ([], torch.nn.CrossEntropyLoss(), np.array([2, -100, 0])),
        (["--label-smoothing", 0.1], torch.nn.CrossEntropyLoss(label_smoothing=0.1), np.array([2, 1, -100])),
        (["--problem-type", "multi_label_classification"], torch.nn.BCEWithLogitsLoss(), np.eye(3, 4, dtype="f")),
        (["--problem-type", "regression"], torch.nn.MSELoss(), np.eye(3, 4, dtype="f") * 7),
    ],
)
def test_the_loss_alone(cli, tmp_path, options, loss_of, labels):
    cli("export-loss", "-o", tmp_path / "loss.onnx", "--task", "classification", *options)
    logits = np.random.default_rng(0).normal(0, 60, (3, 4)).astype(np.float32)
    found = truth.run(truth.session(tmp_path / "loss.onnx"), logits=logits, labels=labels)["loss"]
    assert found == pytest.approx(loss_of(torch.tensor(logits), torch.tensor(labels)).item(), rel=1e-5)
