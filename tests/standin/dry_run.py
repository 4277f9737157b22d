"""Score with each folder that is named, and print what the stand-in saw, as JSON by its name and by job."""

import gc
import json
import sys
import warnings
from pathlib import Path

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
    context = text(100, random)
    choices = [(context, text(5, random)) for _ in range(30)]
    return {
        "long": lambda model: model.perplexity(long_text),
        "mixed": lambda model: model.score(mixed),
        "choices": lambda model: model.loglikelihood(choices),
        "ranks": lambda model: model.score([long_text], rank=True, entropy=True),
    }


def jobs_of_other_tasks():
    random = np.random.default_rng(0)
    texts = [text(int(length), random) for length in random.integers(1, 150, 200)]
    sources = [source for source in texts[:20] for _ in range(10)]
    return {
        "masked": {"texts": lambda model: model.score([text(400, random), *texts[:30]], rank=True)},
        "seq2seq": {"texts": lambda model: model.score(texts, contexts=sources, rank=True)},
        "classification": {"texts": lambda model: model.score(texts)},
        "token-classification": {"texts": lambda model: model.score(texts)},
    }


def watch_batches():
    """The list gets each batch that runs."""
    batches, run_bodies = [], Runner.run_bodies

    def watched(runner, wave):
        batches.extend(wave)
        return run_bodies(runner, wave)

    Runner.run_bodies = watched
    return batches


def load(folder):
    """The stand-in fails its proof, since it computes nothing."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "CUDA does not give this model's right answers")
        return onnxloss.load(folder, provider="cuda", allow="provider-mismatch")


def main(folders):
    seen, batches, all_jobs = {}, watch_batches(), {"causal": jobs(), **jobs_of_other_tasks()}
    warnings.simplefilter("error", onnxloss.OnnxLossWarning)  # such as a heavy node on the CPU
    for folder in map(Path, folders):
        load(folder)  # so that the verdict is cached, and its proof is not counted
        gc.collect()
        device.reset()
        model = load(folder)
        found = seen[folder.name] = {"load": device.counters()}
        for name, job in all_jobs[model.task].items():
            device.reset()
            batches.clear()
            job(model)
            found[name] = {
                **device.counters(),
                "attention": device.attention_kernels(),
                "shapes": [batch.input_ids.shape for batch in batches],
                "targets": sum(len(batch.target_ids) for batch in batches),
                "padding": sum(int((batch.input_ids == 0).sum()) for batch in batches),
            }
        del model
        gc.collect()
    print(json.dumps(seen))


if __name__ == "__main__":
    main(sys.argv[1:])
