"""A random model of GPT-2's size on a GPU: the tuned path beside model.onnx in a bare session. No download."""

import sys
import tempfile

import numpy as np
import transformers

import onnxloss
from benchmarks import timing
from benchmarks.tables import markdown
from onnxloss.runtime import bare
from onnxloss.runtime.providers import RunOptions
from onnxloss.runtime.session import Session


def main(provider="cuda", rows="16"):
    run = RunOptions(provider)
    run.ensure_usable()
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config()).eval()
    ids = np.random.default_rng(0).integers(0, 50_000, (int(rows), 1024))
    ones = np.ones_like(ids)
    with tempfile.TemporaryDirectory() as scratch:
        contestants = {}
        for precision in ("fp32", "fp16"):
            folder = onnxloss.export(model, f"{scratch}/{precision}", precision=precision, provider=provider)
            tuned, session = onnxloss.load(folder, provider), Session(folder / "model.onnx", run)
            contestants[f"tuned, {precision}"] = lambda tuned=tuned: tuned.loss(ids).loss
            contestants[f"model.onnx, {precision}"] = lambda session=session: np.mean(
                [
                    bare.run(session, ids[n : n + 4], ones[n : n + 4], ids[n : n + 4])["loss"]
                    for n in range(0, len(ids), 4)
                ]
            )
        seconds, losses = timing.race(contestants, rounds=3)
    print(
        markdown(
            ["Contestant", "Tokens a second", "Loss"],
            [[n, f"{ids.size / s:,.0f}", f"{losses[n]:.5f}"] for n, s in seconds.items()],
        )
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
