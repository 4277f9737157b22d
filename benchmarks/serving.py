"""The server on loopback, beside the same work in process and beside llama-cpp-python's. Writes the docs' tables.

python -m benchmarks.serving speed memory    MINUTES=N shortens the second.
"""

import asyncio
import contextlib
import logging
import os
import random
import socket
import statistics
import subprocess
import sys
import time
import warnings

import aiohttp
import psutil
import requests
import transformers
from lm_eval.api.instance import Instance
from lm_eval.models.openai_completions import LocalCompletionsAPI

import onnxloss
from benchmarks import contest, memory, peers, timing
from benchmarks.tables import markdown, publish
from support import data, llama_cpp, servers, tiny

CLIENTS, TEXTS_OF_A_CLIENT = 64, 8
SHOTS, QUESTIONS_WITH_SHOTS = 5, 2
WARM_UP = "Is it on?"


def arc_pairs(count, shots=0):
    """As lm-eval writes them. Each question has other solved examples."""
    rows, draw = data.rows("arc_easy_test.jsonl", 200), random.Random(0)
    solved = [f"{row['query']}\nAnswer: {row['choices'][row['gold']]}\n\n" for row in rows[100:]]
    contexts = ["".join(draw.sample(solved, shots)) + f"{row['query']}\nAnswer:" for row in rows[:count]]
    return [(context, f" {choice}") for context, row in zip(contexts, rows, strict=False) for choice in row["choices"]]


def sentences():
    """Short ones that share little."""
    lines = (data.folder() / "wiki.test.raw").read_text(encoding="utf-8").split(" . ")
    return [f"{line.strip()}." for line in lines if 40 < len(line) < 120][: CLIENTS * TEXTS_OF_A_CLIENT]


@contextlib.contextmanager
def our_server(model):
    with servers.serving(model.folder, "--name", "gpt2") as server:
        server.post("/score", texts=WARM_UP)
        yield server.url


@contextlib.contextmanager
def llama_server(_):
    folder = peers.WORK / "gpt2-served"
    path = folder / "model.gguf" if (folder / "model.gguf").exists() else llama_cpp.from_the_hub("gpt2", folder)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    settings = {"model": path, "host": "127.0.0.1", "port": port, "n_ctx": 1024, "logits_all": True}
    settings |= {"n_threads": os.cpu_count(), "n_threads_batch": os.cpu_count(), "verbose": False}
    command = [
        os.environ["LLAMA_SERVER_PYTHON"],
        "-m",
        "llama_cpp.server",
        *(f"--{k}={v}" for k, v in settings.items()),
    ]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with contextlib.suppress(requests.ConnectionError):
                    requests.post(f"http://127.0.0.1:{port}/v1/completions", json={"prompt": WARM_UP, "max_tokens": 1})
                    break
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


def on_a_new(server, model, prepare):
    """A contestant. `prepare` takes the server's URL, and gives the function to time."""

    def take_turn():
        with server(model) as url:
            return timing.timed(prepare(url))

    return take_turn


def through_lm_eval(pairs, **settings):
    def prepare(url):
        client = LocalCompletionsAPI(base_url=f"{url}/v1/completions", model="gpt2", max_length=1024, **settings)
        instances = [Instance("loglikelihood", {}, pair, 0) for pair in pairs]
        return lambda: sum(logprob for logprob, _ in client.loglikelihood(instances))

    return prepare


def through_clients(texts):
    async def client(session, url, own):
        total = 0
        for text in own:
            async with session.post(f"{url}/score", json={"texts": text}) as response:
                total -= (await response.json())["results"][0]["nll"]
        return total

    async def all_clients(url):
        async with aiohttp.ClientSession() as session:
            return sum(await asyncio.gather(*(client(session, url, texts[own::CLIENTS]) for own in range(CLIENTS))))

    return lambda url: lambda: asyncio.run(all_clients(url))


def race(contestants, peer=None):
    """The seconds of each, and then of the peer. All but that must give the same sum of log-probabilities."""
    every = [*contestants, *([peer] if peer else [])]
    results = list(timing.race(dict(enumerate(every)), contest.ROUNDS, lambda run: run()).values())
    first, *others = results[: len(contestants)]
    print([(result.turns, result.answer) for result in results], flush=True)
    if any(abs(other.answer / first.answer - 1) > 1e-3 for other in others):
        raise SystemExit("The contestants disagree.")
    return [result.seconds for result in results]


def idle_milliseconds(model, texts):
    """The medians over new texts, in process and served, by turns."""
    with our_server(model) as url, requests.Session() as session:
        session.trust_env = False
        ways = [model.score, lambda text: session.post(f"{url}/score", json={"texts": text}).json()]
        turns = [[timing.timed(lambda way=way, text=text: way(text))[0] for way in ways] for text in texts]
    return [1000 * statistics.median(own) for own in zip(*turns, strict=True)]


def speed():
    model = onnxloss.load("gpt2").open()
    pairs, texts, rows = arc_pairs(100), sentences(), []

    def in_process(run):
        return lambda: timing.timed(run)

    own, *served = race(
        [
            in_process(lambda: sum(result.logprob for result in model.loglikelihood(pairs))),
            on_a_new(our_server, model, through_lm_eval(pairs, batch_size=32, num_concurrent=2)),
            on_a_new(our_server, model, through_lm_eval(pairs)),
        ]
    )
    for how, seconds in zip(("batches of 32, two at once", "one request at a time"), served, strict=True):
        title = f"lm-eval's client on 100 ARC-Easy questions, {how}"
        rows.append([title, f"{seconds:.2f} s", f"{own:.2f} s, `.loglikelihood`", f"{seconds / own:.2f}x the time"])

    as_text = {"tokenizer_backend": "huggingface", "tokenizer": "gpt2", "tokenized_requests": False}
    long_pairs = arc_pairs(QUESTIONS_WITH_SHOTS, SHOTS)
    with_shots = through_lm_eval(long_pairs, **as_text)
    ours, theirs = (on_a_new(server, model, with_shots) for server in (our_server, llama_server))
    directly = in_process(lambda: sum(result.logprob for result in model.loglikelihood(long_pairs)))
    _, seconds, peer = race([directly, ours], theirs)
    title = f"{QUESTIONS_WITH_SHOTS} of those with five shots, one request at a time"
    rows.append([title, f"{seconds:.2f} s", f"{peer:.2f} s, llama-cpp-python", f"{peer / seconds:.1f}x the speed"])

    together = in_process(lambda: -sum(score.nll for score in model.score(texts)))
    own, seconds = race([together, on_a_new(our_server, model, through_clients(texts))])
    title = f"{CLIENTS} clients, each with {TEXTS_OF_A_CLIENT} sentences in turn"
    rows.append([title, f"{seconds:.2f} s", f"{own:.2f} s, one `.score` of all", f"{own / seconds:.0%} of the rate"])

    own, served = idle_milliseconds(model, texts[:100])
    rows.append(
        ["One sentence, on an idle server", f"{served:.1f} ms", f"{own:.1f} ms, `.score`", f"{served - own:+.1f} ms"]
    )
    publish("serving", markdown(["Work", "Served", "Beside", "Result"], rows), "server.md")


def under_load():
    folder, minutes = memory.WORK / "served", int(os.environ.get("MINUTES", 10))
    if not folder.exists():
        model = tiny.model("llama", vocab_size=memory.VOCABULARY, max_position_embeddings=memory.CONTEXT)
        onnxloss.export(model, folder, tokenizer="gpt2")
    deadline, peaks = time.monotonic() + 60 * minutes, [0] * minutes

    async def client(session, url, draw):
        while time.monotonic() < deadline:
            ids = draw.choices(range(memory.VOCABULARY), k=draw.randint(16, 1024))
            body = {"prompt": ids, "prompt_logprobs": 100, "max_tokens": 1, "temperature": draw.choice([1, 2])}
            async with session.post(f"{url}/v1/completions", json=body, raise_for_status=True) as response:
                await response.read()

    async def watch(process):
        while (left := deadline - time.monotonic()) > 0:
            minute = minutes - 1 - int(left // 60)
            peaks[minute] = max(peaks[minute], process.memory_info().rss / 2**20)
            await asyncio.sleep(0.05)

    async def load(server):
        async with aiohttp.ClientSession() as session:
            clients = [client(session, server.url, random.Random(seed)) for seed in range(8)]
            await asyncio.gather(watch(psutil.Process(server.process.pid)), *clients)

    with servers.serving(folder) as server:
        asyncio.run(load(server))
        tokens, cache = server.metric("tokens_asked"), server.metric("cache_bytes") / 2**20
    table = markdown(["Minute", *range(1, minutes + 1)], [["Peak MB", *(f"{peak:.0f}" for peak in peaks)]])
    publish(
        "serving memory",
        f"{table}\n\nThat is {tokens:,.0f} tokens. The cache held {cache:.0f} MB at the end.",
        "server.md",
    )


def main(*parts):
    warnings.simplefilter("ignore")
    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    transformers.logging.set_verbosity_error()
    if "speed" in parts and data.folder() is None:
        print(f"benchmarks.serving: {data.MISSING}")
    elif "speed" in parts:
        speed()
    if "memory" in parts:
        under_load()


if __name__ == "__main__":
    main(*sys.argv[1:])
