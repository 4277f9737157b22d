"""One attention node as a GPU gets it, run on the CPU provider, against transformers' own attention."""

from types import SimpleNamespace

import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest
import torch
from transformers.models.gemma2.modeling_gemma2 import eager_attention_forward as attention_with_soft_cap
from transformers.models.gpt_oss.modeling_gpt_oss import eager_attention_forward as attention_with_sinks

from onnxloss.graph import cleanup, marks
from onnxloss.graph.lowering import gpu_attention
from onnxloss.graph.ops import FLOAT, Ops, describe
from onnxloss.scoring import batching
from onnxloss.scoring.request import Request
from onnxloss.scoring.tasks import causal

HEADS = 4
PLAIN = {"window": 0, "chunk": 0, "softcap": 0.0, "kv_heads": HEADS, "head_size": 16, "value_size": 16, "scale": 0.4}
LAYERS = {
    "plain": {},
    "grouped heads": {"kv_heads": 2},
    "a window": {"window": 70, "kv_heads": 1},
    "a window as wide as a row": {"window": 64},
    "chunks": {"chunk": 100, "kv_heads": 2},
    "a soft cap and a window": {"softcap": 2.0, "window": 30, "kv_heads": 2},
    "sinks and a window": {"sinks": True, "window": 30, "kv_heads": 2},
    "narrower values": {"value_size": 8},
    "an odd head size": {"head_size": 12, "value_size": 12},
}
# The lengths of texts, and how many ids they all begin with.
BATCHES = {
    "one text a row": ([700, 650], 0),
    "one short text": ([64], 0),
    "side by side": ([130, 3, 200, 1, 90], 0),
    "behind one prefix": ([600, 590, 620], 560),
}
FORMS = {"fp32": (False, False), "fp16": (True, False), "fp16 with flash": (True, True)}
SINKS = np.linspace(-1, 4, HEADS, dtype=np.float32)


def session(layer, in_fp16, has_flash):
    op = Ops.new_graph("attention", 18)
    inputs = [op.input(name, FLOAT, [None] * 4) for name in ("query", "key", "value")]
    attributes = {name: layer[name] for name in PLAIN} | {"heads": HEADS}
    (result,) = op.node("Attention", inputs + [SINKS] * ("sinks" in layer), attributes, domain=marks.DOMAIN)
    op.graph.outputs.append(describe(result, "result", FLOAT))
    gpu_attention.lower(op, in_fp16, has_flash)
    model = cleanup.finish(ir.Model(op.graph, ir_version=10))
    return onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString())


def pytorch(layer, query, key, value):
    """One text alone: [heads, tokens, size] to [tokens, heads, size]."""
    row, column = torch.arange(query.shape[1])[:, None], torch.arange(query.shape[1])
    visible = column <= row
    if layer["window"]:
        visible &= column > row - layer["window"]
    if layer["chunk"]:
        visible &= column // layer["chunk"] == row // layer["chunk"]
    module = SimpleNamespace(num_key_value_groups=HEADS // layer["kv_heads"], sinks=torch.tensor(SINKS), training=False)
    attend = attention_with_sinks if "sinks" in layer else attention_with_soft_cap
    tensors = (torch.tensor(x)[None] for x in (query, key, value))
    mask = torch.where(visible, 0, -torch.inf)[None, None]
    return attend(module, *tensors, mask, scaling=layer["scale"], softcap=layer["softcap"] or None)[0][0]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", LAYERS)
def test_it_matches_transformers(name, form, monkeypatch):
    monkeypatch.setattr(gpu_attention, "_LEAST_WORK_WITH_SINKS", 1000)  # which only the short text stays below
    layer, random = PLAIN | LAYERS[name], np.random.default_rng(0)
    lowered = session(layer, *FORMS[form])
    shapes = {"query": (HEADS, "head_size"), "key": (layer["kv_heads"], "head_size")}
    shapes["value"] = (layer["kv_heads"], "value_size")
    # Each id stands for one query, key and value.
    tables = {
        x: random.normal(size=(999, count, layer[size])).astype(np.float32) for x, (count, size) in shapes.items()
    }
    layout = batching.Layout(batch_tokens=8192, row_tokens=512, max_padding=1, packed=True, for_accelerator=True)

    for kind, (lengths, shared) in BATCHES.items():
        prefix = random.integers(0, 999, shared)
        texts = [np.concatenate([prefix, random.integers(0, 999, length - shared)]) for length in lengths]
        requests = [Request.next_tokens(np.append(ids, 0)) for ids in texts]
        (planned,) = causal.TASK.plan(requests, layout)
        batch = planned.batch
        assert batch.has_one_text_a_row == kind.startswith("one")
        feeds = {x: table[batch.input_ids].transpose(0, 2, 1, 3) for x, table in tables.items()}
        feeds |= {"depths": batch.depths, "subtree_ends": batch.subtree_ends}
        (result,) = lowered.run(None, feeds | {"one_text_a_row": np.array([batch.has_one_text_a_row])})
        by_position = result.reshape(-1, *result.shape[2:])
        for number, ids in enumerate(texts):
            found = by_position[batch.scored[batch.scored_indices[planned.targets_of[number]]]]
            expected = pytorch(layer, *(table[ids].transpose(1, 0, 2) for table in tables.values()))
            np.testing.assert_allclose(found, expected, atol=1e-5 if form == "fp32" else 1e-2, err_msg=kind)
