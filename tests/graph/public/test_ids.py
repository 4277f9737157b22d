"""No id reaches a table that lacks it, whether it is the user's or one of our own trial rows."""

import numpy as np
import pytest
import transformers

import onnxloss
from support import tiny, truth

pytestmark = pytest.mark.slow


def with_a_token_past_the_table(task, token):
    words = tiny.tokenizer_for(task)
    words.add_tokens([f"<filler{number}>" for number in range(tiny.VOCABULARY - len(words))])
    words.add_tokens([token])
    return words


def test_an_id_past_the_table_is_refused_in_a_source_and_in_a_target(tmp_path):
    model, words = tiny.of_task("seq2seq", "bart"), with_a_token_past_the_table("seq2seq", "<new>")
    loaded = onnxloss.load(onnxloss.export(model, tmp_path / "out", tokenizer=words))
    for source, target in [("the <new> cat", "sat"), ("the cat", "sat <new>")]:
        with pytest.raises(onnxloss.OnnxLossError, match="id 320"):
            loaded.score([target], contexts=[source])


def test_a_mask_token_past_the_table_is_refused(bert, tmp_path):
    words = with_a_token_past_the_table("masked", "[MASK]")
    words.mask_token = "[MASK]"
    with pytest.raises(onnxloss.OnnxLossError, match="mask token has id 320"):
        onnxloss.export(bert.source, tmp_path / "out", tokenizer=words)


def test_a_context_past_the_table_of_positions_is_refused(tmp_path):
    with pytest.raises(onnxloss.OnnxLossError, match="positions ends at 200 tokens"):
        onnxloss.export(tiny.model("gpt2", n_positions=200), tmp_path / "out", context=256)


@pytest.mark.parametrize("token_type", [-1, 2])
def test_a_token_type_outside_its_table_makes_its_row_nan(bert, token_type):
    ids = np.array([[5, 6, 7], [5, 6, 7]])
    batch = {"input_ids": ids, "attention_mask": np.ones_like(ids), "labels": ids}
    types = np.array([[0, 0, 0], [0, token_type, 0]])
    found = truth.run(truth.session(bert.folder), **batch, token_type_ids=types)["token_loss"]
    np.testing.assert_allclose(found[0], truth.own_token_loss(bert.torch, **batch)[0][0], atol=1e-4)
    assert np.isnan(found[1]).all()


def test_a_negative_position_makes_the_loss_nan(exported):
    ids, bare = np.array([[5, 6, 7]]), truth.session(exported("gpt2", position_ids=True).folder)
    batch = {"input_ids": ids, "attention_mask": np.ones_like(ids), "labels": ids}
    assert np.isnan(truth.run(bare, **batch, position_ids=np.array([[-1, 0, 1]]))["loss"])


@pytest.mark.parametrize(("task", "model_type"), [("causal", "gpt2"), ("masked", "bert"), ("seq2seq", "mbart")])
def test_a_vocabulary_of_six_ids(task, model_type, tmp_path):
    model = tiny.of_task(task, model_type, vocab_size=6)
    loaded = onnxloss.load(onnxloss.export(model, tmp_path / "out"))
    batch = {"input_ids": [[3, 4, 5, 3]], "labels": [[3, 4, 5, 2]]}
    expected = model(**transformers.BatchEncoding(batch, tensor_type="pt")).loss.item()
    assert loaded.loss(**batch).loss == pytest.approx(expected, abs=1e-5)
