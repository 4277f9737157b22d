"""Score with each folder that is named, and print what the stand-in saw, as JSON by folder and by job."""

import gc
import json
import sys
import warnings

import numpy as np

import onnxloss
from onnxloss.runtime.runner import Runner
from standin import device

WORDS = ["the", "cat", "sat", "on", "mat", "and", "dog", "ran", "in", "park"]  # one token each, after a space


def text(length, random):
    return "".join(f" {word}" for word in random.choice(WORDS, length))


def jobs():
    random = np.random.default_rng(0)
    long_text = text(20_000, random)
    mixed = [text(int(length), random) for length in np.clip(random.lognormal(5, 1.2, 1500), 2, 2000)]
    context = text(300, random)
    choices = [(context, text(5, random)) for _ in range(40)]
    return {
        "long": lambda model: model.perplexity(long_text),
        "mixed": lambda model: model.score(mixed),
        "choices": lambda model: model.loglikelihood(choices),
        "ranks": lambda model: model.score([long_text], rank=True, entropy=True),
    }


def watch_batches():
    """The list gets the shape of each batch that runs."""
    shapes, run_body = [], Runner.run_body

    def watched(runner, batch):
        shapes.append(batch.input_ids.shape)
        return run_body(runner, batch)

    Runner.run_body = watched
    return shapes


def main(folders):
    seen, shapes, all_jobs = {}, watch_batches(), jobs()
    warnings.simplefilter("error", onnxloss.OnnxLossWarning)  # such as a heavy node on the CPU
    for folder in folders:
        device.reset()
        model = onnxloss.load(folder, provider="cuda")
        seen[folder] = {"load": device.counters()}
        for name, job in all_jobs.items():
            device.reset()
            shapes.clear()
            job(model)
            seen[folder][name] = {**device.counters(), "attention": device.attention_kernels(), "shapes": list(shapes)}
        del model
        gc.collect()
    print(json.dumps(seen))


if __name__ == "__main__":
    main(sys.argv[1:])
