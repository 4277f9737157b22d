"""/score, against PyTorch."""

import numpy as np
import pytest
import torch

from support import truth

TEXTS = ["the cat sat on the mat", "the cat ran", "", "it was raining " * 40]


def test_texts_in_windows(server, chat):
    results = server.post("/score", texts=TEXTS, window=100, stride=99)["results"]
    for text, result in zip(TEXTS, results, strict=True):
        ids = chat.words(text).input_ids
        windows = [[ids[0], *ids[start + 1 : start + 100]] for start in range(0, len(ids) - 1, 99)]
        expected = sum(truth.losses(chat.torch, own).sum() for own in windows) if text else None
        assert result["nll"] == pytest.approx(expected, abs=1e-3)


def test_continuations_with_details_and_arrays(server, chat):
    ids, count = chat.words("the dog ran in").input_ids, len(chat.words("the dog").input_ids)
    expected = truth.logits(chat.torch, ids).log_softmax(-1)[count - 1 : -1]
    body = {"texts": [" ran in"], "contexts": ["the dog"], "top_k": 2, "entropy": True, "measure": "ifd"}
    (listed,), (as_arrays,) = (server.post("/score", **body, arrays=own)["results"] for own in (False, True))
    entropy, _ = truth.entropy_and_variance(expected)
    assert [token["entropy"] for token in listed["per_token"]] == pytest.approx(entropy.numpy(), abs=1e-4)
    assert as_arrays["arrays"]["top_ids"] == expected.topk(2).indices.tolist()
    alone = truth.losses(chat.torch, [ids[0], *ids[count:]]).mean()
    assert listed["ifd"] == pytest.approx(truth.losses(chat.torch, ids)[count - 1 :].mean() / alone, abs=1e-4)


def test_ids_with_labels_that_are_not_the_next_ids(server, chat):
    ids, labels = [1, 5, 6, 7, 8], [-100, 9, -100, 7, 30]
    (result,) = server.post("/score", texts=[{"input_ids": ids, "labels": labels}], ids=True)["results"]
    assert result["nll"] == pytest.approx(truth.losses(chat.torch, ids, labels).sum(), abs=1e-4)


def test_a_conversation(server, chat):
    messages = [{"role": "user", "content": "the dog"}, {"role": "assistant", "content": "ran"}]
    (result,) = server.post("/score", texts=[messages], chat=True, turns="all")["results"]
    ids = chat.words.apply_chat_template(messages)["input_ids"]
    assert result["nll"] == pytest.approx(truth.losses(chat.torch, ids).sum(), abs=1e-3)


def test_the_default_window_is_no_wider_than_the_server_reads(served, gpt2):
    server, ids = served(gpt2.folder, "--max-length", 32), gpt2.words(TEXTS[3]).input_ids
    windows = [ids[start : start + 32] for start in range(0, len(ids) - 1, 31)]
    (result,) = server.post("/score", texts=TEXTS[3], stride=31)["results"]
    assert result["nll"] == pytest.approx(sum(truth.losses(gpt2.torch, own).sum() for own in windows), abs=1e-3)
    assert "--max-length" in server.post("/score", 400, texts=TEXTS[3], window=40)["message"]


def test_a_masked_model(served, bert):
    server, ids = served(bert.folder), np.array(bert.words(TEXTS[0]).input_ids)
    is_masked = np.eye(len(ids), dtype=bool)[1:-1]
    batch = {"input_ids": np.where(is_masked, bert.words.mask_token_id, ids), "labels": np.where(is_masked, ids, -100)}
    (result,) = server.post("/score", texts=TEXTS[0])["results"]
    assert result["task"] == "masked"
    assert result["nll"] == pytest.approx(truth.own_token_loss(bert.torch, **batch)[0].sum(), abs=1e-4)
    assert "/score" in server.post("/v1/completions", 400, prompt="a")["message"]


def test_an_encoder_decoder_model(served, t5):
    server = served(t5.folder)
    source, target = (torch.tensor([t5.words(text).input_ids]) for text in TEXTS[:2])
    (result,) = server.post("/score", texts=[TEXTS[1]], contexts=[TEXTS[0]])["results"]
    assert result["loss"] == pytest.approx(truth.own_token_loss(t5.torch, input_ids=source, labels=target)[1], abs=1e-4)
    assert "contexts" in server.post("/score", 400, texts=TEXTS)["message"]


def test_a_model_that_cannot_be_cached(served, longrope):
    prompts = [list(range(5, 15)), list(range(5, 40))]  # on either side of its switch
    choices = served(longrope.folder).complete(prompts, echo=True, logprobs=1, max_tokens=1, temperature=0)["choices"]
    for ids, choice in zip(prompts, choices, strict=True):
        assert choice["logprobs"]["token_logprobs"][1:-1] == pytest.approx(-truth.losses(longrope.torch, ids), abs=1e-4)


@pytest.mark.parametrize("option", [{"top_k": 0}, {"progress": True}, {"min_k_share": 0.5}, {"window": "a"}], ids=str)
def test_a_refusal_names_the_field(server, option):
    error = server.post("/score", 400, texts="a b", **option)
    assert error["param"] in option and error["param"] in error["message"] and "--" not in error["message"]
