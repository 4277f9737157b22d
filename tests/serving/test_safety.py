"""Who may call, the limits, and how the server ends."""

import contextlib
import json
import re
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import requests

from support import servers, truth

KEY, SECRET = "k3y-of-the-test", "a confidential sentence"
LONG_JOB = {"prompt": [1, 5], "max_tokens": 500, "n": 128, "temperature": 100, "seed": 0, "logprobs": 0}


def sent(server, body, length=None):
    """A connection that has sent a request, and reads nothing."""
    content = json.dumps(body).encode()
    connection = socket.create_connection(("127.0.0.1", server.port))
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length or len(content)}\r\n\r\n"
    connection.sendall(head.encode() + content)
    return connection


def test_another_address_needs_a_key(cli, gpt2, monkeypatch):
    monkeypatch.delenv("ONNXLOSS_API_KEY", raising=False)
    for host in ("0.0.0.0", ""):
        assert "needs a key" in cli("serve", gpt2.folder, "--host", host, status=2).err
    assert "key is empty" in cli("serve", gpt2.folder, "--host", "0.0.0.0", "--api-key", "", status=2).err


def test_bad_flags_are_refused_before_it_serves(cli, gpt2, server):
    assert "Pass another" in cli("serve", gpt2.folder, "--port", server.port, status=2).err
    for flag, value in [("--cache-size", "500"), ("--trusted-origin", "*"), ("--max-length", 161)]:
        assert flag in cli("serve", gpt2.folder, "--port", 0, flag, value, status=2).err


def test_pages_from_elsewhere_cannot_call(server):
    assert server.url.startswith("http://127.0.0.1:")
    for host in ("elsewhere.test", "localhost.elsewhere.test", "127.0.0.1.elsewhere.test", "a@localhost"):
        assert server.get("/health", Host=host).status_code == 403
    for host in (f"localhost:{server.port}", "[::1]:1", "LOCALHOST"):
        assert server.get("/health", Host=host).status_code == 200
    for origin in ("https://elsewhere.test", "null", "http://127.0.0.1:1"):
        assert "--trusted-origin" in server.post("/tokenize", 403, {"Origin": origin}, prompt="a")["message"]
    response = server.get("/v1/models", Origin=server.url)
    assert response.ok and "access-control-allow-origin" not in response.headers


def test_a_key_guards_all_but_the_page_and_nothing_is_logged(chat):
    flags = ["--trusted-origin", "https://App.test/", "--trusted-host", "box.test", "--verbose"]
    with servers.serving(chat.folder, *flags, ONNXLOSS_API_KEY=KEY) as server:
        for wrong in (None, "Bearer", f"Bearer {KEY}x", f"Basic {KEY}", "Bearer é"):
            assert server.post("/score", 401, {"Authorization": wrong}, texts=SECRET)["code"] == "invalid_api_key"
        found = {route: server.get(route).status_code for route in ("/", "/health", "/metrics", "/tokenizer_info")}
        assert list(found.values()) == [200, 200, 401, 401]
        asking = {"Origin": "https://app.test", "Access-Control-Request-Method": "POST", "Host": "box.test"}
        asking["Access-Control-Request-Headers"] = "authorization"
        permission = requests.options(f"{server.url}/score", headers=asking)
        assert permission.ok and permission.headers["access-control-allow-origin"] == "https://app.test"

        server.session.headers["Authorization"] = f"Bearer {KEY}"
        assert server.post("/score", texts=[SECRET], contexts=[SECRET], bos=True)["results"][0]["notices"]
        server.post("/score", 400, texts=[{"text": SECRET}])
        server.get(f"/{SECRET}?key={KEY}")
        server.process.terminate()
        assert re.search(r"Serving .* Ctrl-C stops it.\nStopped.\n$", server.process.stderr.read())


@pytest.mark.parametrize(
    ("route", "content", "status", "words"),
    [
        ("/score", b" " * (2**23 + 1), 413, "bytes"),
        ("/score", b'{"texts": ' + b"[" * 65 + b"]" * 65 + b"}", 413, "nesting"),
        ("/score", b'{"texts": [' + b"[]," * 70_000 + b"[]]}", 413, "lists"),
        ("/score", {"texts": "z" * 2**22}, 413, "tokens"),
        ("/score", {"texts": "z" * 10**5, "stride": 1}, 413, "stride"),
        ("/score", {"texts": "z" * 10**4, "top_k": 300}, 413, "Set arrays"),
        ("/tokenize", {"prompt": "z" * 2**22}, 413, "tokens"),
        ("/v1/completions", {"prompt": [[5] * 500] * 1100}, 413, "tokens"),
        ("/v1/completions", {"prompt": [[5] * 500] * 200, "prompt_logprobs": 300, "max_tokens": 0}, 413, "log-prob"),
        ("/v1/completions", {"prompt": [[5]] * 20, "n": 128, "max_tokens": 500}, 413, "to generate"),
        ("/v1/completions", b'{"prompt": "\\ud800"}', 400, "JSON"),
        ("/v1/completions", b'{"prompt": "\xff"}', 400, "UTF-8"),
        ("/v1/completions", b'{"prompt": "' + b'\\"' * 10**6, 400, "JSON"),
        ("/v1/completions", b"[]", 400, "object"),
        ("/v1/nothing", b"{}", 404, "no route"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_request_past_a_limit_is_refused_before_the_model_runs(server, route, content, status, words):
    before = server.metric("batches")
    response = requests.post(server.url + route, data=content if isinstance(content, bytes) else json.dumps(content))
    assert response.status_code == status and words in response.json()["error"]["message"]
    assert server.metric("batches") == before


def test_a_body_of_unknown_length_is_limited_too(server):
    assert requests.post(f"{server.url}/score", data=(b" " * 2**20 for _ in range(9))).status_code == 413


def test_brackets_in_a_text_are_no_nesting(server, chat):
    text = '"[{\\' * 100
    assert server.post("/tokenize", prompt=text)["tokens"] == chat.words(text).input_ids


def test_a_full_queue_refuses_and_recovers(server):
    with contextlib.ExitStack() as stack:
        for _ in range(512):
            stack.enter_context(sent(server, {}, length=100))
        server.wait_until(lambda: server.metric("requests_in_flight") == 512)
        assert server.post("/tokenize", 429, prompt="a")["code"] == "queue_full"
    server.wait_until(lambda: server.metric("requests_in_flight") == 0)
    assert server.post("/tokenize", prompt="a")["tokens"]


def test_a_long_request_holds_up_no_other_and_ends_when_its_client_leaves(server, chat):
    before = server.metric("tokens_computed")
    with sent(server, LONG_JOB):
        server.wait_until(lambda: server.metric("tokens_computed") > before)
        (result,) = server.post("/score", texts="the dog ran")["results"]
        assert server.metric("requests_in_flight") == 1
    assert result["nll"] == pytest.approx(truth.losses(chat.torch, chat.words("the dog ran").input_ids).sum(), abs=1e-4)
    server.wait_until(lambda: server.metric("requests_in_flight") == 0)
    assert server.metric('requests_total{route="/v1/completions",status="499"}') >= 1
    assert server.metric("tokens_computed") - before < 128 * 100


def test_many_clients_each_get_their_own_values(server, chat):
    prompts = np.random.default_rng(2).integers(3, 300, (32, 8)).tolist()
    body = {"echo": True, "logprobs": 0, "max_tokens": 0}

    def ask(ids):
        return requests.post(f"{server.url}/v1/completions", json=body | {"prompt": ids}).json()["choices"][0]

    with ThreadPoolExecutor(32) as clients:
        choices = list(clients.map(ask, prompts))
    for ids, choice in zip(prompts, choices, strict=True):
        assert choice["logprobs"]["token_logprobs"][1:] == pytest.approx(-truth.losses(chat.torch, ids), abs=1e-4)


def test_sigterm_finishes_what_is_in_flight(chat):
    body = LONG_JOB | {"n": 2, "max_tokens": 300, "return_tokens_as_token_ids": True}
    with servers.serving(chat.folder) as server, ThreadPoolExecutor(1) as client:
        reply = client.submit(requests.post, f"{server.url}/v1/completions", json=body)
        server.wait_until(lambda: server.metric("tokens_computed"))
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0
    found = reply.result().json()["choices"][0]["logprobs"]
    ids = [1, 5, *(int(token.removeprefix("token_id:")) for token in found["tokens"])]
    assert found["token_logprobs"] == pytest.approx(-truth.losses(chat.torch, ids)[1:], abs=1e-4)
