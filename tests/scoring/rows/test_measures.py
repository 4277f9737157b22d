"""Each row's measures against their definitions, in PyTorch and float64."""

import json
import math

import numpy as np
import pytest
import torch

import onnxloss
from onnxloss import OnnxLossError
from support import chats, corpora, truth

ALL = ["min-k", "min-k++", "fast-detect", "ifd", "bits-per-byte"]
ROWS = [
    {"prompt": prompt, "text": f" {text}"}
    for prompt, text in zip(corpora.texts(10), corpora.texts(20)[10:], strict=True)
]


def by_definition(model, ids, stretches, opening, byte_count, share=0.2):
    """`stretches` are the start and the stop of each run of targets."""
    targets = [index for start, stop in stretches for index in range(start, stop)]
    log_probs = truth.logits(model, ids).log_softmax(-1)[np.array(targets) - 1]
    own = log_probs.gather(-1, torch.tensor(ids)[targets, None])[:, 0]
    entropy, variance = truth.entropy_and_variance(log_probs)
    count = max(int(len(own) * share), 1)
    alone = sum(truth.losses(model, [opening, *ids[start:stop]]).sum() for start, stop in stretches)
    figures = {
        "min_k": own.sort().values[:count].mean(),
        "min_k_pp": ((own + entropy) / variance.sqrt()).sort().values[:count].mean(),
        "fast_detect": (own + entropy).sum() / variance.sum().sqrt(),
        "ifd": -own.sum() / alone,
        "bits_per_byte": -own.sum() / math.log(2) / byte_count,
    }
    return {name: float(figure) for name, figure in figures.items()}


def of_pair(made, row, **keywords):
    prompt, ids = made.words(row["prompt"]).input_ids, made.words(row["prompt"] + row["text"]).input_ids
    return by_definition(made.torch, ids, [(len(prompt), len(ids))], 1, len(row["text"].encode()), **keywords)


def assert_measures(found, wanted):
    assert {name: found[name] for name in wanted} == pytest.approx(wanted, abs=2e-5)


@pytest.mark.parametrize("name", ["gpt2", "mistral"])
def test_after_a_context_as_text_and_as_ids(name, request):
    made = request.getfixturevalue(name)
    as_ids = []
    for row in ROWS:
        count, ids = len(made.words(row["prompt"]).input_ids), made.words(row["prompt"] + row["text"]).input_ids
        as_ids.append({"input_ids": ids, "labels": [-100] * count + ids[count:]})
    of_texts = onnxloss.score(made.model, ROWS, context_field="prompt", measure=ALL).results
    of_ids = made.model.score(as_ids, ids=True, measure=",".join(ALL), min_k_share=0.5)
    for row, of_text, score in zip(ROWS, of_texts, of_ids, strict=True):
        assert_measures(of_text, of_pair(made, row))
        assert_measures(vars(score), of_pair(made, row, share=0.5))


def test_each_turn_of_a_conversation_stands_alone_for_ifd(chat):
    contents = ["the cat", "sat on the mat", "and then", "the dog ran"]
    messages = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, contents, strict=True)]
    (score,) = chat.model.score(messages, chat=True, measure=ALL, arrays=True)
    ids, mask = chats.ids_and_mask(chat.words, messages)
    stretches = np.flatnonzero(np.diff(mask, prepend=0, append=0)).reshape(-1, 2)
    text = "".join(chat.words.decode(ids[start:stop], skip_special_tokens=True) for start, stop in stretches)
    assert len(stretches) == 2
    assert_measures(vars(score), by_definition(chat.torch, ids, stretches, 1, len(text.encode())))


@pytest.mark.parametrize(
    ("field", "flags"), [("min_k_pp", ["--keep-highest"]), ("ifd", []), ("nll", ["--keep-highest"])]
)
def test_keep_by(gpt2, tmp_path, cli, field, flags):
    path = tmp_path / "rows.jsonl"
    path.write_text("\n".join(map(json.dumps, ROWS)))
    figures = [of_pair(gpt2, row) for row in ROWS]
    for own, row in zip(figures, ROWS, strict=True):
        own["nll"] = own["bits_per_byte"] * math.log(2) * len(row["text"])
    order = sorted(range(10), key=lambda index: figures[index][field], reverse=bool(flags))
    command = ["score", gpt2.folder, path, "--context-field", "prompt", "--keep-by", field.replace("_pp", "++"), *flags]
    found = cli(*command, "--keep-fraction", 0.3, "--json").json()
    assert [row["text"] for row in found["results"]] == [ROWS[index]["text"] for index in sorted(order[:3])]
    assert found["last_kept"] == pytest.approx(figures[order[2]][field], abs=1e-4)
    between = (figures[order[1]][field] + figures[order[2]][field]) / 2
    bounded = cli(*command, "--keep-fraction", 0.3, "--keep-below" if flags else "--keep-above", between).rows()
    assert [row["text"] for row in bounded] == [ROWS[index]["text"] for index in sorted(order[2:5])]


def test_a_row_with_nothing_to_score_has_none(gpt2):
    empty, _ = gpt2.model.score(["", "the cat"], measure=["min-k++", "bits-per-byte"], top_k=2, arrays=True)
    assert (empty.min_k_pp, empty.bits_per_byte, empty.arrays["top_ids"].shape) == (None, None, (0, 2))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"measure": "zlib"}, "Choose one of: min-k, min-k\\+\\+"),
        ({"measure": "ifd"}, "Name the prompt"),
        ({"keep_by": "ifd", "keep_fraction": 0.5}, "Name the prompt"),
        ({"keep_by": "text", "keep_fraction": 0.5}, "Unknown --keep-by"),
        ({"keep_by": "min_k"}, "Pass --keep-fraction"),
        ({"min_k_share": 0.5}, "Name one of them"),
        ({"measure": "min-k", "rows": "token"}, "whole row"),
    ],
    ids=str,
)
def test_refusals(gpt2, keywords, message):
    with pytest.raises(OnnxLossError, match=message):
        onnxloss.score(gpt2.model, ROWS, **keywords)
