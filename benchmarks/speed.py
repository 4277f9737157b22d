"""onnxloss beside its peers, in one run. Each job writes its section of the docs.

python -m benchmarks.speed MODEL JOB...    with the jobs: long, pairs, paragraphs, choices

PEERS=A,B races only those.
"""

import os
import sys
import warnings
from pathlib import Path

import transformers

import onnxloss
from benchmarks import contest, engines, peers
from benchmarks.contest import OURS, Contestant
from benchmarks.tables import publish
from support import data

WINDOW = 1024
ENGINES = {"CTranslate2": engines.ctranslate2, "OpenVINO": engines.openvino, "llama.cpp": engines.llama_cpp}
PEERS = {**ENGINES, "PyTorch": engines.pytorch, "Stock export": engines.stock_export}  # the last two in fp32 only


def is_chosen(peer):
    return peer in os.environ.get("PEERS", peer).split(",")


def ours(model, run, precision="fp32"):
    model.score(["The weights load here."])
    return Contestant(OURS, "defaults", run, precision)


def other_contestants(name, texts, sample, batch_sizes, precision="fp32"):
    """All who can score `texts`, which are arrays of ids, in this precision."""
    return [
        contest.at_its_best(title, peer(name, precision), texts, sample, batch_sizes, precision)
        for title, peer in (PEERS if precision == "fp32" else ENGINES).items()
        if is_chosen(title)
    ]


def target_count(texts):
    return sum(len(ids) - 1 for ids in texts)


def wikitext_windows(model, window, count):
    """The start of WikiText-2, and its ids in `count` windows that do not overlap."""
    text = (data.folder() / "wiki.test.joined.txt").read_text(encoding="utf-8")[: 10 * window * count]
    text = text[: model.tokenizer.encode(text).offsets[window * count - 1, 1]]
    return text, list(model.tokenizer.encode(text).ids.reshape(count, window))


def long(name):
    tables = []
    for precision in ("fp32", "int8"):
        model = onnxloss.load(name, precision=precision)
        text, windows = wikitext_windows(model, WINDOW, max(engines.CORES, 2))

        def run(model=model, text=text):
            return model.perplexity(text, protocol="gptq", window=WINDOW).nll

        contestants = [ours(model, run, precision), *other_contestants(name, windows, windows, [1], precision)]
        tables.append(contest.run(contestants, target_count(windows)))
        del contestants  # the next precision needs their memory
    return "\n\n".join(tables)


def pairs(name):
    files = sorted((data.folder() / "blimp").glob("*.jsonl"))
    rows = [row for file in files for row in data.rows(file, 100 // len(files))]
    assert len(rows) == 100
    sentences = [row[f"sentence_{kind}"] for row in rows for kind in ("good", "bad")]
    minicons = contest.at_its_best("minicons", [("", peers.minicons(name))], sentences, sentences[::2], [16, 50])
    return _many_texts(name, sentences, sample_step=2, batch_sizes=[16, 50], more=[minicons])


def paragraphs(name):
    lines = (data.folder() / "wiki.test.raw").read_text(encoding="utf-8").split("\n")
    return _many_texts(name, [line for line in lines if line.strip()][:48], sample_step=4, batch_sizes=[1, 4])


def _many_texts(name, texts, sample_step, batch_sizes, more=()):
    model = onnxloss.load(name)
    encoded = [model.tokenizer.encode(text).ids for text in texts]
    contestants = [
        ours(model, lambda: sum(score.nll for score in model.score(texts))),
        *other_contestants(name, encoded, encoded[::sample_step], batch_sizes),
        *more,
    ]
    return contest.run(contestants, target_count(encoded))


def choices(name):
    model = onnxloss.load(name)
    questions = data.rows("arc_easy_test.jsonl", 100)
    work = [(row["query"] + "\nAnswer:", f" {choice}") for row in questions for choice in row["choices"]]
    encode = model.tokenizer.encode
    targets = sum(len(encode(context + choice).ids) - len(encode(context).ids) for context, choice in work)
    contestants = [ours(model, lambda: -sum(result.logprob for result in model.loglikelihood(work)))]
    for backend, batch_sizes in (("hf", [4, 16, 32]), ("onnxruntime", [1])):
        candidates = [("", peers.harness(backend, name))]
        contestants.append(contest.at_its_best(f"lm-eval `{backend}`", candidates, work, work[:32], batch_sizes))
    return contest.run(contestants, targets)


JOBS = {job.__name__: job for job in (long, pairs, paragraphs, choices)}


def main(name, *chosen):
    if data.folder() is None:
        print(f"benchmarks.speed: {data.MISSING}")
        return
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    for job in chosen:
        publish(f"{job} {Path(name).name}", JOBS[job](peers.source(name)))


if __name__ == "__main__":
    main(*sys.argv[1:])
