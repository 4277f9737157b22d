"""A representative dozen, and the mechanisms that they leave out. `make architectures` runs them all."""

import copy

import numpy as np
import onnx
import pytest
import torch
import transformers
from packaging.version import Version

import onnxloss
from support import signatures, tiny, truth

pytestmark = pytest.mark.slow
PACKED, FUSED, PLAIN = "fused, packed", "fused", "plain"
MODELS = {
    "gpt_neox": ({"vocab_size": 5000}, PACKED),  # an untied head of three tiles
    "phi": ({"vocab_size": 4100}, PACKED),  # an output bias across tiles
    "gemma2": ({"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0}, PACKED),
    "cohere": ({}, PACKED),  # a logit scale
    "opt": ({}, PACKED),  # flattened tokens, and offset positions
    "gpt_oss": ({}, PACKED),  # sinks, experts with biases, YaRN
    "deepseek_v3": ({}, PACKED),  # latent attention
    "dbrx": ({}, PACKED),  # its own adapter
    "phimoe": ({}, PACKED),  # its router has a threshold, and a test token sits on it
    "llama4_text": ({}, FUSED),  # chunked attention, complex rotary
    "roberta": ({}, FUSED),  # its own positions
    "qwen3_next": ({}, FUSED),  # linear attention
    "bloom": ({}, PLAIN),  # ALiBi
    "mamba": ({}, PLAIN),
    "rwkv": ({"rescale_every": 1}, PLAIN),
    "xlstm": ({}, PLAIN),
    "recurrent_gemma": ({}, FUSED),
    "deepseek_v32": ({}, PLAIN),  # an indexer that keeps 12 keys
}
QWEN4_TRACES = Version(transformers.__version__) >= Version("5.27.1")
if QWEN4_TRACES:
    MODELS["qwen4_text"] = ({}, PLAIN)  # an indexer that keeps groups of keys
    MODELS["qwen4_exp_text"] = ({}, PLAIN)  # the type that an older transformers has too, where it is refused


@pytest.mark.parametrize("model_type", MODELS)
@pytest.mark.long
def test_it_matches_pytorch_on_the_expected_path(model_type, tmp_path):
    changes, path = MODELS[model_type]
    model = tiny.model(model_type, **changes)
    loaded = onnxloss.load(onnxloss.export(model, tmp_path / "out"))
    assert loaded.path == path, loaded.manifest.notes
    assert truth.worst_error(model, loaded) < 1e-4
    onnx.checker.check_model(tmp_path / "out" / "model.onnx", full_check=True)


@pytest.mark.skipif(QWEN4_TRACES, reason="needs an older transformers, which make test-lowest has")
def test_qwen4_in_an_older_transformers_is_refused_with_a_version_that_works(tmp_path):
    with pytest.raises(onnxloss.OnnxLossError, match='Run: pip install "transformers>='):
        onnxloss.export(tiny.model("qwen4_exp_text"), tmp_path / "out")


def test_longrope_switches_for_each_row(longrope):
    assert longrope.model.path == FUSED
    assert truth.worst_error(longrope.torch, longrope.model) < 1e-4
    onnx.checker.check_model(longrope.folder / "model.onnx", full_check=True)


def test_dynamic_rotary_scaling_follows_each_row(tmp_path):
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
    model = tiny.model("llama", rope_parameters=rope, max_position_embeddings=24)
    ids, mask = truth.padded([50, 20, 31], tiny.VOCABULARY, left=[1])
    session = truth.session(onnxloss.export(model, tmp_path / "out"))
    found = truth.run(session, input_ids=ids, attention_mask=mask, labels=ids)["token_loss"]
    for row in range(3):  # a fresh model each time, because it remembers its longest row
        expected = truth.token_loss(copy.deepcopy(model), ids[row : row + 1], mask[row : row + 1])
        np.testing.assert_allclose(found[row], expected[0], atol=2e-5)


def test_experts_are_read_in_place(exported):
    graph = onnx.load(exported("mixtral", precision="fp16").folder / "model.onnx").graph
    experts = {weight.name for weight in graph.initializer if "experts" in weight.name}
    assert len(experts) == 2 * 4 * 2
    assert {node.op_type for node in graph.node if experts & set(node.input)} == {"MatMul"}


def test_the_text_decoder_of_a_sharded_bf16_multimodal_checkpoint(tmp_path):
    tiny.model("gemma3").bfloat16().save_pretrained(tmp_path / "source", max_shard_size="100KB")
    assert len(list((tmp_path / "source").glob("*.safetensors"))) > 1
    loaded = onnxloss.load(onnxloss.export(tmp_path / "source", tmp_path / "out"))
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "source", dtype=torch.float32)
    assert truth.worst_error(model, loaded) < 1e-4
    assert loaded.path == PACKED
    assert b"vision_tower" not in (tmp_path / "out" / "model.onnx").read_bytes()


def test_a_users_own_module(tmp_path):
    folder = onnxloss.export(signatures.Model(), tmp_path / "out", tokenizer=tiny.tokenizer(), context=64)
    expected = signatures.losses(tiny.tokenizer()("the cat sat on the mat").input_ids).mean()
    assert onnxloss.load(folder).perplexity("the cat sat on the mat").loss == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("threshold", "message"), [(300, "off the traced path"), (5000, "another path by")])
def test_a_branch_on_the_length_is_never_frozen_in(threshold, message, tmp_path):
    class Branching(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Embedding(50, 50)

        def forward(self, ids):
            return self.table(ids) * (2 if ids.shape[1] % 100_000 > threshold else 1)

    with pytest.raises(onnxloss.OnnxLossError, match=message):
        onnxloss.export(Branching(), tmp_path / "out", context=8192)


def test_a_product_with_a_vector_of_your_own_module(tmp_path):
    class Biased(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.head = torch.nn.Embedding(50, 8), torch.nn.Linear(8, 50)
            self.vector = torch.nn.Parameter(torch.ones(8))
            self.mix = torch.nn.Linear(8, 8)

        def forward(self, input_ids):
            return self.head(self.table(input_ids) + self.mix(self.vector))

    model, ids = tiny.randomise(Biased()), torch.arange(9)
    found = onnxloss.load(onnxloss.export(model, tmp_path / "out", context=200)).loss(ids).loss
    assert found == pytest.approx(torch.nn.functional.cross_entropy(model(ids[:-1]), ids[1:]).item(), abs=1e-5)
