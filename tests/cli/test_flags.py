"""A flag takes effect, or is refused. One that can do no harm where it has no effect gets a warning."""

import pytest
import typer.main

from onnxloss.cli.main import app
from support import corpora

COMMANDS = typer.main.get_command(app).commands


@pytest.fixture
def run(cli, gpt2, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    corpora.write(tmp_path / "in.jsonl", 3)
    (tmp_path / "in.txt").write_text("the cat")
    names = {"MODEL": gpt2.folder, "SOURCE": gpt2.source}
    return lambda line, status: cli(*(names.get(word, word) for word in line.split()), status=status).err


@pytest.mark.parametrize("command", COMMANDS)
def test_no_first_value_of_a_flag_is_dropped_in_silence(cli, command):
    flags = [option for option in COMMANDS[command].params if option.opts[0].startswith("-") and not option.multiple]
    for option in flags:
        name = option.opts[0]
        twice = [name, *option.secondary_opts] if option.is_flag else [name, "1", name, "2"]
        if len(twice) > 1:
            names_fields = "field" in name or name in ("--choices", "--group-by")
            assert "more than once" in cli(command, *twice, "--help", status=2 if names_fields else 0).err


def test_the_same_value_twice_is_no_conflict(run):
    assert "more than once" not in run("score MODEL in.jsonl --field text --field text --bos --bos", 0)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("export SOURCE --revision step1000", "not from there"),
        ("compare MODEL MODEL in.txt --tokenizer SOURCE", "Leave out --tokenizer"),
        ("score MODEL in.txt --ray local --provider cuda:1", "with no number"),
        ("score MODEL in.jsonl --context-field=", "there is no field ''"),
        ("score MODEL in.jsonl --field=", "there is no field ''"),
    ],
)
def test_a_flag_that_cannot_be_honoured_is_refused(run, line, message):
    assert message in run(line, 2)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("perplexity MODEL in.txt --tf32", "--tf32 has no effect"),
        ("perplexity MODEL in.jsonl --unit line", "--unit is for plain text"),
        ("perplexity MODEL --text cats --skip-bad-rows", "--skip-bad-rows has no effect"),
        ("score MODEL in.txt --overwrite", "--overwrite has no effect"),
        ("check MODEL --max-length 8 --encoding cp1252", "--encoding has no effect"),
    ],
)
def test_a_flag_with_nothing_to_act_on_says_so(run, line, message):
    assert message in run(line, 0)


def test_a_page_that_a_finished_run_cannot_make(run):
    run("score MODEL in.jsonl -o out.jsonl --html a.html", 0)
    assert "Pass --overwrite" in run("score MODEL in.jsonl -o out.jsonl --html b.html", 2)
