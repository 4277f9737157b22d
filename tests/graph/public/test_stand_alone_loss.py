import numpy as np
import onnx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import onnxloss
from support import truth


def cross_entropy(logits, labels, **options):
    return torch.nn.functional.cross_entropy(
        torch.tensor(logits).double().transpose(1, 2), torch.tensor(labels).long(), **options
    )


@pytest.fixture(scope="module")
def default(tmp_path_factory):
    return truth.session(onnxloss.export_loss(tmp_path_factory.mktemp("loss") / "loss.onnx"))


@given(st.integers(1, 4), st.integers(2, 9), st.integers(1, 70), st.sampled_from([1, 1e4, 1e30]))
def test_any_shape_and_size_matches_pytorch(default, batch, length, vocabulary, scale):
    random = np.random.default_rng(vocabulary)
    logits = (random.standard_normal((batch, length, vocabulary)) * scale).astype(np.float32)
    labels = random.integers(0, vocabulary, (batch, length))
    labels[1:, 1] = -100
    found = truth.run(default, logits=logits, labels=labels)
    expected = cross_entropy(logits[:, :-1], labels[:, 1:], reduction="none")
    np.testing.assert_allclose(found["token_loss"][:, 1:], expected, rtol=1e-5, atol=1e-6)
    assert found["loss"] == pytest.approx(cross_entropy(logits[:, :-1], labels[:, 1:]).item(), rel=1e-5, abs=1e-6)


@pytest.mark.parametrize("shape", [(2, 9), (2, 11), (10, 2), (1, 10)])
def test_labels_of_another_shape_fail(default, shape):
    with pytest.raises(Exception, match="must have the batch and sequence of the logits"):
        truth.run(default, logits=np.zeros((2, 10, 50), np.float32), labels=np.zeros(shape, np.int64))


def test_minus_infinity(default):
    logits = np.random.default_rng(0).standard_normal((2, 4, 50)).astype(np.float32)
    logits[:, :, :30] = logits[0, 1] = -np.inf
    labels = np.array([[40, 41, -100, 42], [40, 41, 3, 42]])
    found = truth.run(default, logits=logits, labels=labels)
    np.testing.assert_allclose(
        found["token_loss"][:, 1:], cross_entropy(logits[:, :-1], labels[:, 1:], reduction="none"), 1e-5
    )
    assert np.isfinite(found["sequence_loss"]).tolist() == [True, False]


def test_every_option_together_and_without_torch(python, tmp_path):
    arguments = [
        "export-loss",
        "-o",
        tmp_path / "l.onnx",
        "--no-shift",
        "--int32",
        "--dtype",
        "float16",
        "--label-smoothing",
        0.1,
    ]
    result = python("from onnxloss.cli.main import main; main()", *arguments, without=["torch", "transformers"])
    assert result.returncode == 0, result.stderr
    onnx.checker.check_model(tmp_path / "l.onnx", full_check=True)
    logits = (np.random.default_rng(0).standard_normal((3, 500, 40)) * 9000).astype(np.float16)
    labels = np.random.default_rng(0).integers(0, 40, (3, 500)).astype(np.int32)
    found = truth.run(truth.session(tmp_path / "l.onnx"), logits=logits, labels=labels)
    assert found["loss"] == pytest.approx(cross_entropy(logits, labels, label_smoothing=0.1).item(), rel=1e-5)


def test_bad_options_and_other_files_are_refused(cli, tmp_path):
    assert "between 0 and 1" in cli("export-loss", "-o", tmp_path / "a.onnx", "--label-smoothing", 2, status=2).err
    (tmp_path / "mine.onnx").write_text("mine")
    assert "left alone" in cli("export-loss", "-o", tmp_path / "mine.onnx", status=2).err
    assert (tmp_path / "mine.onnx").read_text() == "mine"
