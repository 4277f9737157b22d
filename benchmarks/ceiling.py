"""How long float32 work would take if all of it ran at ONNX Runtime's best rate for a product."""

import numpy as np
import onnx
import onnxruntime
import transformers

from benchmarks import timing

_ROWS, _INNER, _COLUMNS = 1024, 768, 3072


def describe(name, windows, seconds):
    """`seconds` is what onnxloss took for these arrays of ids."""
    rate = sgemm_rate()
    least = needed_flops(name, windows) / rate
    return (
        f"One large product runs at {rate / 1e9:.0f} GFLOP/s. At that rate the products that this work needs would "
        f"take {least:.2f} s, which is {least / seconds:.0%} of our time."
    )


def sgemm_rate(repeats=20):
    """FLOPs a second, with a packed weight."""
    signature = f"(float[{_ROWS}, {_INNER}] x) => (float[{_ROWS}, {_COLUMNS}] y)"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 18]> g {signature} {{ y = MatMul(x, w) }}')
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((_INNER, _COLUMNS), np.float32), "w"))
    session, x = onnxruntime.InferenceSession(model.SerializeToString()), np.ones((_ROWS, _INNER), np.float32)
    turns = timing.race({"product": lambda: session.run(None, {"x": x})}, repeats)["product"]
    return 2 * _ROWS * _INNER * _COLUMNS / turns.seconds


def needed_flops(name, windows):
    """Those of the weights, the output projection and the visible half of attention."""
    config = transformers.AutoConfig.from_pretrained(name)
    width, layers, heads = config.hidden_size, config.num_hidden_layers, config.num_attention_heads
    keys_and_values = 2 * width * width * getattr(config, "num_key_value_heads", heads) // heads
    mlp = 3 * width * config.intermediate_size if hasattr(config, "intermediate_size") else 8 * width * width
    weights = layers * (2 * width * width + keys_and_values + mlp) + width * config.vocab_size
    return sum(2 * fed * weights + 2 * layers * width * fed**2 for fed in (len(ids) - 1 for ids in windows))
