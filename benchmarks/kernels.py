"""Our kernels beside ONNX Runtime's operators alone, and beside a bare product. Writes the docs' table."""

import functools

import numpy as np
import onnx
import onnxruntime
import transformers

import onnxloss
from benchmarks import contest, engines, peers, speed, timing
from benchmarks.tables import markdown, publish
from onnxloss.options.models import RunOptions
from onnxloss.runtime import backends
from onnxloss.runtime.runner import Runner
from onnxloss.scoring.engine import Engine
from support import data

WORK = [
    ("gpt2", 1024),
    ("HuggingFaceTB/SmolLM2-360M", 1024),
    (peers.HEADS_OF_128, 1024),
    ("HuggingFaceTB/SmolLM2-135M", 8192),
]
BARE_SHAPE, BARE_RUNS = (1024, 768, 2304), 40  # tokens, in, out


def operations(name, window):
    """Of one window: the products with weights, and the visible half of attention."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    layers = sum(
        own.numel() for key, own in model.named_parameters() if own.ndim == 2 and (".h." in key or ".layers." in key)
    )
    config = model.config
    attention = config.num_hidden_layers * config.hidden_size * window
    return 2 * (window - 1) * (layers + config.vocab_size * config.hidden_size + attention)


def bare_product():
    """A function that runs one MatMul with a packed weight, again and again, on all cores."""
    tokens, width, columns = BARE_SHAPE
    x, weight = (
        np.random.default_rng(0).normal(size=shape).astype(np.float32) for shape in ((tokens, width), (width, columns))
    )
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 18]> g (float[a, b] x) => (float[a, c] y) {y = MatMul(x, w)}'
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = engines.CORES
    session = onnxruntime.InferenceSession(model.SerializeToString(), settings)
    return lambda: sum(session.run(None, {"x": x})[0].size for _ in range(BARE_RUNS))


def measure(name, window):
    model = onnxloss.load(peers.source(name))
    without = Engine(
        Runner(model.folder, model.manifest, RunOptions(), backends.of(RunOptions()).with_lowering(own_kernels=False))
    )
    ids = np.stack(speed.wikitext_windows(model, window, max(2 * 1024 // window, 1))[1])
    batch = model.engine.task.read_tensors({"input_ids": ids}, model.manifest.model)
    contestants = {engine: functools.partial(engine.loss, batch) for engine in (model.engine, without)}
    for engine in contestants:
        engine.runner.open()
    ours, theirs, bare = timing.race({**contestants, "bare": bare_product()}, contest.ROUNDS).values()
    rate, bare_rate = (
        len(ids) * operations(peers.source(name), window) / ours.seconds,
        BARE_RUNS * 2 * np.prod(BARE_SHAPE) / bare.seconds,
    )
    title = f"{name.rpartition('/')[2]}, {len(ids)} x {window:,}"
    return [
        title,
        f"{ours.seconds:.2f}",
        f"{theirs.seconds:.2f}",
        f"{rate / 1e9:.0f}",
        f"{bare_rate / 1e9:.0f}",
        f"{rate / bare_rate:.0%}",
    ]


def main():
    if data.folder() is None:
        print(f"benchmarks.kernels: {data.MISSING}")
        return
    header = [
        "Model and tokens, fp32",
        "Seconds",
        "Without our kernels",
        "GFLOP/s",
        "A bare product's",
        "Share of that",
    ]
    publish("kernels", markdown(header, [measure(*work) for work in WORK]))


if __name__ == "__main__":
    main()
