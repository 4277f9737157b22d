"""Measure the published values on the whole sets, and write the docs' table.

With names as arguments, only those run, and the table keeps its other rows.
"""

import json
import math
import os
import subprocess
import sys

import onnxloss
from benchmarks.tables import markdown, read_rows, write_section
from support import data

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


def masked_sentences():
    uncased, cased = (onnxloss.load(f"google-bert/bert-base-{kind}") for kind in ("uncased", "cased"))
    keys, traveler = "The keys to the cabinet are on the table.", "The traveler lost the souvenir."
    minicons = "minicons README"
    return [
        (f'bert-base-uncased, `nll` of "{keys}"', minicons, 13.962686, uncased.score(keys)[0].nll),
        (f'bert-base-uncased, `nll` of "{traveler}"', minicons, 18.014726, uncased.score(traveler)[0].nll),
        ("The same with `--masking word`", minicons, 32.779836, uncased.score(traveler, masking="word")[0].nll),
        (
            'bert-base-cased, `nll` of "Hello world!"',
            "mlm-scoring README",
            12.411025,
            cased.score("Hello world!")[0].nll,
        ),
    ]


def blimp():
    model = onnxloss.load("google-bert/bert-base-cased", threads=THREADS)
    pairs = [(row["sentence_good"], row["sentence_bad"]) for row in data.rows("blimp/adjunct_island.jsonl")]
    rows = []
    for masking, published in (("token", 0.881), ("word", 0.869)):
        results = model.choose(pairs, masking=masking, progress=True)
        accuracy = sum(good < bad for good, bad in (result.choice_nll for result in results)) / len(pairs)
        work = f"bert-base-cased, accuracy on BLiMP's adjunct_island, `--masking {masking}`"
        rows.append((work, "Kauf and Ivanova's notebook", published, accuracy))
    return rows


def seq2seq_sentences():
    sources = ["translate English to German: The house is wonderful.", "The <extra_id_0> walks in <extra_id_1> park"]
    targets = ["Das Haus ist wunderbar.", "<extra_id_0> cute dog <extra_id_1> the <extra_id_2>"]
    translated, filled = onnxloss.load("google-t5/t5-small").score(targets, contexts=sources)
    return [
        (f't5-small, loss of "{targets[0]}" as a translation', "transformers' T5 page", 0.2542, translated.loss),
        (f"t5-small, loss of `{targets[1]}`", "transformers' T5 page", 3.7837, filled.loss),
    ]


JOBS = {
    job.__name__: job
    for job in (sliding, hf, lm_eval, llama_cpp, lambada, sentences, masked_sentences, blimp, seq2seq_sentences)
}


def agrees(published, ours):
    """To the digits that were published, or to one part in ten thousand. Below 1, that is 0.0001."""
    last_digit = 10.0 ** -len(str(published).partition(".")[2])
    return abs(ours - published) <= max(last_digit / 2, 1e-4 * max(published, 1))


def main():
    rows = []
    for name in sys.argv[1:] or JOBS:
        if not name.endswith("sentences") and data.folder() is None:
            print(f"{name}: {data.MISSING}")
        else:
            rows += JOBS[name]()
    cells = {row[0]: row for row in read_rows("protocols.md", "reproduce")}
    cells |= {work: [work, source, published, f"{ours:.6g}"] for work, source, published, ours in rows}
    print(table := markdown(["Work (gpt2 unless named)", "Source", "Published", "onnxloss"], cells.values()))
    write_section("protocols.md", "reproduce", table)
    sys.exit(0 if all(agrees(*row[2:]) for row in rows) else 1)


if __name__ == "__main__":
    main()
