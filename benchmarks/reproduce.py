"""Measure the published values on the whole sets, and write the docs' table.

With names as arguments, only those run, and the other rows come from the last run.
"""

import json
import math
import os
import subprocess
import sys
from pathlib import Path

import onnxloss
from benchmarks.tables import markdown, write_section
from support import data

RESULTS = Path("build/reproduce")
THREADS = int(os.environ.get("THREADS", os.cpu_count()))
SENTENCE = "here is an example of gpt2 model"


def perplexity(model, *arguments):
    command = [sys.executable, "-m", "onnxloss", "perplexity", model, *map(str, arguments)]
    return json.loads(subprocess.check_output([*command, "--json", "--threads", str(THREADS)]))


def sliding():
    result = perplexity("gpt2", data.folder() / "wiki.test.joined.txt")
    return [("WikiText-2, `sliding`, window 1,024, stride 512", "PyTorch", 25.1705, result["perplexity"])]


def hf():
    result = perplexity("gpt2", data.folder() / "wiki.test.joined.txt", "--protocol", "hf", "--stride", 1024)
    return [("WikiText-2, `hf`, stride 1,024", "transformers issue 13761", 29.94, result["perplexity"])]


def lm_eval():
    file = data.folder() / "wiki.test.documents.jsonl"
    result = perplexity("gpt2", file, "--field", "page", "--protocol", "lm-eval", "--wikitext")
    return [
        ("WikiText-2, `lm-eval`, word perplexity", "transformers issue 13761", 37.37, result["word_perplexity"]),
        ("The same, bits per byte", "PyTorch", 0.97688, result["bits_per_byte"]),
    ]


def llama_cpp():
    arguments = ("--protocol", "llama.cpp", "--window", 1024, "--max-windows", 8)
    result = perplexity("gpt2", data.folder() / "wiki.test.raw", *arguments)
    return [
        ("WikiText-2, `llama.cpp`, first 8 chunks of 1,024", "llama-perplexity", 26.5711, result["perplexity"]),
        ("The same, standard error", "llama-perplexity", 1.2217, result["perplexity_stderr"]),
    ]


def lambada():
    parts = [row["text"].rpartition(" ") for row in data.rows("lambada_test.jsonl")]
    results = onnxloss.load("gpt2", threads=THREADS).loglikelihood([(a, b + c) for a, b, c in parts], progress=True)
    mean = -sum(result.logprob for result in results) / len(results)
    return [
        ("LAMBADA, perplexity", "lm-eval issue 2159", 40.0554, math.exp(mean)),
        ("LAMBADA, accuracy", "lm-eval issue 2159", 0.3256, sum(r.is_greedy for r in results) / len(results)),
    ]


def sentences():
    texts = ["lorem ipsum", "Happy Birthday!", "Bienvenue"]
    mean = onnxloss.load("gpt2").perplexity(texts, protocol="evaluate", bos=False).perplexity
    keys = onnxloss.load("distilgpt2").score([f"The keys to the cabinet {v} on the table." for v in ("are", "is")])
    losses = {
        "gpt2": 5.35063,
        "distilgpt2": 5.67944,
        "HuggingFaceTB/SmolLM2-135M": 5.03515,
        "EleutherAI/pythia-70m": 4.7118,
    }
    return [
        ("Three short texts, `evaluate` without BOS", "evaluate's doctest", 647, mean),
        (
            'distilgpt2, summed loss of "The keys to the cabinet are on the table."',
            "minicons README",
            39.8797,
            keys[0].nll,
        ),
        ('The same with "is"', "minicons README", 42.7585, keys[1].nll),
        *(
            (f'{name}, loss of "{SENTENCE}"', "PyTorch", loss, onnxloss.load(name).perplexity(SENTENCE).loss)
            for name, loss in losses.items()
        ),
    ]


JOBS = {job.__name__: job for job in (sliding, hf, lm_eval, llama_cpp, lambada, sentences)}


def agrees(published, ours):
    """To the digits that were published, or to one part in ten thousand."""
    last_digit = 10.0 ** -len(str(published).partition(".")[2])
    return abs(ours - published) <= max(last_digit / 2, 1e-4 * published)


def main():
    RESULTS.mkdir(parents=True, exist_ok=True)
    for name in sys.argv[1:] or JOBS:
        if name != "sentences" and data.folder() is None:
            print(f"{name}: {data.MISSING}")
            continue
        (RESULTS / f"{name}.json").write_text(json.dumps(JOBS[name]()))
    done = [RESULTS / f"{name}.json" for name in JOBS if (RESULTS / f"{name}.json").exists()]
    rows = [row for path in done for row in json.loads(path.read_text())]
    cells = [[work, source, published, f"{ours:.6g}"] for work, source, published, ours in rows]
    print(table := markdown(["Work (gpt2 unless named)", "Source", "Published", "onnxloss"], cells))
    if len(done) == len(JOBS):
        write_section("protocols.md", "reproduce", table)
    sys.exit(0 if all(agrees(*row[2:]) for row in rows) else 1)


if __name__ == "__main__":
    main()
