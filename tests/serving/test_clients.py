"""The real clients, against PyTorch."""

import asyncio
import math
import subprocess
import sys

import numpy as np
import pytest
import torch

from support import truth

pytestmark = pytest.mark.slow
TEXT = "the cat 😀 sat on the mat"


def test_openai(server, chat):
    import openai

    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
    (model,) = client.models.list()
    (choice,) = client.completions.create(model=model.id, prompt=TEXT, echo=True, logprobs=1, max_tokens=0).choices
    expected = -truth.losses(chat.torch, chat.words(TEXT).input_ids)
    assert choice.logprobs.token_logprobs[1:] == pytest.approx(expected, abs=1e-4)
    for token, offset in zip(choice.logprobs.tokens[1:], choice.logprobs.text_offset[1:], strict=True):
        assert TEXT[offset:].startswith(token)

    messages = [{"role": "user", "content": TEXT}]
    reply = client.chat.completions.create(
        model=model.id, messages=messages, max_tokens=1, logprobs=True, top_logprobs=3
    )
    ids = chat.words.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    expected = truth.logits(chat.torch, ids)[-1].log_softmax(-1).topk(3).values.numpy()
    assert [own.logprob for own in reply.choices[0].logprobs.content[0].top_logprobs] == pytest.approx(
        expected, abs=1e-4
    )

    with pytest.raises(openai.BadRequestError, match="stream") as refusal:
        client.completions.create(model=model.id, prompt=TEXT, stream=True)
    assert refusal.value.param == "stream"


@pytest.mark.parametrize("settings", [{}, {"batch_size": 2, "num_concurrent": 2}], ids=str)
def test_lm_eval_with_its_remote_tokenizer(served, gpt2, settings):
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    ours = LocalCompletionsAPI(base_url=f"{served(gpt2.folder).url}/v1/completions", max_length=160, **settings)
    assert ours.tokenizer_backend == "remote"
    peer = HFLM(gpt2.torch, tokenizer=gpt2.words)

    def likeliest(context):
        return gpt2.words.decode(truth.logits(gpt2.torch, gpt2.words(context).input_ids)[-1].argmax())

    pairs = [("the cat", " sat on"), ("the cat", " ran"), ("", "the dog")]
    greedy_pairs = [(context, likeliest(context)) for context in (f"{number} was {number}" for number in range(60))]
    pairs += [pair for pair in greedy_pairs if pair[1].isascii() and pair[1].strip()][:6]  # other ids spell no text
    requests = [Instance("loglikelihood", {}, pair, 0) for pair in pairs]
    found, expected = (list(zip(*own.loglikelihood(requests), strict=True)) for own in (ours, peer))
    assert found[0] == pytest.approx(expected[0], abs=1e-4)
    assert found[1] == expected[1] and set(expected[1]) == {True, False}


def test_inspect_ai(server, chat, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    from inspect_ai import Task, eval
    from inspect_ai.dataset import Sample
    from inspect_ai.model import GenerateConfig, get_model
    from inspect_ai.scorer import perplexity
    from inspect_ai.solver import generate

    task = Task([Sample(TEXT)], solver=generate(max_tokens=1, prompt_logprobs=3), scorer=perplexity())
    (log,) = eval(task, "vllm-completions/tiny", f"{server.url}/v1", log_dir=str(tmp_path), display="none")
    expected = truth.losses(chat.torch, chat.words(TEXT).input_ids).mean()
    assert log.results.scores[0].metrics["perplexity_per_token"].value == pytest.approx(math.exp(expected), rel=1e-4)

    model = get_model("vllm/tiny", base_url=f"{server.url}/v1")
    output = asyncio.run(model.generate(TEXT, config=GenerateConfig(max_tokens=1, prompt_logprobs=1)))
    ids = chat.words.apply_chat_template([{"role": "user", "content": TEXT}], add_generation_prompt=True)["input_ids"]
    found = [own.logprob for own in output.choices[0].prompt_logprobs.content]
    assert found == pytest.approx(-truth.losses(chat.torch, ids), abs=1e-4)


def test_trl(server, chat, monkeypatch):
    from trl.generation import vllm_client

    monkeypatch.setattr(vllm_client, "is_vllm_available", lambda: True)  # it needs vLLM only to send weights
    rows = [np.random.default_rng(length).integers(3, 300, length).tolist() for length in (30, 9, 200)]
    found = vllm_client.VLLMClient(server.url).get_sequence_logprobs(rows, [4, 4, 4], temperature=2, chunk_size=2)
    for number, ids in enumerate(rows):
        expected = (truth.logits(chat.torch, ids)[3:-1] / 2).log_softmax(-1)
        np.testing.assert_allclose(found["logprobs"][number], expected.topk(100).values, atol=1e-4)
        for name, ids_name in (("logprobs", "logprob_token_ids"), ("actual_logprobs", "actual_token_ids")):
            np.testing.assert_allclose(
                found[name][number], expected.gather(1, torch.tensor(found[ids_name][number])), atol=1e-4
            )


def test_requests_from_the_schema(server, tmp_path):
    """Whatever the schema allows or forbids gets no 5xx, what it forbids is refused, and each reply fits it."""
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    command = [sys.executable, "-c", "from schemathesis.cli import schemathesis; schemathesis()", "run"]
    command += [f"{server.url}/openapi.json", "--checks", f"{checks},negative_data_rejection"]
    command += ["--phases", "coverage,fuzzing", "--max-examples", "15", "--seed", "1", "--generation-database", "none"]
    before = server.metric("batches")
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-6000:]
    assert server.metric("batches") > before
