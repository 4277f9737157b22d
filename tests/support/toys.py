"""Models of a few nodes, sound or damaged, in ONNX and in PyTorch's float64. They attach in a moment."""

import json

import numpy as np
import onnx
import torch

import onnxloss
from support import tiny

_GRAPH = """<ir_version: 7, opset_import: ["": 17]> model (int64[b, s] input_ids) => (float[b, s, v] logits) {
    axis = Constant<value = int64 {1}>()  zero = Constant<value = int64 {0}>()
    embedded = Gather(table, input_ids)  sums = CumSum(embedded, axis)  bent = Tanh(sums)
    is_token = GreaterOrEqual(input_ids, zero)  ones = Cast<to = 7>(is_token)  counts = CumSum(ones, axis)
    by_position = Gather(offsets, counts)  hidden = Add(bent, by_position)
    products = MatMul(hidden, head)  logits = Add(products, bias) }"""
_WIDTH, _MOST_POSITIONS = 8, 512


class Toy(torch.nn.Module):
    """Each token sees the sum of those up to it. All have the same weights, but for their damage.

    `extra_ids` have the logit `extra_logit`. `head_noise` changes every prediction, and `late_noise` those after
    the first `sound_tokens`.
    """

    def __init__(self, context=64, extra_ids=0, extra_logit=-20.0, head_noise=0.0, late_noise=0.0, sound_tokens=16):
        super().__init__()
        generator = torch.Generator().manual_seed(0)

        def draw(*shape):
            return torch.randn(shape, generator=generator)

        def padded(weight, value=0.0):
            return torch.nn.functional.pad(weight, (0, extra_ids), value=value)

        self.context = context
        is_late = torch.arange(_MOST_POSITIONS + 1)[:, None] > sound_tokens
        weights = {
            "table": padded(draw(_WIDTH, tiny.VOCABULARY) * 0.4).T,
            "head": padded(draw(_WIDTH, tiny.VOCABULARY) * 0.5 + draw(_WIDTH, tiny.VOCABULARY) * head_noise),
            "bias": padded(torch.zeros(tiny.VOCABULARY), extra_logit),
            "offsets": draw(_MOST_POSITIONS + 1, _WIDTH) * is_late * late_noise,
        }
        for name, weight in weights.items():
            self.register_parameter(name, torch.nn.Parameter(weight.contiguous(), requires_grad=False))

    def forward(self, ids, dtype=torch.float32):
        table, head, bias, offsets = (weight.to(dtype) for weight in self.parameters())
        return (table[ids].cumsum(1).tanh() + offsets[1 : ids.shape[1] + 1]) @ head + bias

    def log_probs(self, ids):
        """[tokens - 1, vocabulary], in float64."""
        return self(torch.tensor([ids]), torch.float64)[0, :-1].log_softmax(-1).numpy()

    def losses(self, ids):
        return -self.log_probs(ids)[np.arange(len(ids) - 1), ids[1:]]

    def write(self, folder, words=None):
        graph = onnx.parser.parse_model(_GRAPH)
        for name, weight in self.named_parameters():
            graph.graph.initializer.append(onnx.numpy_helper.from_array(weight.numpy(), name))
        folder.mkdir(parents=True)
        onnx.save(graph, folder / "model.onnx")
        (folder / "config.json").write_text(json.dumps({"n_positions": self.context}))
        (words or tiny.tokenizer()).save_pretrained(folder)
        return folder / "model.onnx"

    def attached(self, folder, words=None):
        file = self.write(folder.with_name(f"{folder.name}-bare"), words)
        return onnxloss.load(onnxloss.attach(file, folder))


def windows(ids, window):
    """The `sliding` protocol's: each window's ids, and how many of its predictions the one before has scored."""
    done = 1
    for start in range(0, len(ids), window // 2):
        if done < len(ids):
            yield ids[start : start + window], done - start - 1
            done = min(start + window, len(ids))
