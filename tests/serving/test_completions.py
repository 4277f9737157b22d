"""OpenAI's routes, against PyTorch."""

import re

import numpy as np
import pytest
import torch

from support import truth

TEXT = "the cat 😀 sat\non the naïve mat"
MESSAGES = [{"role": "system", "content": "the park"}, {"role": "user", "content": "the dog ran"}]


def log_probs(made, ids, temperature=1):
    return (truth.logits(made.torch, ids) / temperature).log_softmax(-1)


def greedy(made, ids, count, **settings):
    generated = made.torch.generate(torch.tensor([ids]), max_new_tokens=count, do_sample=False, **settings)
    return generated[0, len(ids) :].tolist()


def as_ids(tokens):
    return [int(token.removeprefix("token_id:")) for token in tokens]


@pytest.mark.parametrize("flags", [(), ("--cache-size", 0)])
def test_an_echo_has_pytorchs_values_and_true_offsets(served, chat, flags):
    ids = chat.words(TEXT).input_ids
    reply = served(chat.folder, *flags).complete(TEXT, echo=True, logprobs=3, max_tokens=0)
    (choice,) = reply["choices"]
    found = choice["logprobs"]
    assert choice["text"] == TEXT and reply["usage"]["prompt_tokens"] == len(ids)
    assert found["token_logprobs"][0] is None and found["top_logprobs"][0] is None
    assert found["token_logprobs"][1:] == pytest.approx(-truth.losses(chat.torch, ids), abs=1e-4)
    assert found["tokens"][0] == "<s>" and "".join(found["tokens"][1:]) == TEXT
    assert found["text_offset"][1:] == [
        start for start, _ in chat.words(TEXT, return_offsets_mapping=True).offset_mapping[1:]
    ]
    for token, own, top, expected in zip(
        found["tokens"][1:], found["token_logprobs"][1:], found["top_logprobs"][1:], log_probs(chat, ids), strict=False
    ):
        assert top[token] == own
        assert list(top.values())[:3] == pytest.approx(expected.topk(3).values.numpy(), abs=1e-4)


def test_tokens_that_decode_alike_have_a_key_each(server, chat):
    vocabulary = chat.torch.config.vocab_size  # half of it is bytes that are no character
    (choice,) = server.complete([5, 200, 7], echo=True, logprobs=vocabulary, max_tokens=0)["choices"]
    for top, expected in zip(choice["logprobs"]["top_logprobs"][1:], log_probs(chat, [5, 200]), strict=True):
        assert list(top.values()) == pytest.approx(expected.sort(descending=True).values.numpy(), abs=1e-4)


@pytest.mark.parametrize("flags", [(), ("--cache-size", 0)])
@pytest.mark.parametrize("temperature", [0, 1, 0.5])
def test_prompt_logprobs_follow_the_temperature_and_an_echo_does_not(served, chat, flags, temperature):
    prompts = [[1, 9, 8, 7, 6], [1, 9, 8, 40], [1]]
    reply = served(chat.folder, *flags).complete(
        prompts, prompt_logprobs=2, echo=True, logprobs=4, temperature=temperature, max_tokens=1
    )
    assert [notice["kind"] for notice in reply["notices"]] == ["temperature"] * (temperature == 0.5)
    for ids, choice in zip(prompts, reply["choices"], strict=True):
        assert choice["logprobs"]["token_logprobs"][1:-1] == pytest.approx(-truth.losses(chat.torch, ids), abs=1e-4)
        first, *maps = choice["prompt_logprobs"]
        assert first is None
        for own, found, expected in zip(ids[1:], maps, log_probs(chat, ids, temperature or 1)[:-1], strict=True):
            assert list(map(int, found)) == list(dict.fromkeys([own, *expected.topk(2).indices.tolist()]))
            for token_id, entry in found.items():
                assert entry["logprob"] == pytest.approx(expected[int(token_id)].item(), abs=1e-4)
                assert entry["rank"] == 1 + (expected > expected[int(token_id)]).sum()
                assert entry["decoded_token"] == chat.words.decode([int(token_id)])


@pytest.mark.parametrize("flags", [(), ("--cache-size", 0)])
@pytest.mark.parametrize("penalty", [1, 1.7])
def test_greedy_text_is_transformers(served, chat, flags, penalty):
    prompts = [[1, 9, 8, 7], [1, 9, 30, 31, 32, 33]]
    settings = {"temperature": 0, "max_tokens": 12, "logprobs": 2, "return_tokens_as_token_ids": True}
    reply = served(chat.folder, *flags).complete(prompts, repetition_penalty=penalty, **settings)
    for ids, choice in zip(prompts, reply["choices"], strict=True):
        expected = greedy(chat, ids, 12, repetition_penalty=float(penalty))
        assert as_ids(choice["logprobs"]["tokens"]) == expected
        losses = truth.losses(chat.torch, ids + expected)[len(ids) - 1 :]
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(-losses, abs=1e-4)


def test_ids_spell_what_the_tokenizer_decodes(server, chat):
    for ids in (chat.words("caf\ufffd").input_ids, chat.words("a\ufffd\ufffd the 😀").input_ids[:-1]):
        assert server.complete(ids, echo=True, max_tokens=0)["choices"][0]["text"] == chat.words.decode(ids)
    body = {"messages": MESSAGES, "temperature": 5, "seed": 1, "max_tokens": 40, "logprobs": True}
    (choice,) = server.post("/v1/chat/completions", **body)["choices"]
    spelt = b"".join(bytes(entry["bytes"]) for entry in choice["logprobs"]["content"])
    assert re.sub("<(unk|/?s)>", "", spelt.decode(errors="replace")) == choice["message"]["content"]


def test_a_text_ends_before_its_stop(server, chat):
    ids = chat.words("the cat").input_ids
    whole = chat.words.decode(greedy(chat, ids, 30), skip_special_tokens=True)
    stop = next(character for character in whole[3:] if character.isascii())
    (choice,) = server.complete("the cat", temperature=0, max_tokens=30, stop=[stop])["choices"]
    assert (choice["text"], choice["finish_reason"]) == (whole.partition(stop)[0], "stop")


def test_samples_follow_the_models_distribution_and_their_seed(server, chat):
    settings = {
        "max_tokens": 1,
        "n": 128,
        "top_k": 3,
        "temperature": 0.3,
        "logprobs": 0,
        "return_tokens_as_token_ids": True,
    }

    def draw(seed):
        return [
            as_ids(own["logprobs"]["tokens"])[0] for own in server.complete([1, 9], seed=seed, **settings)["choices"]
        ]

    drawn = np.concatenate([draw(seed) for seed in range(-4, 4)])
    top = log_probs(chat, [1, 9], 0.3)[-1].topk(3)
    assert [(drawn == own).mean() for own in top.indices.tolist()] == pytest.approx(
        top.values.softmax(-1).numpy(), abs=0.06
    )
    assert draw(3) == drawn[-128:].tolist()


@pytest.mark.parametrize(
    ("messages", "settings"),
    [
        (MESSAGES, {"add_generation_prompt": True}),
        (MESSAGES, {"add_generation_prompt": False}),
        ([*MESSAGES, {"role": "assistant", "content": "it was"}], {"continue_final_message": True}),
    ],
)
def test_a_conversation_is_in_the_models_template(server, chat, messages, settings):
    ids = chat.words.apply_chat_template(messages, **settings)["input_ids"]
    assert server.post("/tokenize", messages=messages, **settings)["tokens"] == ids
    reply = server.post(
        "/v1/chat/completions",
        messages=messages,
        prompt_logprobs=0,
        temperature=0,
        max_tokens=3,
        logprobs=True,
        top_logprobs=2,
        **settings,
    )
    found = [own[str(token_id)]["logprob"] for own, token_id in zip(reply["prompt_logprobs"][1:], ids[1:], strict=True)]
    found += [entry["logprob"] for entry in reply["choices"][0]["logprobs"]["content"]]
    assert found == pytest.approx(-truth.losses(chat.torch, ids + greedy(chat, ids, 3)), abs=1e-4)


def test_a_prompt_may_fill_the_context(server, chat):
    ids = np.random.default_rng(0).integers(3, 300, 512).tolist()
    (choice,) = server.complete(ids, echo=True, logprobs=0, temperature=0)["choices"]
    expected = -truth.losses(chat.torch, ids).sum() + log_probs(chat, ids)[-1].max().item()
    assert sum(choice["logprobs"]["token_logprobs"][1:]) == pytest.approx(expected, abs=5e-3)
    for body in ({"prompt": ids, "max_tokens": 2}, {"prompt": [*ids, 5], "max_tokens": 0}, {"prompt": "a " * 10**6}):
        assert server.post("/v1/completions", 400, **body)["code"] == "context_length_exceeded"


def test_a_long_reply_is_whole(server, chat):
    ids = np.random.default_rng(1).integers(3, 300, 400).tolist()
    maps = server.complete(ids, prompt_logprobs=100, max_tokens=0)["choices"][0]["prompt_logprobs"][1:]
    found = [sorted(entry["logprob"] for entry in own.values() if entry["rank"] <= 100)[::-1] for own in maps]
    np.testing.assert_allclose(found, log_probs(chat, ids)[:-1].topk(100).values, atol=1e-4)


def test_the_tokenizers_routes(server, chat):
    for adds in (True, False):
        found = server.post("/tokenize", prompt=TEXT, add_special_tokens=adds, return_token_strs=True)
        ids = chat.words(TEXT, add_special_tokens=adds).input_ids
        assert (found["tokens"], found["token_strs"]) == (ids, chat.words.convert_ids_to_tokens(ids))
        assert server.post("/detokenize", tokens=ids)["prompt"] == chat.words.decode(ids)
    info = server.get("/tokenizer_info").json()
    assert (info["eos_token"], info["chat_template"]) == (chat.words.eos_token, chat.words.chat_template)


@pytest.mark.parametrize(
    "option",
    [
        {"stream": True},
        {"stream_options": {"include_usage": True}},
        {"frequency_penalty": 0.5},
        {"logit_bias": {"5": 1}},
        {"best_of": 2},
        {"suffix": "a"},
        {"truncate_prompt_tokens": 3},
        {"promt_logprobs": 1},
        {"logprobs": True},
        {"prompt_logprobs": -1},
        {"prompt_logprobs": 321},
        {"temperature": 1e-30},
        {"prompt": [5, "a"]},
        {"prompt": [[5], []]},
        {"prompt": [5, 320]},
    ],
    ids=str,
)
def test_what_is_not_applied_is_refused_by_name(server, option):
    error = server.post("/v1/completions", 400, **{"prompt": "a"} | option)
    (name,) = option
    assert error["param"] == name and name in error["message"] and error["type"] == "invalid_request_error"


def test_what_asks_for_nothing_is_taken(server):
    neutral = {"stream": False, "frequency_penalty": 0.0, "logit_bias": {}, "best_of": 1, "stop": None, "unknown": None}
    assert server.complete("a", max_tokens=2, seed=0, **neutral)["usage"]["completion_tokens"] == 2


def test_no_request_names_a_model_or_a_template(server):
    assert server.post("/v1/completions", 404, prompt="a", model="gpt2")["code"] == "model_not_found"
    template = {"chat_template": "{{ 1 }}"}
    for route in ("/v1/chat/completions", "/tokenize"):
        for option in (template, {"chat_template_kwargs": template}):
            assert "chat_template" in server.post(route, 400, messages=MESSAGES, **option)["message"]
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "file:///a.png"}}]}]
    assert "only text" in server.post("/v1/chat/completions", 400, messages=image)["message"]
