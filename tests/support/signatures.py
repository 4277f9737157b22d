"""A small causal model, written by hand in PyTorch and in ONNX, behind other makers' signatures."""

import json

import numpy as np
import onnx
import torch
from onnx import numpy_helper

from support import tiny

_RANDOM = np.random.default_rng(0)
WEIGHTS = {
    name: (_RANDOM.standard_normal(shape) * 0.3).astype(np.float32)
    for name, shape in {"words": (tiny.VOCABULARY, 32), "places": (64, 32), "head": (32, tiny.VOCABULARY)}.items()
}
# Each token sees the sum of those up to it. Only operators of opset 10 are used.
_BODY = """
    zero = Constant<value = int64[1] {0}>()  one = Constant<value = int64[1] {1}>()
    two = Constant<value = int64[1] {2}>()
    shape = Shape(ids)  length = Slice(shape, one, two)  square = Concat<axis = 0>(length, length)
    starts = Concat<axis = 0>(zero, zero)  lower = Slice(triangle, starts, square)
    own = Slice(places, zero, length)  embedded = Gather(words, ids)  placed = Add(embedded, own)
    mixed = MatMul(lower, placed)  hidden = Tanh(mixed)
"""
_LOGITS = "logits = MatMul(hidden, head)"
_OUT = "float[b, s, 320] logits"
_PAST = "float[b, 2, past, 8] past_key, float[b, 2, past, 8] past_value"
SIGNATURES = {
    "plain": (17, "int64[b, s] input_ids", "ids = Identity(input_ids)", _LOGITS, _OUT),
    "optimum": (
        14,
        f"int64[b, s] input_ids, int64[b, t] attention_mask, int64[b, s] position_ids, {_PAST}",
        "ids = Identity(input_ids)",
        _LOGITS,
        _OUT,
    ),
    "merged": (
        14,
        f"int64[b, s] input_ids, int64[b, t] attention_mask, {_PAST}, bool[1] use_cache_branch",
        "ids = Identity(input_ids)",
        """logits = If(use_cache_branch) <
            then_branch = cached () => (float[b, s, 320] wrong) { right = MatMul(hidden, head) wrong = Neg(right) },
            else_branch = fresh () => (float[b, s, 320] first) { first = MatMul(hidden, head) }>""",
        _OUT,
    ),
    "transformers.js": (
        14,
        "int64[b, s] input_ids, int64[b, t] attention_mask, int64 num_logits_to_keep",
        "ids = Identity(input_ids)",
        "keep = Mul(num_logits_to_keep, one) begin = Neg(keep) "
        "last = Slice(hidden, begin, length, one) logits = MatMul(last, head)",
        _OUT,
    ),
    "genai": (
        21,
        "int64[b, s] input_ids, int64[b, t] attention_mask, float[b, 2, past, kv_cache_dim] past_key",
        "ids = Identity(input_ids)",
        _LOGITS,
        _OUT,
    ),
    "gpt2 tools": (
        11,
        "int32[b, s] input_ids, int32[b, s] position_ids, int32[b, t] attention_mask, float[2, b, 2, past, 8] past_0",
        "ids = Cast<to = 7>(input_ids)",
        _LOGITS,
        _OUT,
    ),
    "model zoo": (
        10,
        "int64[b, c, s] input1",
        "ids = Squeeze<axes = [1]>(input1)",
        "flat = MatMul(hidden, head) output1 = Unsqueeze<axes = [1]>(flat)",
        "float[b, c, s, 320] output1",
    ),
}
BROKEN = {
    "last token": (
        14,
        "int64[b, s] input_ids",
        "ids = Identity(input_ids)",
        "begin = Neg(one) last = Slice(hidden, begin, length, one) logits = MatMul(last, head)",
        "float[b, 1, 320] logits",
    ),
    "hidden states": (
        14,
        "int64[b, s] input_ids",
        "ids = Identity(input_ids)",
        "last_hidden_state = Identity(hidden)",
        "float[b, s, 32] last_hidden_state",
    ),
    "encoder": (
        14,
        "int64[b, s] input_ids",
        "ids = Identity(input_ids)",
        "all = ReduceMean<axes = [1]>(hidden) both = Add(hidden, all) logits = MatMul(both, head)",
        _OUT,
    ),
    "unknown input": (
        14,
        "int64[b, s] input_ids, float[b, 3] pixel_values",
        "ids = Identity(input_ids)",
        _LOGITS,
        _OUT,
    ),
}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        for name, values in WEIGHTS.items():
            setattr(self, name, torch.nn.Parameter(torch.tensor(values)))

    def forward(self, ids):
        return (self.words[ids] + self.places[: ids.shape[1]]).cumsum(1).tanh() @ self.head


def losses(ids):
    ids = torch.tensor(ids)
    return torch.nn.functional.cross_entropy(Model()(ids[None])[0, :-1], ids[1:], reduction="none").detach().numpy()


def write(maker, folder, **saving):
    opset, inputs, before, after, output = (SIGNATURES | BROKEN)[maker]
    text = f'<ir_version: 7, opset_import: ["": {opset}]> model ({inputs}) => ({output}) {{ {before} {_BODY} {after} }}'
    model = onnx.parser.parse_model(text)
    weights = {**WEIGHTS, "triangle": np.tril(np.ones((64, 64), np.float32))}
    model.graph.initializer.extend(numpy_helper.from_array(values, name) for name, values in weights.items())
    folder.mkdir(exist_ok=True)
    onnx.save(model, folder / "model.onnx", **saving)
    tiny.tokenizer().save_pretrained(folder)
    if maker == "genai":
        (folder / "genai_config.json").write_text(
            json.dumps({"model": {"context_length": 64, "decoder": {"head_size": 8}}})
        )
    elif maker != "model zoo":
        (folder / "config.json").write_text(json.dumps({"n_positions": 64}))
    return folder / "model.onnx"
