"""Keywords in the forms that Python programs give them."""

import pickle

import numpy as np
import pytest

import onnxloss
from support import corpora, truth

ROW = {"text": "the dog ran", "a": "the cat sat", "b": "a park"}


def test_an_iterator_of_fields_is_read_once(gpt2):
    (row,) = onnxloss.score(gpt2.model, [ROW], choices=iter(["a", "b"])).results
    expected = [truth.losses(gpt2.torch, gpt2.words(ROW[name]).input_ids).sum() for name in "ab"]
    assert row["choice_nll"] == pytest.approx(expected, abs=1e-4)


def test_numpys_numbers_can_be_stored_with_a_run(gpt2, tmp_path):
    onnxloss.score(gpt2.model, [ROW], tmp_path / "out.jsonl", top_k=np.int64(2), max_perplexity=np.float32(1e9))
    (row,) = corpora.read_rows(tmp_path / "out.jsonl")
    assert row["nll"] == pytest.approx(truth.losses(gpt2.torch, gpt2.words(ROW["text"]).input_ids).sum(), abs=1e-4)
    assert len(row["per_token"][-1]["top"]) == 2


def test_a_model_keeps_its_own_copy_of_a_dict(gpt2):
    model = onnxloss.load(gpt2.folder, provider_options=(given := {}))
    given["device_type"] = "NPU"
    assert pickle.loads(pickle.dumps(model)).engine.runner.options.provider_options == {}


def test_an_unknown_keyword_names_the_function_that_was_called(gpt2):
    with pytest.raises(TypeError, match=r"^load\(\) got an unexpected keyword argument 'thread'"):
        onnxloss.load(gpt2.folder, thread=1)
