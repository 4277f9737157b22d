"""The real output of other exporters and quantisers: `make test-makers`."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

import onnxloss
from support import tiny, truth

pytestmark = pytest.mark.makers
TEXTS = ["the cat sat on the mat, and the dog ran", "one more text", "in the park while it was raining"]


def save(model_type, folder):
    (model := tiny.model(model_type)).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    settings = folder / "tokenizer_config.json"  # under a name that transformers 4 knows too
    settings.write_text(settings.read_text().replace("TokenizersBackend", "PreTrainedTokenizerFast"))
    return model


def optimum(source, folder, task):
    cli = Path(os.environ["OPTIMUM_PYTHON"]).with_name("optimum-cli")
    subprocess.run([cli, "export", "onnx", "--model", source, "--task", task, folder], check=True)
    return folder


def own_losses(file, ids):
    """The file in a bare session, as its users run it, with PyTorch's cross-entropy on its logits."""
    session, ids = truth.session(file), np.array([ids])
    known = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.arange(ids.size)[None]}
    feeds = {
        i.name: known[i.name] if i.name in known else np.zeros((1, i.shape[1], 0, 16), np.float32)
        for i in session.get_inputs()
    }
    logits = torch.tensor(session.run(["logits"], feeds)[0][0, :-1])
    return torch.nn.functional.cross_entropy(logits, torch.tensor(ids[0, 1:]), reduction="none").numpy()


def assert_keeps_its_arithmetic(file, tmp_path, precision):
    model = onnxloss.load(onnxloss.attach(file, tmp_path / "attached"))
    assert model.manifest.options.precision == precision
    rows = [tiny.tokenizer()(text).input_ids for text in TEXTS]
    expected = [own_losses(file, row).mean() for row in rows]
    assert [score.loss for score in model.score(TEXTS)] == pytest.approx(expected, abs=1e-4)
    ids, mask = np.array([[0, 0, *rows[0]]]), np.array([[0, 0] + [1] * len(rows[0])])
    found = truth.run(truth.session(model.folder), input_ids=ids, attention_mask=mask, labels=ids)
    assert found["loss"] == pytest.approx(expected[0], abs=1e-4)


@pytest.fixture(scope="module")
def from_optimum(tmp_path_factory):
    base = tmp_path_factory.mktemp("optimum")
    save("llama", base / "source")
    return base / "source", optimum(base / "source", base / "onnx", "text-generation-with-past")


def test_optimum_with_past(from_optimum):
    source, folder = from_optimum
    assert onnxloss.check(folder, source).passed


def test_optimum_without_past(tmp_path):
    save("gpt2", tmp_path / "source")
    assert onnxloss.check(
        optimum(tmp_path / "source", tmp_path / "onnx", "text-generation"), tmp_path / "source"
    ).passed


def test_the_int8_quantiser(from_optimum, tmp_path):
    source, folder = from_optimum
    quantization.quantize_dynamic(folder / "model.onnx", file := tmp_path / "int8.onnx")
    tiny.tokenizer().save_pretrained(tmp_path)
    shutil.copy(from_optimum[1] / "config.json", tmp_path)
    assert_keeps_its_arithmetic(file, tmp_path, "int8")
    assert 0 < onnxloss.compare(source, file, TEXTS).kl_mean < 0.05


def test_the_4_bit_quantiser(from_optimum, tmp_path):
    quantiser = MatMulNBitsQuantizer(onnx.load(from_optimum[1] / "model.onnx"), block_size=32)
    quantiser.process()
    quantiser.model.save_model_to_file(str(file := tmp_path / "int4.onnx"), use_external_data_format=True)
    tiny.tokenizer().save_pretrained(tmp_path)
    shutil.copy(from_optimum[1] / "config.json", tmp_path)
    assert_keeps_its_arithmetic(file, tmp_path, "int4")


@pytest.mark.parametrize("precision", ["fp32", "int4"])
def test_the_genai_builder(precision, tmp_path):
    save("llama", tmp_path / "source")
    builder = [
        os.environ["GENAI_PYTHON"],
        "-m",
        "onnxruntime_genai.models.builder",
        "-e",
        "cpu",
        "-c",
        tmp_path / "cache",
    ]
    subprocess.run(
        [
            *builder,
            "-i",
            tmp_path / "source",
            "-o",
            tmp_path / "onnx",
            "-p",
            precision,
            "--extra_options",
            "hf_token=false",
        ],
        check=True,
    )
    assert_keeps_its_arithmetic(tmp_path / "onnx" / "model.onnx", tmp_path, precision)
    assert onnxloss.check(tmp_path / "onnx", tmp_path / "source").passed
