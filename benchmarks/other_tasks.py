"""A masked and an encoder-decoder model against batched PyTorch, from text to summed losses, and what int8 changes.

PyTorch gets its texts sorted by length, and the best of several batch sizes. Arguments: `masked`, `seq2seq`, or none.
"""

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

ROUNDS = 3
MASKED_MODEL, SEQ2SEQ_MODEL = "google-bert/bert-base-uncased", "google-t5/t5-small"
SOURCES, CANDIDATES = 10, 10


def in_batches(items, size, length, score):
    """Each item's loss, in the items' own order."""
    order = sorted(range(len(items)), key=lambda index: length(items[index]))
    losses = np.zeros(len(items))
    for start in range(0, len(order), size):
        own = order[start : start + size]
        losses[own] = score([items[index] for index in own])
    return losses


@torch.inference_mode()
def masked_in_pytorch(model, tokenizer, sentences, size):
    all_ids = tokenizer(sentences).input_ids
    copies = [(number, ids, column) for number, ids in enumerate(all_ids) for column in range(1, len(ids) - 1)]

    def score(own):
        batch = tokenizer.pad({"input_ids": [ids for _, ids, _ in own]}, return_tensors="pt")
        masked = (torch.arange(len(own)), torch.tensor([column for *_, column in own]))
        targets = batch.input_ids[masked]
        batch.input_ids[masked] = tokenizer.mask_token_id
        return torch.nn.functional.cross_entropy(model(**batch).logits[masked], targets, reduction="none")

    losses = in_batches(copies, size, lambda copy: len(copy[1]), score)
    return np.bincount([number for number, *_ in copies], losses)


@torch.inference_mode()
def seq2seq_in_pytorch(model, tokenizer, pairs, size, encodes_once=False):
    def score(own):
        sources, targets = zip(*own, strict=True)
        distinct = list(dict.fromkeys(sources))
        labels = tokenizer(text_target=targets, padding=True, return_tensors="pt").input_ids
        labels[labels == tokenizer.pad_token_id] = -100
        batch = dict(tokenizer(distinct if encodes_once else sources, padding=True, return_tensors="pt"))
        if encodes_once:
            rows = [distinct.index(source) for source in sources]
            encoded = model.get_encoder()(**batch).last_hidden_state
            batch = {"encoder_outputs": (encoded[rows],), "attention_mask": batch["attention_mask"][rows]}
        decoder_ids = model.prepare_decoder_input_ids_from_labels(labels)
        logits = model(**batch, decoder_input_ids=decoder_ids, use_cache=False).logits
        losses = torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
        return losses.view_as(labels).sum(1)

    return in_batches(pairs, size, lambda pair: (len(pair[0]), pair[0]), score)


def race(work, name, score, peers, sizes, group):
    """`peers` take a batch size. `group` texts in a row compete with one another."""
    models = {f"onnxloss, {own}": onnxloss.load(name, precision=own).open() for own in ("fp32", "int8")}
    contestants = {title: functools.partial(score, model) for title, model in models.items()}
    for title, peer in peers.items():
        best = min(sizes, key=lambda size: timing.timed(functools.partial(peer, size))[0])
        contestants[f"{title}, batches of {best}"] = functools.partial(peer, best)
    results = timing.race(contestants, ROUNDS)
    plain = list(results.values())[len(models)]
    rows = []
    for title, result in results.items():
        found, expected = np.reshape(result.answer, (-1, group)), plain.answer.reshape(-1, group)
        same_best = (found.argmin(axis=1) == expected.argmin(axis=1)).mean()
        change = f"{found.sum() / expected.sum() - 1:+z.2%}"
        figures = [f"{result.seconds:.2f}", f"{plain.seconds / result.seconds:.2f}x", change]
        rows.append([work, title, *figures, f"{np.abs(found - expected).max():.1e}", f"{same_best:.0%}"])
    return rows


def masked():
    pairs = data.rows("blimp/adjunct_island.jsonl")[:100]
    sentences = [pair[field] for pair in pairs for field in ("sentence_good", "sentence_bad")]
    model = transformers.AutoModelForMaskedLM.from_pretrained(MASKED_MODEL)
    peer = functools.partial(
        masked_in_pytorch, model, transformers.AutoTokenizer.from_pretrained(MASKED_MODEL), sentences
    )

    def score(loaded):
        return [result.nll for result in loaded.score(sentences)]

    return race("200 BLiMP sentences", MASKED_MODEL, score, {"PyTorch": peer}, (32, 128, 512), group=2)


def seq2seq():
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(SEQ2SEQ_MODEL)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SEQ2SEQ_MODEL)
    paragraphs = [
        line.strip() for line in (data.folder() / "wiki.test.raw").read_text().splitlines() if 500 < len(line) < 900
    ]
    sentences = [re.match(r".*? \.", paragraph)[0] for paragraph in paragraphs[:SOURCES]]
    to_translate = [f"translate English to German: {sentence}" for sentence in sentences]
    to_summarise = [f"summarize: {paragraph}" for paragraph in paragraphs[:SOURCES]]

    def generated(sources, **settings):
        torch.manual_seed(0)
        batch = tokenizer(sources, padding=True, return_tensors="pt")
        ids = model.generate(**batch, num_return_sequences=CANDIDATES, **settings)
        texts = tokenizer.batch_decode(ids, skip_special_tokens=True)
        return [(sources[number // CANDIDATES], text) for number, text in enumerate(texts)]

    works = {
        "Translations from beam search": generated(to_translate, num_beams=CANDIDATES, max_new_tokens=80),
        "Sampled translations": generated(to_translate, do_sample=True, max_new_tokens=80),
        "Sampled summaries": generated(to_summarise, do_sample=True, max_new_tokens=30),
    }
    rows = []
    for work, pairs in works.items():
        sources, targets = zip(*pairs, strict=True)
        plain = functools.partial(seq2seq_in_pytorch, model, tokenizer, pairs)
        peers = {"PyTorch": plain, "PyTorch, each source encoded once": functools.partial(plain, encodes_once=True)}

        def score(loaded, sources=sources, targets=targets):
            return [result.nll for result in loaded.score(targets, contexts=sources)]

        rows += race(work, SEQ2SEQ_MODEL, score, peers, (10, 40), group=CANDIDATES)
    return rows


def main():
    if data.folder() is None:
        sys.exit(data.MISSING)
    header = ["Work", "Contestant", "Seconds", "Speed", "Summed loss", "Worst text's error", "Same best"]
    for job in (masked, seq2seq):
        if job.__name__ in (sys.argv[1:] or [job.__name__]):
            publish(job.__name__, markdown(header, job()))


if __name__ == "__main__":
    main()
