"""fp16 as a GPU computes it, which a CPU does only when it is made to."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import torch

import onnxloss
from onnxloss.graph import cleanup
from onnxloss.graph.ops import FLOAT, HALF, Ops
from onnxloss.graph.precision.fp16 import halves, simulation
from onnxloss.runtime.backends import cuda
from onnxloss.runtime.question import DETAILS
from onnxloss.scoring.request import Request
from support import lowerings, overflow, tiny, truth


def test_the_simulation_rounds_and_overflows_as_numpy_does():
    op, random = Ops.new_graph("product", 18), np.random.default_rng(0)
    weight = np.diag(random.normal(size=64) * 3).astype(np.float16)
    product = op.MatMul(op.cast(op.input("x", FLOAT, [None, 64]), HALF), op.weight("weight", ir.tensor(weight)))
    op.output(op.cast(product, FLOAT), "y", FLOAT)
    model = ir.Model(op.graph, ir_version=9)
    simulation.convert(model)
    session = onnxruntime.InferenceSession(ir.to_proto(cleanup.finish(model)).SerializeToString())
    x = (random.uniform(-1, 1, (50, 64)) * 10 ** random.uniform(-7, 4.8, (50, 64))).astype(np.float32)
    with np.errstate(over="ignore"):
        expected = (x.astype(np.float16).astype(np.float32) @ weight.astype(np.float32)).astype(np.float16)
    assert np.isinf(expected).any()
    np.testing.assert_array_equal(session.run(None, {"x": x})[0], expected)


def fp32_matrices(folder):
    weights = onnx.load(folder / "model.onnx", load_external_data=False).graph.initializer
    return {
        own.name.removesuffix(".T")
        for own in weights
        if own.data_type == FLOAT and min(own.dims, default=0) > 8 and len(own.dims) == 2
    }


@pytest.mark.parametrize("make", [overflow.t5, overflow.llama])
def test_products_that_would_overflow_stay_in_fp32(make, tmp_path):
    model = make()
    folder = onnxloss.export(model, tmp_path / "fp16", precision="fp16")
    assert lowerings.errors(model, folder, cuda.SIMULATED).max() < 2e-2
    assert not any("q_proj" in name or ".q." in name for name in fp32_matrices(folder))


def test_an_overflow_fails_the_proof(tmp_path, monkeypatch):
    monkeypatch.setattr(halves, "LARGEST_SAFE", np.inf)
    with pytest.raises(onnxloss.OnnxLossError, match="would be wrong in a GPU's fp16"):
        onnxloss.export(overflow.llama(values=1), tmp_path / "fp16", precision="fp16")


@pytest.mark.long
def test_the_modules_that_transformers_keeps_in_fp32_stay(exported):
    made = exported("t5", task="seq2seq", precision="fp16")
    assert fp32_matrices(made.folder) == {name for name, _ in made.torch.named_parameters() if ".wo." in name}


@pytest.mark.parametrize("form", [{}, {"logits": True}, {"long": True}], ids=str)
def test_model_onnx_gives_its_logits_in_fp32(form, tmp_path):
    model = overflow.gpt2()
    folder = onnxloss.export(model, tmp_path / "fp16", precision="fp16", **form)
    graph = ir.load(folder / "model.onnx")
    simulation.convert(graph)
    ir.save(cleanup.finish(graph), folder / "rounded.onnx")
    ids, mask = truth.padded([100], 5000)
    found = truth.run(truth.session(folder / "rounded.onnx"), input_ids=ids, attention_mask=mask, labels=ids)
    np.testing.assert_allclose(found["token_loss"], truth.token_loss(model, ids, mask), atol=3e-3)  # a step is 0.06


def test_a_tie_between_fp16_logits_goes_to_the_lower_id_as_in_pytorch(tmp_path):
    """In somebody else's graph, whose logits are whole numbers here."""
    op = Ops.new_graph("table", 18)
    ids = op.input("input_ids", ir.DataType.INT64, ["batch", "sequence"])
    table = np.random.default_rng(0).integers(0, 5, (3000, 3000)).astype(np.float16)
    op.output(op.Gather(op.weight("table", ir.tensor(table)), ids), "logits", HALF, ["batch", "sequence", 3000])
    ir.save(cleanup.finish(ir.Model(op.graph, ir_version=9)), tmp_path / "model.onnx")
    tiny.tokenizer().save_pretrained(tmp_path)
    model = onnxloss.load(tmp_path / "model.onnx", allow="guessed-context")
    row = np.random.default_rng(0).integers(0, 3000, 60)
    order = torch.tensor(table).float().sort(descending=True, stable=True).indices
    row[1], row[3] = order[row[0], 0], order[row[2], 1]  # two of the likeliest, of which only the first is greedy
    request = Request.next_tokens(row)
    (plain,), (details,) = model.engine.answer([request]), model.engine.answer([request], DETAILS)
    ranks = 1 + order[row[:-1]].argsort()[range(59), row[1:]]
    assert details["rank"].tolist() == ranks.tolist()
    assert plain["greedy"].tolist() == details["greedy"].tolist() == (ranks == 1).tolist()
