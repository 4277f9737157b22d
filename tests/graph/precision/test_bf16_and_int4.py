"""Weights that stay small: bf16, which is exact, and int4."""

import copy

import numpy as np
import onnx
import pytest
import torch
from onnxruntime.quantization import matmul_nbits_quantizer

import onnxloss
from onnxloss.runtime.backends.cpu import CPU
from onnxloss.runtime.backends.cuda import CUDA
from onnxloss.runtime.backends.others import OTHER
from onnxloss.runtime.backends.webgpu import WEBGPU
from support import lowerings, tiny, truth

BACKENDS = (CPU, CUDA, WEBGPU, OTHER)
WIDE = {"vocab_size": 5056}  # so that the head has tiles
MODELS = [
    ("causal", "gpt2", WIDE),
    ("causal", "llama", {**WIDE, "tie_word_embeddings": False}),
    pytest.param("causal", "mixtral", {}, marks=pytest.mark.slow),
    pytest.param("masked", "bert", WIDE, marks=pytest.mark.slow),
    pytest.param("seq2seq", "t5", {}, marks=pytest.mark.slow),
]


def bytes_per_weight(folder, model):
    return (folder / "model.onnx.data").stat().st_size / model.num_parameters()


def rounded_to_bf16(model):
    with torch.no_grad():
        for weight in model.parameters():
            weight.copy_(weight.bfloat16())
    return model


@pytest.mark.parametrize(("task", "model_type", "sizes"), MODELS)
def test_bf16_is_as_exact_as_fp32_in_half_the_size(task, model_type, sizes, tmp_path):
    model = rounded_to_bf16(tiny.of_task(task, model_type, **sizes))
    folder = onnxloss.export(model, tmp_path / "bf16", precision="bf16")
    assert truth.worst_error(model, onnxloss.load(folder)) < 2e-5
    assert max(lowerings.errors(model, folder, backend).max() for backend in BACKENDS) < 2e-5
    assert bytes_per_weight(folder, model) < 2.1


@pytest.mark.slow
@pytest.mark.parametrize("form", ["long", "logits", "single_file", "with_past"])
@pytest.mark.parametrize("precision", ["bf16", "int4"])
@pytest.mark.long
def test_each_form_of_model_onnx(precision, form, tmp_path):
    model = rounded_to_bf16(tiny.model("gpt2", **WIDE))
    folder = onnxloss.export(model, tmp_path / "out", precision=precision, **{form: True})
    assert onnxloss.check(folder, model).passed


def test_bf16_rounds_nothing(tmp_path):
    model = tiny.model("llama")
    with pytest.raises(onnxloss.OnnxLossError, match="more digits than bf16"):
        onnxloss.export(model, tmp_path / "bf16", precision="bf16")
    rounded_to_bf16(model.model)
    with pytest.warns(onnxloss.OnnxLossWarning, match="stay in fp32"):
        folder = onnxloss.export(model, tmp_path / "bf16", precision="bf16")
    assert truth.worst_error(model, onnxloss.load(folder)) < 2e-5


@pytest.mark.parametrize(("task", "model_type", "sizes"), MODELS)
def test_int4_gives_pytorchs_losses_where_four_bits_are_enough(task, model_type, sizes, tmp_path):
    """Each block of 32 has one weight that is not 0, which its scale keeps. So any fault in the layout shows."""
    model = tiny.on_a_grid(tiny.of_task(task, model_type, **sizes))
    folder = onnxloss.export(model, tmp_path / "int4", precision="int4")
    assert truth.worst_error(model, onnxloss.load(folder)) < 2e-4
    assert max(lowerings.errors(model, folder, backend).max() for backend in BACKENDS) < 2e-4
    assert bytes_per_weight(folder, model) < 0.9


def test_int4_keeps_the_fast_path_and_beats_plain_rounding_on_uneven_channels(tmp_path):
    model = tiny.model("llama", **WIDE)
    with torch.no_grad():
        for layer in model.model.layers:
            layer.input_layernorm.weight[::8] *= 30
            for product in (layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj):
                product.weight[:, ::8] /= 30
    words = tiny.tokenizer()
    ours = onnxloss.load(onnxloss.export(model, tmp_path / "int4", precision="int4", tokenizer=words))
    fp32 = onnxloss.export(copy.deepcopy(model), tmp_path / "fp32", tokenizer=words)
    plain = matmul_nbits_quantizer.MatMulNBitsQuantizer(onnx.load(fp32 / "model.onnx"), block_size=32)
    plain.process()
    plain.model.save_model_to_file(str(tmp_path / "plain.onnx"))
    ids, mask = truth.padded([150], 320)
    expected, batch = truth.token_loss(model, ids, mask), {"input_ids": ids, "attention_mask": mask, "labels": ids}
    theirs = truth.run(truth.session(tmp_path / "plain.onnx"), **batch)["token_loss"]
    assert np.abs(ours.loss(**batch).token_loss - expected).mean() < 0.8 * np.abs(theirs - expected).mean()
    assert ours.path == "fused, packed"
