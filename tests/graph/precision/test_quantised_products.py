"""Each of ggml's types as nodes, against the weights that `gguf` finds in the same bytes. Then whole exports."""

import gguf
import numpy as np
import onnx_ir as ir
import onnxruntime
import peft
import pytest
import torch

import onnxloss
from onnxloss.exporters.load.gguf import blocks
from onnxloss.graph import cleanup
from onnxloss.graph.ops import FLOAT, INT64, Ops
from onnxloss.graph.precision.quantised import stored
from onnxloss.graph.precision.quantised.coded import Coded, Rows
from support import llama_cpp, quantisers, tiny, truth

pytestmark = pytest.mark.filterwarnings("ignore:.*(by its weights|also rounds its)")

ROWS, WIDTH = 9, 768
KINDS = [kind for kind in gguf.quants._type_traits if kind.name != "BF16"]


def random_blocks(kind):
    """Any bytes are valid, as long as their scales are numbers, and none is tiny or huge."""
    block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    candidates = np.random.default_rng(0).integers(256, size=(40 * ROWS * WIDTH // block, block_bytes), dtype=np.uint8)
    with np.errstate(all="ignore"):
        sizes = np.abs(gguf.dequantize(candidates, kind)).max(axis=1)
    return candidates[(sizes > 1e-6) & (sizes < 1e6)][: ROWS * WIDTH // block].reshape(ROWS, -1)


def through_nodes(coded, looks_up=True):
    """The matrix as its products give it, in two tiles, and its stored size. Its rows are looked up too."""
    op, count = Ops.new_graph("test", 18), len(coded.codes)
    matrix = stored.store(op, "matrix", coded, np.arange(count))
    multiply = matrix.multiplier(op.input("x", FLOAT, [1, "tokens", coded.width]))
    op.output(op.Concat(multiply(0, 4), multiply(4, count), axis=-1), "product", FLOAT)
    op.output(matrix.look_up(op.input("ids", INT64, [1, "tokens"])), "rows", FLOAT)
    model = cleanup.finish(ir.Model(op.graph, ir_version=10))
    size = sum(weight.const_value.nbytes for weight in model.graph.initializers.values())
    session, ids = onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString()), np.arange(count)[None]
    product, rows = session.run(None, {"x": np.eye(coded.width, dtype=np.float32)[None], "ids": ids})
    assert not looks_up or np.array_equal(rows[0], product[0].T)
    assert session.run(None, {"x": np.zeros((1, 0, coded.width), np.float32), "ids": ids})[0].shape == (1, 0, count)
    return product[0].T, size


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.name)
def test_each_of_ggmls_types_is_exact_in_under_two_bytes(kind):
    data = random_blocks(kind)
    expected, coded = gguf.dequantize(data, kind), blocks.to_coded(data, kind)
    found, size = through_nodes(coded)
    assert np.array_equal(np.asarray(Rows.of(coded)), expected)
    assert np.array_equal(found, expected)
    assert size <= 1.6 * ROWS * WIDTH


@pytest.mark.parametrize(("highest", "block"), [(15, 48), (15, 8), (15, 240), (255, 48)])
def test_zero_points_odd_blocks_and_reordered_inputs(highest, block):
    random = np.random.default_rng(0)
    codes, zeros = (random.integers(highest + 1, size=(ROWS, size), dtype=np.uint8) for size in (240, 240 // block))
    scales, order = random.random(zeros.shape, np.float32), random.permutation(240)
    sorted_weights = (codes.astype(np.float32) - zeros.repeat(block, axis=1)) * scales.repeat(block, axis=1)
    assert through_nodes(Coded(codes, scales, zeros))[0] == pytest.approx(sorted_weights, rel=1e-6)
    reordered, _ = through_nodes(Coded(codes, scales, zeros, order=order, input_scales=np.full(240, 2, "f")), False)
    assert reordered[:, order] == pytest.approx(2 * sorted_weights, rel=1e-6)


def assert_exports_as(source, expected, folder, most_bytes, **options):
    model = onnxloss.load(onnxloss.export(source, folder, **options))
    assert model.path == "fused, packed"
    assert truth.worst_error(expected, model) < 1e-4
    assert (folder / "model.onnx.data").stat().st_size < most_bytes
    return model


def with_ggufs_weights(source, file):
    """`source` with the matrices that `gguf` reads from a quantised file of it. Its heads must not be permuted."""
    found = {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in gguf.GGUFReader(file).tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3MOE, source.config.num_hidden_layers)
    for name, weight in source.named_parameters():
        layer = f"blk.{name.split('.')[2]}" if "experts" in name else None
        if name.endswith("gate_up_proj"):
            values = np.concatenate([found[f"{layer}.ffn_{part}_exps.weight"] for part in ("gate", "up")], axis=1)
        else:
            values = found[f"{layer}.ffn_down_exps.weight" if layer else names.get_name(name, (".weight",))]
        weight.data = torch.tensor(values)
    return source


@llama_cpp.needs_programs
@pytest.mark.slow
def test_a_mixture_in_several_types_with_a_tied_head_of_three_tiles(tmp_path):
    sizes = {"hidden_size": 256, "moe_intermediate_size": 32, "vocab_size": 4200, "tie_word_embeddings": True}
    source = tiny.model("qwen3_moe", norm_topk_prob=True, **sizes)
    for weight in source.parameters():
        weight.data *= 0.4 if weight.ndim > 1 else 1
    mixed = ("--tensor-type", "ffn_up_exps=iq4_nl", "--token-embedding-type", "q4_k")
    file = llama_cpp.quantise(llama_cpp.from_model(source, tmp_path), "Q4_K_M", *mixed)
    model = assert_exports_as(file, with_ggufs_weights(source, file), tmp_path / "onnx", source.num_parameters())

    result = model.perplexity("the cat sat on the mat")
    assert (result.precision, [notice.kind for notice in result.notices][:1]) == ("GGUF Q4_K_M", ["gguf-weights"])
    assert onnxloss.check(model.folder, max_length=32).passed
    with pytest.raises(onnxloss.OnnxLossError, match="quantised already, as GGUF Q4_K_M"):
        onnxloss.export(file, tmp_path / "again", precision="int8")


@pytest.mark.slow
def test_gpt_oss_keeps_its_experts_in_four_bits_and_the_rest_in_bf16(tmp_path):
    expected = quantisers.mxfp4(source := quantisers.model("gpt_oss").bfloat16(), tmp_path / "source")
    assert_exports_as(tmp_path / "source", expected, tmp_path / "onnx", 1.6 * source.num_parameters(), long=True)


def test_an_adapter_on_a_quantised_base(tmp_path):
    settings = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    base = quantisers.bitsandbytes(source := quantisers.model(), tmp_path / "base", **settings)
    adapted = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "adapter")
    model = assert_exports_as(
        tmp_path / "adapter", adapted.eval(), tmp_path / "onnx", 2.5 * source.num_parameters(), base=tmp_path / "base"
    )
    assert model.manifest.precision == "bitsandbytes NF4 with an adapter"
