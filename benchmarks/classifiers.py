"""A classifier against batched PyTorch, from text to probabilities, and what int8 changes."""

import functools
import re
import sys

import numpy as np
import torch
import transformers

import onnxloss
from benchmarks import timing
from benchmarks.tables import markdown, publish
from support import data

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SENTENCES, ROUNDS, BATCH_SIZES = 1000, 3, (16, 32, 64)


def sentences():
    found = re.findall(r"(?<=\. )[A-Z][^.\n]+ \.", data.wikitext())
    return [sentence for sentence in found if 4 <= len(sentence.split()) <= 30][:SENTENCES]


@torch.inference_mode()
def in_pytorch(model, tokenizer, texts, size, is_sorted):
    all_ids = tokenizer(texts).input_ids
    order = np.argsort(list(map(len, all_ids))) if is_sorted else np.arange(len(texts))
    probabilities = np.zeros((len(texts), model.config.num_labels))
    for own in np.split(order, range(size, len(order), size)):
        batch = tokenizer.pad({"input_ids": [all_ids[index] for index in own]}, return_tensors="pt")
        probabilities[own] = model(**batch).logits.double().softmax(-1)
    return probabilities


def in_onnxloss(model, texts):
    return np.array([list(result.probabilities.values()) for result in model.score(texts)])


def main():
    if data.folder() is None:
        sys.exit(data.MISSING)
    texts, tokenizer = sentences(), transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL)
    peer = functools.partial(in_pytorch, model, tokenizer, texts)
    best = min(BATCH_SIZES, key=lambda size: timing.timed(lambda: peer(size, is_sorted=True))[0])
    contestants = {
        f"onnxloss, {own}": functools.partial(in_onnxloss, onnxloss.load(MODEL, precision=own).open(), texts)
        for own in ("fp32", "int8")
    }
    contestants[f"PyTorch, sorted by length, batches of {best}"] = functools.partial(peer, best, is_sorted=True)
    contestants[f"PyTorch, in their own order, batches of {best}"] = functools.partial(peer, best, is_sorted=False)
    results = timing.race(contestants, ROUNDS)
    plain, rows = list(results.values())[2], []
    for title, result in results.items():
        kl = (plain.answer * np.log(plain.answer / result.answer)).sum(axis=1).mean()
        changed = (result.answer.argmax(axis=1) != plain.answer.argmax(axis=1)).mean()
        figures = [f"{np.abs(result.answer - plain.answer).max():.0e}", f"{kl:z.5f}", f"{changed:.1%}"]
        rows.append([title, f"{result.seconds:.2f}", f"{plain.seconds / result.seconds:.2f}x", *figures])
    header = ["Contestant", "Seconds", "Speed", "Worst probability's error", "Mean KL", "Predictions changed"]
    publish("classifier", markdown(header, rows), "classifiers.md")


if __name__ == "__main__":
    main()
