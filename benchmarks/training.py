"""One AdamW step of distilgpt2, in onnxruntime-training and in PyTorch. Writes the docs' table."""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import timing
from benchmarks.tables import markdown, publish

IDS = np.random.default_rng(0).integers(0, 50_000, (2, 128))


def ours(folder):
    from onnxloss.scoring.tensors import Tensors
    from onnxloss.training.trainer import Trainer

    trainer = Trainer(folder, threads=None)

    def step():
        trainer.compute_gradients([Tensors(IDS, np.ones_like(IDS), IDS)])
        trainer.update_weights(1e-5)

    return step


def pytorch(_):
    import torch
    import transformers

    model, ids = transformers.AutoModelForCausalLM.from_pretrained("distilgpt2"), torch.from_numpy(IDS)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)

    def step():
        optimizer.zero_grad()
        model(ids, labels=ids).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    return step


def contestant(name, folder):
    step, seconds = globals()[name](Path(folder)), []
    for _ in range(4):
        started = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - started)
    (Path(folder) / name).write_text(f"{min(seconds):.2f}")


def main():
    import onnxloss
    from onnxloss.graph.public.trainable import AdamW
    from onnxloss.store.manifest import read_manifest
    from onnxloss.training import artifacts

    with tempfile.TemporaryDirectory() as scratch:
        folder = onnxloss.export("distilgpt2", scratch, for_training=True)
        manifest, cells = read_manifest(folder), []
        artifacts.write(folder, manifest, manifest.trainable, AdamW(), accumulating=True)
        for name, label in (("ours", "onnxruntime-training"), ("pytorch", "PyTorch")):
            _, peak = timing.process([sys.executable, "-m", "benchmarks.training", name, folder])
            cells.append([label, (folder / name).read_text(), f"{peak:,.0f}"])
    publish("step", markdown(["Runtime", "Seconds a step", "Peak MB"], cells), page="training.md")


if __name__ == "__main__":
    contestant(*sys.argv[1:]) if sys.argv[1:] else main()
