"""One window of 8,192 tokens, in float32. Writes the docs' table.

Several peers keep gigabytes of attention scores, and would not fit in memory together. So each turn is a process of
its own, which loads one contestant, warms it up, and then times it.
"""

import functools
import json
import math
import signal
import subprocess
import sys

import onnxloss
from benchmarks import contest, peers, speed, timing
from benchmarks.contest import OURS, Contestant
from benchmarks.tables import publish
from support import data

MODEL, WINDOW = "HuggingFaceTB/SmolLM2-135M", 8192
SETTINGS = {
    OURS: "defaults",
    "PyTorch": "",
    "CTranslate2": "1 at once",
    "OpenVINO": "1 at once",
    "llama.cpp": "flash attention",
    "Stock export": "",
}


def time_one(title):
    """Prints its seconds and its summed loss, for `in_new_process` to read."""
    model = onnxloss.load(MODEL)
    text, windows = speed.wikitext_windows(model, WINDOW, 1)
    if title == OURS:
        run = speed.ours(model, lambda: model.perplexity(text, protocol="gptq", window=WINDOW).nll).run
    else:
        candidates = speed.PEERS[title](MODEL, "fp32")
        score = next(score for settings, score in candidates if settings == SETTINGS[title])
        score([windows[0][:64]], 1)
        run = functools.partial(score, windows, 1)
    seconds, answer = timing.timed(run)
    print(json.dumps([seconds, float(answer)]))


def in_new_process(title):
    result = subprocess.run([sys.executable, "-m", "benchmarks.wide", title], stdout=subprocess.PIPE, text=True)
    if result.returncode == -signal.SIGKILL:  # as the system does when memory runs out
        return math.inf, None
    result.check_returncode()
    return json.loads(result.stdout.splitlines()[-1])


def main():
    if data.folder() is None:
        print(f"benchmarks.wide: {data.MISSING}")
        return
    chosen = {title: own for title, own in SETTINGS.items() if title == OURS or speed.is_chosen(title)}
    if chosen.keys() & {"OpenVINO", "Stock export"}:
        peers.stock_file(MODEL)
    contestants = [Contestant(title, own, functools.partial(in_new_process, title)) for title, own in chosen.items()]
    table = contest.run(contestants, WINDOW - 1, take_turn=lambda run: run())
    publish("wide", table)


if __name__ == "__main__":
    time_one(sys.argv[1]) if sys.argv[1:] else main()
