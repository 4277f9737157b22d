"""On the real onnxruntime-training: `make test-train`."""

import copy
import json

import numpy as np
import pytest
import torch
import transformers

import onnxloss
from support import classes, corpora, tiny, truth

pytestmark = pytest.mark.train
PLAIN = {"lr": 1e-3, "held_out": 0, "warmup": 0, "schedule": "constant", "clip": 0}
TEXTS = corpora.texts(6)


def batch_for(facts):
    ids, mask = truth.padded([12, 7, 3, 9], tiny.VOCABULARY)
    batch = {"input_ids": ids * mask, "attention_mask": mask, "labels": classes.labels_for(ids, mask, facts)}
    return batch | ({"token_type_ids": ids % 2} if facts.token_types > 1 else {})


def pytorch_loss(model, batch):
    return model(**{name: torch.tensor(values) for name, values in batch.items()}).loss


def pytorch_losses(model, batch, steps):
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=PLAIN["lr"], weight_decay=0), []
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := pytorch_loss(model, batch)).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize(
    ("model_type", "task", "head"),
    [
        ("bert", "classification", None),
        ("distilbert", "classification", "several"),
        ("llama", "classification", "reward"),
        ("roberta", "token-classification", None),
    ],
)
def test_each_gradient_equals_pytorchs(model_type, task, head, tmp_path):
    from onnxruntime.training import api

    model = tiny.of_task(task, model_type, **tiny.HEADS.get(head, {}))
    folder = onnxloss.export(model, tmp_path / "out", for_training=True)
    state = api.CheckpointState.load_checkpoint(folder / "checkpoint")
    module = api.Module(folder / "training_model.onnx", state, folder / "eval_model.onnx")
    batch = batch_for(onnxloss.load(folder).manifest.model)
    (expected := pytorch_loss(model, batch)).backward()
    assert module(*batch.values()) == pytest.approx(expected.item(), abs=1e-5)
    ours = {name: parameter.grad for name, parameter in state.parameters if parameter.requires_grad}
    assert set(ours) == set(dict(model.named_parameters()))
    for name, parameter in model.named_parameters():
        np.testing.assert_allclose(ours[name], parameter.grad, atol=1e-5, rtol=1e-3, err_msg=name)


def test_labelled_rows_train_as_in_pytorch(classifier, cli, tmp_path):
    rows = [{"a": text[::-1][:20], "text": text[:30], "y": tiny.CLASSES[index % 3]} for index, text in enumerate(TEXTS)]
    corpus = corpora.write_rows(tmp_path / "rows.jsonl", rows)
    options = [f"--{name.replace('_', '-')}={value}" for name, value in PLAIN.items()]
    command = ("train", classifier.source, corpus, "--label-field", "y", "--context-field", "a", "--batch-size", 6)
    result = cli(*command, "--steps", 3, *options, "-o", tmp_path / "out", "--json")
    batch = dict(classifier.words([row["a"] for row in rows], [row["text"] for row in rows], padding=True))
    expected = pytorch_losses(copy.deepcopy(classifier.torch), batch | {"labels": [0, 1, 2] * 2}, 4)
    assert result.json()["losses"] == pytest.approx(expected[:3], abs=1e-4)
    saved = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "out")
    found = onnxloss.load(tmp_path / "out").loss(**batch, labels=[0, 1, 2] * 2).loss
    assert [found, pytorch_loss(saved, batch | {"labels": [0, 1, 2] * 2}).item()] == pytest.approx(
        expected[3:] * 2, abs=1e-4
    )
    range_test = cli(*command, "--find-lr", "--steps", 12, "--json").json()
    assert range_test["losses"][0] == pytest.approx(expected[0], abs=1e-4)


def test_dict_batches_that_are_accumulated_weigh_each_label_alike(tagger, tmp_path):
    batch = batch_for(tagger.model.manifest.model)
    halves = [{name: values[rows] for name, values in batch.items()} for rows in (slice(1), slice(1, None))]
    settings = {name: value for name, value in PLAIN.items() if name != "held_out"}
    result = onnxloss.train(tagger.source, halves, tmp_path / "out", steps=3, accumulate=2, **settings)
    assert result.losses == pytest.approx(pytorch_losses(copy.deepcopy(tagger.torch), batch, 3), abs=1e-4)


def test_a_language_model_gets_a_new_head_and_learns_it(gpt2, cli, tmp_path):
    rows = [{"text": f"{text[:20]} {word}", "y": word.title()} for text in TEXTS for word in ("dog", "cat")]
    corpus, out = corpora.write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "out"
    said = cli("train", gpt2.source, corpus, "--label-field", "y", "--steps", 40, "--lr", 3e-3, "-o", out)
    assert "perplex" not in (said.out + said.err).lower()
    assert json.loads((out / "config.json").read_text())["id2label"] == {"0": "Cat", "1": "Dog"}
    saved = transformers.AutoModelForSequenceClassification.from_pretrained(out)
    for row, found in zip(rows, onnxloss.load(out).score([row["text"] for row in rows]), strict=True):
        expected = classes.logits(saved, input_ids=[gpt2.words(row["text"]).input_ids])[0]
        assert (found.prediction, found.logits) == (row["y"], pytest.approx(expected.tolist(), abs=1e-4))


def test_a_new_head_for_words_reads_a_text_as_it_learnt_the_list(gpt2, tmp_path):
    rows = [{"text": ["the", "cat", "sat"], "y": ["O", "Animal", "O"]}] * 2
    onnxloss.train(gpt2.source, rows, tmp_path / "out", label_field="y", steps=1, held_out=0)
    saved = transformers.AutoModelForTokenClassification.from_pretrained(tmp_path / "out")
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")("the cat sat").input_ids
    assert ids == gpt2.words(" the cat sat").input_ids
    for found in onnxloss.load(tmp_path / "out").score([rows[0]["text"], "the cat sat"]):
        assert np.array(found.logits) == pytest.approx(classes.logits(saved, input_ids=[ids])[0].numpy(), abs=1e-4)
