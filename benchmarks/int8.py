"""What int8 costs on WikiText-2, and how far batching moves its scores. WINDOWS=N takes only the first N.

python -m benchmarks.int8 [MODEL...]    The other models keep their rows in the docs.
"""

import os
import sys

import numpy as np

import onnxloss
from benchmarks.tables import markdown, read_rows, write_section
from support import data

MODELS = ("gpt2", "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-360M", "EleutherAI/pythia-70m")


def measure(name, text, windows):
    int8 = onnxloss.load(name, precision="int8")
    result = onnxloss.compare(name, int8, text, window=1024, stride=1024, max_windows=windows, progress=True)
    texts = [line for line in text.split("\n") if 80 < len(line) < 600][:16]
    moves = np.abs(
        [int8.score([one])[0].loss - score.loss for one, score in zip(texts, int8.score(texts), strict=True)]
    )
    change = f"{result.perplexity_ratio - 1:+.2%} ± {result.perplexity_ratio_stderr:.2%}"
    return [name, f"{result.tokens:,}", change, f"{result.kl_mean:.4f}", f"{moves.mean():.4f}, {moves.max():.4f}"]


def main(*names):
    if data.folder() is None:
        print(f"benchmarks.int8: {data.MISSING}")
        return
    text = (data.folder() / "wiki.test.joined.txt").read_text(encoding="utf-8")
    windows = int(os.environ.get("WINDOWS", 0)) or None
    header = [
        "Model",
        "Tokens",
        "Perplexity against fp32",
        "Mean KL",
        "A row's loss, alone against batched: mean, most",
    ]
    for name in names or MODELS:
        measured = measure(name, text, windows)  # first, since another run may write its own row meanwhile
        rows = {row[0]: row for row in [*read_rows("int8.md", "int8"), measured]}
        print(table := markdown(header, rows.values()), flush=True)
        write_section("int8.md", "int8", table)


if __name__ == "__main__":
    main(*sys.argv[1:])
