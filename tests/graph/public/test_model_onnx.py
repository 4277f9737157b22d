"""model.onnx in a bare session."""

import shutil

import numpy as np
import onnx
import pytest
import torch

import onnxloss
from support import tiny, truth

EVERY_FORM = {"position_ids": True, "logits": True, "with_past": True, "int32": True, "single_file": True}


def run(folder, ids, mask, labels=None):
    return truth.run(
        truth.session(folder), input_ids=ids, attention_mask=mask, labels=ids if labels is None else labels
    )


@pytest.mark.parametrize("options", [{}, {"precision": "fp16"}, {**EVERY_FORM, "opset": 21}])
def test_it_is_valid_standard_onnx(exported, options):
    folder = exported("gpt2", **options).folder
    onnx.checker.check_model(folder / "model.onnx", full_check=True)
    model = onnx.load(folder / "model.onnx")
    assert [(opset.domain, opset.version) for opset in model.opset_import] == [("", options.get("opset", 18))]
    assert model.ir_version <= 10
    outputs = ["loss", "token_loss", "token_count", "sequence_loss", "sequence_count"]
    assert [output.name for output in model.graph.output][:5] == outputs
    assert b"site-packages" not in (folder / "model.onnx").read_bytes()


@pytest.mark.parametrize("length", [1, 2, 7, tiny.CONTEXT])
def test_any_length_matches_pytorch(mistral, length):
    ids, mask = truth.padded([length], tiny.VOCABULARY)
    expected = truth.token_loss(mistral.torch, ids, mask)
    np.testing.assert_allclose(run(mistral.folder, ids, mask)["token_loss"], expected, atol=2e-5)
    np.testing.assert_allclose(mistral.model.loss(input_ids=ids).token_loss, expected, atol=2e-5)


def test_padding_holes_and_ignored_labels(gpt2):
    ids, mask = truth.padded([100, 10, 95, 1, 30], tiny.VOCABULARY, left=[2])
    mask[4, 7] = 0
    labels = np.roll(ids, 1, axis=0)
    labels[0, 5:9] = -100
    expected = truth.token_loss(gpt2.torch, ids, mask, labels)
    counts = np.array([95, 9, 94, 0, 27])
    ours = vars(gpt2.model.loss(input_ids=ids, attention_mask=mask, labels=labels))
    for found in (run(gpt2.folder, ids, mask, labels), ours):
        np.testing.assert_allclose(found["token_loss"], expected, atol=2e-5)
        assert found["sequence_count"].tolist() == counts.tolist()
        assert found["token_count"] == counts.sum()
        assert found["loss"] == pytest.approx(expected.sum() / counts.sum(), abs=1e-5)
        np.testing.assert_allclose(found["sequence_loss"], expected.sum(1) / np.maximum(counts, 1), atol=1e-5)


def test_no_target_gives_zero_not_nan(gpt2):
    ids, mask = truth.padded([5, 5], tiny.VOCABULARY)
    mask[1] = 0
    labels = np.full_like(ids, -100)
    ours = vars(gpt2.model.loss(input_ids=ids, attention_mask=mask, labels=labels))
    for found in (run(gpt2.folder, ids, mask, labels), ours):
        assert (found["loss"], found["token_count"], found["sequence_loss"].tolist()) == (0, 0, [0, 0])


@pytest.mark.parametrize(("name", "value"), [("labels", -1), ("labels", tiny.VOCABULARY), ("input_ids", -1)])
def test_a_value_outside_the_vocabulary_gives_nan(gpt2, name, value):
    ids, mask = truth.padded([5], tiny.VOCABULARY)
    feeds = {"input_ids": ids, "attention_mask": mask, "labels": ids.copy()}
    feeds[name][0, 2] = value
    assert np.isnan(truth.run(truth.session(gpt2.folder), **feeds)["loss"])


@pytest.mark.parametrize(("model_type", "opset"), [("gpt2", 21), ("mistral", 23), ("gpt_neo", 18)])
def test_two_calls_with_past_state(exported, model_type, opset):
    made = exported(model_type, **EVERY_FORM, opset=opset)
    assert not (made.folder / "model.onnx.data").exists()
    session = truth.session(made.folder)
    ids, mask = (x.astype(np.int32) for x in truth.padded([20, 15], tiny.VOCABULARY, left=[1]))
    positions = np.maximum(mask.cumsum(1) - 1, 0).astype(np.int32)
    past = {
        i.name: np.zeros((2, i.shape[1], 0, i.shape[3]), np.float32) for i in session.get_inputs() if "past" in i.name
    }
    assert list(past) == [f"past_key_values.{n}.{part}" for n in (0, 1) for part in ("key", "value")]
    expected = truth.token_loss(made.torch, ids, mask)
    expected[:, 12] = 0  # the first label of a call has no logits before it

    for new in (slice(0, 12), slice(12, 20)):
        tokens = {"input_ids": ids[:, new], "labels": ids[:, new], "position_ids": positions[:, new]}
        found = truth.run(session, **tokens, attention_mask=mask[:, : new.stop], **past)
        past = {name: found[name.replace("past_key_values", "present")] for name in past}
        np.testing.assert_allclose(found["token_loss"], expected[:, new], atol=2e-5)
    np.testing.assert_allclose(found["logits"][0], truth.logits(made.torch, ids[0])[12:], atol=2e-5)
    output = made.torch(torch.tensor(ids[:1]).long(), use_cache=True)
    cache = output.cache if hasattr(output, "cache") else output.past_key_values  # its name in transformers 5.17
    theirs = cache.layers[1].keys[0].detach()
    np.testing.assert_allclose(past["past_key_values.1.key"][0, :, -theirs.shape[1] :], theirs, atol=2e-5)
    assert onnxloss.check(made.folder).passed


def test_without_a_shift_each_label_goes_with_its_own_column(exported):
    made = exported("gemma2", shift=False, opset=23)
    ids, mask = truth.padded([12, 7, 9], tiny.VOCABULARY, left=[1])
    labels = np.roll(ids, 1, axis=0)
    labels[0, 3] = -100
    found = run(made.folder, ids, mask, labels)
    assert found["sequence_count"].tolist() == [11, 7, 9]
    for row, is_real in enumerate(mask.astype(bool)):
        logits = truth.logits(made.torch, ids[row, is_real])
        expected = torch.nn.functional.cross_entropy(logits, torch.tensor(labels[row, is_real]), reduction="none")
        np.testing.assert_allclose(found["token_loss"][row, is_real], expected, atol=2e-5)
    # The flag changes model.onnx alone.
    expected = truth.token_loss(made.torch, ids, mask)
    np.testing.assert_allclose(made.model.loss(ids, attention_mask=mask).token_loss, expected, atol=2e-5)


def test_opset_23_has_the_standard_attention_operator(exported):
    for made in (exported("gemma2", shift=False, opset=23), exported("mistral", **EVERY_FORM, opset=23)):
        onnx.checker.check_model(made.folder / "model.onnx", full_check=True)
        operators = [(node.domain, node.op_type) for node in onnx.load(made.folder / "model.onnx").graph.node]
        assert operators.count(("", "Attention")) == 2 and ("", "Softmax") not in operators


def test_position_ids_and_logits_without_past(exported):
    made = exported("gpt2", position_ids=True, logits=True)
    ids, mask = truth.padded([9, 6], tiny.VOCABULARY, left=[1])
    positions = np.tile(np.arange(9) * 2, (2, 1))
    batch = {"input_ids": ids, "attention_mask": mask, "labels": ids, "position_ids": positions}
    row = torch.tensor(ids[1:, 3:])
    theirs = made.torch(row, labels=row, position_ids=torch.tensor(positions[1:, 3:]), attention_mask=row * 0 + 1)
    found = truth.run(truth.session(made.folder), **batch)
    np.testing.assert_allclose(found["logits"][1, 3:], theirs.logits[0].detach(), atol=2e-5)
    for losses in (found["sequence_loss"], made.model.loss(**batch).sequence_loss):
        assert losses[1] == pytest.approx(theirs.loss.item(), abs=1e-5)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp16", 2e-2), ("int8", 0.3)])
@pytest.mark.parametrize("model_type", ["gpt2", "mixtral"])
def test_lower_precisions_at_full_context_with_padding(exported, model_type, precision, tolerance, tmp_path):
    made = exported(model_type, precision=precision)
    moved = shutil.copytree(made.folder, tmp_path / "moved")
    ids, mask = truth.padded([tiny.CONTEXT, 40], tiny.VOCABULARY, left=[1])
    expected = truth.token_loss(made.torch, ids, mask)
    for found in (run(moved, ids, mask)["token_loss"], onnxloss.load(moved).loss(ids, attention_mask=mask).token_loss):
        assert found.dtype == np.float32
        assert found.min() >= 0
        # A mixture may send a token to another expert once its input is rounded.
        assert 0 < np.quantile(np.abs(found - expected), 0.95) < tolerance
    weights = sum(parameter.numel() for parameter in made.torch.parameters())
    assert (moved / "model.onnx.data").stat().st_size < 2.1 * weights
