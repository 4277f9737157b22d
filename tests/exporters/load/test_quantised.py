"""Quantised checkpoints from their own makers, against the weights that their own readers find."""

import functools
import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from onnxloss import OnnxLossError, notices
from onnxloss.exporters.load import lazy_weights, loading
from onnxloss.exporters.load.origin import Origin
from support import quantisers, truth

pytestmark = pytest.mark.filterwarnings("ignore:.*also rounds its")

IDS = np.arange(3, 60)
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
WIDE = {"hidden_size": 128, "head_dim": 32}


def case(name, rounds_more, maker, *arguments, model_type="llama", sizes=None, slow=False, **options):
    def make(folder):
        return maker(quantisers.model(model_type, **sizes or {}), folder, *arguments, **options)

    label = " ".join(map(str, [name, model_type, *arguments]))
    return pytest.param(make, name, rounds_more, id=label, marks=[pytest.mark.slow] * slow)


compressed, by_auto_round = quantisers.compressed_tensors, quantisers.auto_round
by_modelopt = functools.partial(case, sizes=WIDE, slow=True)
CASES = [
    case("GPTQ int4", False, by_auto_round, "auto_gptq", slow=True),
    case("GPTQ int3", False, by_auto_round, "auto_gptq", 3, slow=True),
    case("GPTQ int8", False, by_auto_round, "auto_gptq", 8, sym=True, model_type="gpt2", slow=True),
    case("AWQ int4", False, by_auto_round, "auto_awq", slow=True),
    case("AutoRound int2", False, by_auto_round, "auto_round", 2, sym=True, slow=True),
    case("compressed-tensors int4", False, compressed, "W4A16", group_size=32),
    case("compressed-tensors int4", False, compressed, "W4A16_ASYM", group_size=32),
    case("compressed-tensors int8", False, compressed, "W8A16", group_size=32),
    case("compressed-tensors int8", True, compressed, "W8A8"),
    case("compressed-tensors FP8", True, compressed, "FP8"),
    case("compressed-tensors FP8", True, compressed, "FP8_DYNAMIC"),
    case("compressed-tensors FP8", True, compressed, "FP8_BLOCK", block_structure=[32, 32]),
    case("compressed-tensors FP8", True, compressed, "MXFP8"),
    case("compressed-tensors FP4", False, compressed, "NVFP4A16"),
    case("compressed-tensors FP4", True, compressed, "NVFP4"),
    case("compressed-tensors FP4", False, compressed, "MXFP4A16"),
    by_modelopt("ModelOpt FP8", True, quantisers.modelopt, "FP8_DEFAULT_CFG"),
    by_modelopt("ModelOpt FP8_PB_WO", False, quantisers.modelopt, "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG"),
    by_modelopt("ModelOpt W8A8_SQ_PER_CHANNEL", True, quantisers.modelopt, "INT8_SMOOTHQUANT_CFG"),
    by_modelopt("ModelOpt W4A16_AWQ", False, quantisers.modelopt, "INT4_AWQ_CFG"),
    by_modelopt("ModelOpt NVFP4", True, quantisers.modelopt, "NVFP4_DEFAULT_CFG"),
    by_modelopt("ModelOpt W8A16", False, quantisers.modelopt, "INT8_WEIGHT_ONLY_CFG"),
    by_modelopt("ModelOpt FP8_PER_CHANNEL_PER_TOKEN", True, quantisers.modelopt, "FP8_PER_CHANNEL_PER_TOKEN_CFG"),
    by_modelopt("ModelOpt MXFP4", True, quantisers.modelopt, "MXFP4_DEFAULT_CFG"),
    by_modelopt("ModelOpt MXFP8", True, quantisers.modelopt, "MXFP8_DEFAULT_CFG"),
    case("block FP8", True, quantisers.block_fp8, model_type="qwen3_moe"),
    case("MXFP4", False, quantisers.mxfp4, model_type="gpt_oss"),
    case("bitsandbytes NF4", False, quantisers.bitsandbytes, sizes={"intermediate_size": 96}, **NF4),
    case("bitsandbytes FP4", False, quantisers.bitsandbytes, model_type="gpt2", load_in_4bit=True),
    case("bitsandbytes int8", True, quantisers.bitsandbytes, load_in_8bit=True),
]


def load(folder, allow=None):
    with notices.gathering(allow):
        return loading.load(Origin(str(folder)))


def assert_reads_as(folder, expected, allow=None):
    model = load(folder, allow)
    assert truth.losses(model, IDS) == pytest.approx(truth.losses(expected, IDS), abs=2e-5)
    matrices = [
        own for name, own in model.named_parameters() if own.ndim > 1 and "_proj" in name and "bias" not in name
    ]
    assert sum(own.numel() for own in matrices if lazy_weights.rows_of(own)) > sum(map(torch.numel, matrices)) / 2
    return model


@pytest.mark.parametrize(("make", "name", "rounds_more"), CASES)
def test_a_format_is_read_as_its_own_library_reads_it(make, name, rounds_more, tmp_path):
    expected, allow = make(tmp_path), "weights-only" if rounds_more else None
    model = assert_reads_as(tmp_path, expected, allow)
    with notices.gathering(allow):
        assert loading.stored_form(Origin(str(tmp_path)), model)[0] == name
    if rounds_more:
        with pytest.raises(OnnxLossError, match=r"also rounds its activations.*--allow weights-only"):
            load(tmp_path)


@pytest.mark.parametrize(
    ("zeros_of", "settings"),
    [
        (lambda words, zeros: words(zeros - 1 & 15), {}),
        (lambda words, zeros: words(zeros) - np.uint32(0x11111111), {"meta": {"quantizer": ["gptqmodel:7.7.0"]}}),
        (lambda words, zeros: words(zeros), {"checkpoint_format": "gptq_v2"}),
    ],
    ids=["version 1", "GPTQModel's version 1", "version 2"],
)
def test_gptqs_zero_points_and_scattered_groups(zeros_of, settings, tmp_path):
    assert_reads_as(tmp_path, quantisers.gptq(tmp_path, zeros_of, **settings))


def test_a_quantised_head_is_kept_apart_from_the_table_that_it_was_tied_to(tmp_path):
    source = quantisers.model("gpt_neox", tie_word_embeddings=True)
    quantisers.compressed_tensors(source, tmp_path, "W4A16", ignore=(), group_size=32)
    model = load(tmp_path)
    table, head = model.get_input_embeddings().weight, lazy_weights.values(model.get_output_embeddings().weight)
    assert torch.equal(table, source.get_input_embeddings().weight)
    assert 0 < (head - table).abs().max() < table.abs().max() / 7


@pytest.fixture
def packed(tmp_path):
    expected = quantisers.compressed_tensors(quantisers.model(), tmp_path, "W4A16", group_size=32)
    return expected, json.loads((tmp_path / "config.json").read_text())["quantization_config"]


def test_the_old_name_of_the_settings_serves(packed, tmp_path):
    expected, settings = packed
    quantisers.change_config(tmp_path, quantization_config=None, compression_config=settings)
    assert_reads_as(tmp_path, expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"quant_method": "hqq"}, "its quant_method is hqq"),
        ({"format": "marlin-24"}, "its format is marlin-24"),
        ({"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
        ({"transform_config": {"config_groups": {"R4": {"apply": [{"location": "input"}]}}}}, "rotates each input"),
        ({"kv_cache_scheme": {"num_bits": 8, "type": "float"}}, "cached keys and values.*--allow weights-only"),
        ({"quant_method": "gptq", "format": "gptq"}, "none of its tensors is stored that way"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "its checkpoint_format is marlin"),
        ({"quant_method": "auto-round", "rotation_config": {"algorithm": "hadamard"}}, "have rotation_config"),
        ({"quant_method": "fp8", "weight_scale_semantics": "inverse"}, "have weight_scale_semantics"),
        ({"quant_method": "awq", "version": "gemv"}, "gemv kernel"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_SVD"}, "its quant_algo is NVFP4_SVD"),
    ],
)
def test_settings_that_cannot_be_followed_are_refused_by_name(packed, changes, message, tmp_path):
    quantisers.change_config(tmp_path, quantization_config=packed[1] | changes)
    with pytest.raises(OnnxLossError, match=message):
        load(tmp_path)


LAYER = "model.layers.1.mlp.up_proj"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda stored: stored.pop(f"{LAYER}.weight_scale"), f"it stores {LAYER}.weight_packed"),
        (lambda stored: stored.pop(f"{LAYER}.weight_shape"), f"it lacks {LAYER}.weight_shape"),
        (lambda stored: stored.update({f"{LAYER}.weight_scale": torch.ones(128, 3)}), f"{LAYER} do not fit together"),
        (lambda stored: stored.update({"model.layers.1.mlp.act.scales": torch.ones(128)}), "scales the activations"),
        (lambda stored: stored.update({"model.renamed.weight": stored.pop("model.norm.weight")}), "arranged it other"),
        (lambda stored: stored.update({f"{LAYER}.input_scale": torch.ones(1)}), f"no place for.*{LAYER}.input_scale"),
    ],
)
def test_a_tensor_that_is_missing_or_left_over_is_refused_by_name(packed, change, message, tmp_path):
    stored = {name: own.clone() for name, own in load_file(tmp_path / "model.safetensors").items()}
    change(stored)
    save_file(stored, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(OnnxLossError, match=message):
        load(tmp_path)
