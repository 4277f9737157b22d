"""model.onnx in a bare session, beside the stock export and PyTorch. Writes the docs' table.

Each contestant runs in a process of its own, which never imports onnxloss. It exits with 1 if one of ours passes its
limit, or if two contestants give different losses.
"""

import json
import math
import subprocess
import sys

import onnxloss
from benchmarks import peers
from benchmarks.tables import markdown, publish
from support import tiny

WORK = peers.WORK / "graphs"
SMOL = "HuggingFaceTB/SmolLM2-135M"
MEASURE = """
import json, sys, time
import numpy as np
path, length, labelled = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
ids = np.random.default_rng(0).integers(0, 40_000, (1, length))
labels = np.where(np.arange(length) >= length - labelled, ids, -100)
batch = {"input_ids": ids, "attention_mask": np.ones_like(ids), "labels": labels}
if path.endswith(".onnx"):
    import onnxruntime
    session = onnxruntime.InferenceSession(path)
    run = lambda: session.run(None, batch)[0]
else:
    import torch, transformers
    model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32).requires_grad_(False)
    run = lambda: model(**{name: torch.tensor(x) for name, x in batch.items()}, use_cache=False).loss
run()
turns = []
while len(turns) < 3 and sum(turns) < 10:
    started = time.perf_counter()
    loss = float(run())
    turns.append(time.perf_counter() - started)
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(json.dumps([np.median(turns), int(peak.split()[1]) / 1024, loss]))
"""


def ours(source, long):
    folder = WORK / f"{source.rpartition('/')[2]}-{'long' if long else 'default'}"
    return onnxloss.export(source, folder, long=long) / "model.onnx"


def works():
    """Each is (its title, tokens, how many of them have labels, contestants, limits in MB)."""
    wide = str(WORK / "wide-source")
    tiny.model("llama", vocab_size=151_936, max_position_embeddings=131_072).save_pretrained(wide)

    def everyone(source):
        own = {"model.onnx": ours(source, False), "model.onnx, `--long`": ours(source, True)}
        return own | {"Stock export": peers.stock_file(source), "PyTorch": source}

    yield "Wide, 2,048 tokens", 2048, 2048, (of_wide := everyone(wide)), {"model.onnx": 500}
    only_long = {name: path for name, path in of_wide.items() if "--long" in name}
    for length in (8192, 16_384, 32_768):
        yield f"Wide, {length:,} tokens", length, length, only_long, dict.fromkeys(only_long, 800)
    yield "SmolLM2-135M, 2,048 tokens", 2048, 2048, everyone(SMOL), {}
    yield "gpt2, 1,024 tokens, the last 128 with labels", 1024, 128, everyone("gpt2"), {}


def main():
    rows, is_sound = [], True
    for title, length, labelled, contestants, limits in works():
        losses = []
        for name, path in contestants.items():
            command = [sys.executable, "-c", MEASURE, *map(str, (path, length, labelled))]
            seconds, peak, loss = json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))
            losses.append(loss)
            is_sound &= peak < limits.get(name, math.inf) and math.isclose(loss, losses[0], rel_tol=1e-4)
            rows.append([title, name, f"{seconds:.2f}", f"{peak:,.0f}", f"{loss:.4f}"])
            print(rows[-1], flush=True)
    publish("graphs", markdown(["Work", "Contestant", "Seconds", "Peak MB", "Loss"], rows))
    sys.exit(0 if is_sound else 1)


if __name__ == "__main__":
    main()
