"""`score MODEL -` answers each line before the next is written."""

import json
import subprocess
import sys
import threading
import time

import pytest

from onnxloss.corpus.run import pauses
from support import truth

TEXTS = ["the cat sat", "the dog ran " * 500, "in the park"]  # the second fills a chunk


def started(made, *flags):
    command = [sys.executable, "-m", "onnxloss", "score", made.folder, "-", *flags]
    process = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )
    deadline = threading.Timer(120, process.kill)
    deadline.daemon = True
    deadline.start()
    return process


@pytest.mark.parametrize(
    ("header", "as_line", "flags"),
    [("", str, []), ("", lambda text: json.dumps({"text": text}), []), ("text\n", str, ["--format", "csv"])],
    ids=["text", "jsonl", "csv"],
)
def test_each_line_is_answered_as_it_comes(gpt2, header, as_line, flags):
    with started(gpt2, *flags) as process:
        process.stdin.write(header)
        for text in TEXTS:
            print(as_line(text), file=process.stdin, flush=True)
            row, ids = json.loads(process.stdout.readline()), gpt2.words(text).input_ids
            assert (row["text"], row["tokens"]) == (text, len(ids) - 1)
        assert row["nll"] == pytest.approx(truth.losses(gpt2.torch, ids).sum(), abs=1e-4)
        process.stdin.close()
        assert process.stdout.read() == "" and process.wait() == 0


def test_a_steady_trickle_is_answered_while_it_lasts():
    def trickle():
        for number in range(400):
            time.sleep(0.002)
            yield number

    found = list(pauses.with_pauses(trickle()))
    assert None in found and [item for item in found if item is not None] == list(range(400))


def test_it_ends_cleanly_while_its_pipe_is_open(gpt2):
    with started(gpt2) as process:
        print(TEXTS[0], file=process.stdin, flush=True)
        process.stdout.readline()
        process.terminate()
        assert (process.wait(), process.stderr.read()) == (130, "Interrupted.\n")
