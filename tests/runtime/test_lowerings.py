"""The graphs and batches that other providers get, run on the CPU provider and compared with PyTorch."""

import numpy as np
import onnx
import pytest

import onnxloss
from onnxloss.runtime import lowered
from onnxloss.runtime.providers import CUDA, CUDA_WITHOUT_FLASH, OTHER, RunOptions
from onnxloss.runtime.runner import Runner
from onnxloss.scoring import tensors
from onnxloss.scoring.engine import Engine
from onnxloss.scoring.request import Request
from support import tiny, truth

PROVIDERS = {"cuda": CUDA, "cuda without flash": CUDA_WITHOUT_FLASH, "other": OTHER}
MODELS = [
    ("gpt2", {}),
    ("mistral", {"add_bos": True}),
    ("gpt2", {"precision": "fp16"}),
    ("mixtral", {"precision": "fp16"}),
    ("gpt_oss", {}),
    ("phi3", {}),  # it cannot be packed, and padding must not carry a row past its rotary switch
]


def engine_for(made, provider):
    return Engine(Runner(made.folder, made.model.manifest, RunOptions(), tuned_for=provider))


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize(("model_type", "options"), MODELS)
def test_it_matches_pytorch(exported, model_type, options, provider):
    made = exported(model_type, **options)
    engine = engine_for(made, PROVIDERS[provider])
    ids, mask = truth.padded([tiny.CONTEXT, 150, 120, 140, 33, 33, 20, 17, 16, 2] * 2, tiny.VOCABULARY, left=[4])
    ids[1, :50] = ids[0, :50]
    for rows in (slice(None), slice(2, 3)):  # packed, and then one text alone
        found = tensors.loss(engine, tensors.Tensors(ids[rows], mask[rows], ids[rows])).token_loss
        errors = np.abs(found - truth.token_loss(made.torch, ids[rows], mask[rows]))
        assert np.quantile(errors, 0.99) < 2e-2 if "precision" in options else errors.max() < 5e-5


def test_int8_in_signed_products_and_wide_tiles(tmp_path):
    model = tiny.model("gpt2", vocab_size=40_001, n_layer=1)
    made = onnxloss.load(onnxloss.export(model, tmp_path / "int8", precision="int8"))
    ids = np.random.default_rng(0).integers(0, 40_001, 100)
    for provider in (CUDA, OTHER):
        engine = Engine(Runner(made.folder, made.manifest, RunOptions(), tuned_for=provider))
        (found,) = engine.answer([Request.next_tokens(ids)])
        assert np.abs(found["loss"] - truth.losses(model, ids)).mean() < 0.03


@pytest.mark.parametrize(("model_type", "options"), [*MODELS, ("gpt2", {"precision": "int8"})])
def test_other_providers_get_only_standard_operators(exported, model_type, options):
    made = exported(model_type, **options)
    parts = lowered.lower(made.folder, made.model.manifest, OTHER.lowering)
    for graph in (parts.body, *parts.heads.values()):
        model = onnx.ModelProto.FromString(graph.content)
        assert [opset.domain for opset in model.opset_import] == [""]
        assert all(onnx.defs.has(node.op_type) and node.op_type not in ("If", "Loop") for node in model.graph.node)
