"""Generation beside lm-eval's `hf` backend, and how its time grows. Writes the docs' tables."""

import functools
import random
import warnings

import transformers
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

from benchmarks import contest, timing
from benchmarks.tables import markdown, publish
from onnxloss.lm_eval import OnnxLossLM
from support import data

MODEL = "HuggingFaceTB/SmolLM2-135M"
QUESTIONS, SHOTS, NEW_TOKENS = 8, 5, 32


def prompts(same_shots):
    """ARC-Easy, with its choices listed. lm-eval draws other examples for each question, unless a task fixes them."""
    rows, draw = data.rows("arc_easy_test.jsonl", 200), random.Random(0)

    def question(row):
        return "\n".join([row["query"], *(f"- {choice}" for choice in row["choices"]), "Answer:"])

    solved = [f"{question(row)} {row['choices'][row['gold']]}\n\n" for row in rows[QUESTIONS:]]
    return [
        "".join(solved[:SHOTS] if same_shots else draw.sample(solved, SHOTS)) + question(row)
        for row in rows[:QUESTIONS]
    ]


def generate(backend, texts, count=NEW_TOKENS):
    """No text stops early."""
    settings = {"until": [], "max_gen_toks": count, "do_sample": False}
    return backend.generate_until([Instance("generate_until", {}, (text, settings), 0) for text in texts], True)


def race(ours, theirs, same_shots):
    texts = prompts(same_shots)

    def with_batch_size(size):
        theirs.batch_size_per_gpu = size
        return generate(theirs, texts)

    tried = timing.race({size: functools.partial(with_batch_size, size) for size in (2, 4, 8)}, rounds=1)
    best = min(tried, key=lambda size: tried[size].seconds)
    contestants = {"onnxloss": lambda: generate(ours, texts), "hf": lambda: with_batch_size(best)}
    own, peer = timing.race(contestants, contest.ROUNDS).values()
    same = sum(map(str.__eq__, own.answer, peer.answer))
    tokens = sum(len(ours.model.tokenizer.encode(text)) for text in texts) // len(texts)
    title = f"{'The same' if same_shots else 'Other'} examples for each, {tokens} tokens a prompt"
    return [
        title,
        f"{own.seconds:.2f}",
        f"{peer.seconds:.2f}, batch {best}",
        f"{peer.seconds / own.seconds:.2f}x",
        f"{same} of {len(texts)}",
    ]


def main():
    if data.folder() is None:
        print(f"benchmarks.generation: {data.MISSING}")
        return
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    ours, theirs = OnnxLossLM(MODEL), HFLM(MODEL, device="cpu", dtype="float32")
    for backend in (ours, theirs):
        generate(backend, ["The weights load here."], 2)
    rows = [race(ours, theirs, same_shots) for same_shots in (False, True)]
    header = [
        "Eight five-shot questions, 32 new tokens each",
        "onnxloss, seconds",
        "`hf`, seconds",
        "Against onnxloss",
        "Equal texts",
    ]
    counts = (32, 128, 512)
    seconds = [timing.timed(lambda count=count: generate(ours, ["1, 2, 3, 4, 5, 6,"], count))[0] for count in counts]
    growth = [
        ["Milliseconds for each", *(f"{1000 * own / count:.1f}" for own, count in zip(seconds, counts, strict=True))]
    ]
    publish("generation", markdown(header, rows) + "\n\n" + markdown(["New tokens of one text", *counts], growth))


if __name__ == "__main__":
    main()
