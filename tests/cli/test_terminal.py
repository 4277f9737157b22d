"""The command as a process."""

import json
import math
import os
import pty
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from onnxloss.cli import terminal
from onnxloss.cli.main import app
from support import corpora, truth
from support.stage_lines import without_stages

MAIN = "from onnxloss.cli.main import main; main()"
COMMAND = [sys.executable, "-m", "onnxloss"]
COMMANDS = typer.main.get_command(app).commands


@pytest.mark.parametrize("command", COMMANDS)
def test_help_loads_no_heavy_library(command, python):
    result = python(MAIN, command, "--help", without=["numpy", "onnx", "onnxruntime", "torch", "tokenizers"])
    assert (result.returncode, result.stderr) == (0, "") and "--json" in result.stdout


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example_that_parses_and_no_switch_seems_to_take_a_value(command, cli):
    shown = cli(command, "--help").out
    assert re.search(r"--json\s+Print", shown) and "<bool>" not in shown and "Example: onnxloss" in shown
    program, name, *arguments = shlex.split(COMMANDS[command].help.partition("Example:")[2])
    assert (program, name) == ("onnxloss", command)
    COMMANDS[command].make_context(command, arguments)


@pytest.mark.parametrize(
    ("flags", "header"),
    [
        (["--rows", "word", "--rank"], "row word loss surprisal rank"),
        (["--word-boundary"], "row word loss surprisal"),
        (["--top-k", 2], "row token id loss top"),
        (["--group-by", "item"], "item region nll tokens loss perplexity"),
        (["--group-by", "item", "--rows", "word"], "item row word loss surprisal"),
        (["--choices", "text,other"], "row choice_nll choice_tokens best"),
    ],
    ids=str,
)
def test_a_terminal_gets_a_table_and_a_pipe_gets_json(mistral, cli, monkeypatch, flags, header):
    rows = "\n".join(json.dumps({"item": 1, "text": text, "other": "a dog"}) for text in ("cat", "sat\x1b[2J"))
    assert cli("score", mistral.folder, "-", *flags, input=rows).rows()
    monkeypatch.setattr(terminal, "is_terminal", lambda: True)
    shown = cli("score", mistral.folder, "-", *flags, input=rows).out
    first, second, *_ = shown.splitlines()
    assert first.split() == header.split() and "\x1b" not in shown
    losses = truth.losses(mistral.torch, mistral.words("cat").input_ids)
    expected = losses[0] if "--top-k" in flags else losses.sum()
    figures = [float(figure) for figure in re.findall(r"\d+\.\d{3}", second)]
    assert figures and ("--word-boundary" in flags or math.isclose(figures[0], expected, abs_tol=1e-3))


def test_the_json_has_the_promised_fields(gpt2, cli):
    promised = {"perplexity", "loss", "tokens", "perplexity_stderr", "bits_per_byte", "word_perplexity", "protocol"}
    promised |= {"window", "stride", "provider", "precision", "seconds"}
    assert promised <= set(cli("perplexity", gpt2.folder, "--text", "the cat", "--json").json())


@pytest.mark.parametrize(
    ("missing", "arguments", "extra"),
    [
        ("onnxruntime", ["perplexity", "--text", "a b"], "cpu"),
        ("pyarrow", ["score", "-", "-o", "out.parquet"], "parquet"),
        ("lm_eval", ["eval", "--tasks", "a"], "eval"),
    ],
)
def test_a_missing_extra_is_one_line(gpt2, python, missing, arguments, extra):
    result = python(MAIN, arguments[0], gpt2.folder, *arguments[1:], without=[missing])
    assert result.returncode == 2
    assert len(result.stderr.splitlines()) == 1 and f'pip install ".[{extra}]"' in result.stderr


@pytest.mark.parametrize(("how", "status"), [("closed pipe", 141), ("ctrl-c", 130)])
def test_it_ends_cleanly(gpt2, tmp_path, how, status):
    corpus = corpora.write(tmp_path / "in.jsonl", 20_000)
    process = subprocess.Popen(
        [*COMMAND, "score", gpt2.folder, corpus],
        stdout=-1,
        stderr=-1,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    process.stdout.readline()
    if how == "ctrl-c":
        process.send_signal(signal.SIGINT)
        process.stdout.read()
    process.stdout.close()
    assert (process.wait(), process.stderr.read()) == (status, "Interrupted.\n" if how == "ctrl-c" else "")


@pytest.mark.parametrize("command", ["score", "perplexity"])
def test_per_token_shades_text_on_a_terminal_and_disarms_its_escapes(gpt2, command):
    ours, theirs = pty.openpty()
    subprocess.run(
        [*COMMAND, command, gpt2.folder, "-", "--per-token"], input=b"the cat \x1b[2J", stdout=theirs, check=True
    )
    shown = os.read(ours, 2**16).decode()
    assert "\x1b[38;5;16;48;5;" in shown and " cat" in shown
    assert "\\x1b" in shown


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["score", "-", "-o", "a.csv", "--html", "a.csv"], "also another output"),
        (["check", "--junit", "a.xml", "--markdown", "./a.xml"], "also another output"),
        (["check", "--junit", "."], "is a folder"),
        (["perplexity", "-", "--html", "."], "is a folder"),
        (["compare", "other", "-", "--html", "file/a.html"], "Cannot write"),
        (["compare", "other", "-", "--max-kl", "nan"], "must be a number"),
        (["perplexity", "the cat sat"], "--text"),
    ],
)
def test_a_mistake_shows_before_the_model_is_even_looked_for(cli, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").write_text("mine")
    assert message in cli(arguments[0], "./no-model", *arguments[1:], input="a b", status=2).err
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_a_verdict_into_a_closed_pipe_still_writes_its_report(tmp_path):
    fixture = Path(__file__).parents[1] / "fixtures" / "format-1"
    arguments = [fixture / "fp32", "--reference-file", fixture / "reference.json", "--junit", tmp_path / "out.xml"]
    buffered = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    process = subprocess.Popen([*COMMAND, "check", *arguments], stdout=-1, stderr=-1, env=buffered)
    process.stdout.close()
    assert (process.wait(), without_stages(process.stderr.read().decode())) == (141, [])
    assert 'failures="0"' in (tmp_path / "out.xml").read_text()
