"""Time and peak memory of `score` on files of awkward shapes, with a tiny model. Writes the docs' table."""

import sys

import numpy as np
import pyarrow
import pyarrow.parquet

import onnxloss
from benchmarks import peers, timing
from benchmarks.tables import markdown, publish
from support import corpora, tiny

WORK = peers.WORK / "files"


def write_heavy_parquet(row_count, group_size):
    random, path = np.random.default_rng(0), WORK / f"{row_count}.parquet"
    texts = [f"the cat {number}" for number in range(row_count)]
    table = pyarrow.table({"text": texts, "image": [random.bytes(100_000) for _ in texts]})
    pyarrow.parquet.write_table(table, path, row_group_size=group_size)
    return path


def inputs():
    """Each is (what it is, the file, the output's name, more flags)."""
    (short := WORK / "short.txt").write_text("the cat sat")
    yield "One short line, for scale", short, "out.jsonl", []
    for row_count, group_size in ((500, 100), (5000, 100), (5000, 5000), (15_000, 15_000)):
        title = f"Parquet, {row_count:,} rows of 100 KB, in groups of {group_size:,}"
        yield title, write_heavy_parquet(row_count, group_size), "out.parquet", []
    (line := WORK / "line.txt").write_text(" ".join(corpora.texts(20_000))[:1_000_000])
    yield "One line of 1,000,000 characters, `--per-token --per-word`", line, "out.jsonl", ["--per-token", "--per-word"]
    for row_count in (30_000, 300_000):
        rows = corpora.write_rows(WORK / "rows.jsonl", ({"text": f"cat {number}"} for number in range(row_count)))
        yield f"{row_count:,} short rows, `--keep-fraction 0.5`", rows, "out.jsonl", ["--keep-fraction", "0.5"]
    for column_count in (20_000, 200_000):
        names = ",".join(f"column{number}" for number in range(column_count))
        (wide := WORK / "wide.csv").write_text(f"text,{names}\nthe cat{',' * column_count}\n")
        yield f"CSV, {column_count:,} columns", wide, "out.jsonl", []


def main():
    WORK.mkdir(parents=True, exist_ok=True)
    model = onnxloss.export(tiny.model("gpt2"), WORK / "model", tokenizer=tiny.tokenizer())
    onnxloss.load(model)  # fills the cache
    cells = []
    for title, path, name, flags in inputs():
        command = [sys.executable, "-m", "onnxloss", "score", model, path, "-o", WORK / name, "--overwrite", *flags]
        seconds, peak = timing.process(command)
        cells.append([title, f"{(WORK / name).stat().st_size / 2**20:,.0f}", f"{seconds:.1f}", f"{peak:,.0f}"])
        print(cells[-1], flush=True)
    table = markdown(["Input", "Output MB", "Seconds", "Peak MB"], cells)
    publish("files", table)


if __name__ == "__main__":
    main()
