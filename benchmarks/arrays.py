"""What each token's likeliest ids cost in time and on disk. Writes the docs' tables."""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow.parquet

import onnxloss
from benchmarks import contest, speed, timing
from benchmarks.tables import markdown, publish
from support import data

MODEL, LENGTH = "HuggingFaceTB/SmolLM2-135M", 512


def main():
    if data.folder() is None:
        print(f"benchmarks.arrays: {data.MISSING}")
        return
    model = onnxloss.load(MODEL)
    ids = np.stack(speed.wikitext_windows(model, LENGTH, 16)[1])
    timed = ids[:4]
    work = {
        "`.loss`": lambda: model.loss(timed),
        "`.logprobs(top_k=100)`": lambda: model.logprobs(timed, top_k=100),
        "`.score(ids=True, arrays=True, top_k=100)`": lambda: model.score(timed, ids=True, arrays=True, top_k=100),
        '`.score(ids=True, measure="min-k++")`': lambda: model.score(timed, ids=True, measure="min-k++"),
    }
    timing.race(work, rounds=1)  # the first turn pays for taking memory
    raced = timing.race(work, contest.ROUNDS)
    times = [
        [name, f"{own.seconds:.2f}", f"{own.seconds / raced['`.loss`'].seconds:.2f}x"] for name, own in raced.items()
    ]

    sizes = []
    with tempfile.TemporaryDirectory() as scratch:
        pyarrow.parquet.write_table(pyarrow.table({"input_ids": list(ids)}), source := Path(scratch, "ids.parquet"))
        for title, arrays in (("With `--arrays`", True), ("As a list of objects", False)):
            output = Path(scratch, f"{arrays}.parquet")
            onnxloss.score(model, source, output, ids=True, top_k=20, arrays=arrays)
            sizes.append([title, f"{output.stat().st_size / ids.size:.0f}"])
    tables = [
        markdown([f"{timed.size:,} tokens", "Seconds", "Against the loss"], times),
        markdown([f"The whole Parquet file of `--ids --top-k 20`, {ids.size:,} tokens", "Bytes a token"], sizes),
    ]
    publish("arrays", "\n\n".join(tables))


if __name__ == "__main__":
    main()
