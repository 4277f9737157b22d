"""Every snippet of the README and the docs, with the real models: `make test-docs`.

A `text` block shows what the snippet before it prints. `pip install` lines are left to `make test-install`, and CUDA
ones to `make test-cuda`.
"""

import contextlib
import json
import os
import pty
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from onnxloss.checks.parity.cases import PROSE
from support import llama_cpp, servers

ROOT = Path(__file__).parents[1]
SNIPPET = re.compile(r"^```(sh|python)\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.DOTALL | re.MULTILINE)
# What a command may write to standard error, beside what its page shows: notices, and progress.
OURS = re.compile(r"\[\d+:\d\d\] |Preparing |Scored |Perplexity: |Took |Already finished|[A-Z][a-z]+ [a-z]+: [\d,]+")
NUMBER = re.compile(r"[-+]?\d+(?:,\d{3})*(?:\.\d+)?(?:e-\d+)?")
TIMING = re.compile(r"\d s\b|a second")
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
QUICK = ("README.md", "graph.md", "python.md", "score.md", "surprisal.md")  # they need only gpt2
USUAL_URL = "http://127.0.0.1:8000"
QUESTION = {
    "id": "1",
    "question": "What melts in the sun?",
    "choices": {"text": ["ice", "granite"], "label": ["A", "B"]},
    "answerKey": "A",
}


def stand_in(folder, config, row):
    """`datasets` takes a folder with a data set's name in place of the Hub's."""
    folder.mkdir(parents=True)
    (folder / "rows.jsonl").write_text(f"{json.dumps(row)}\n" * 3)
    splits = [{"split": split, "path": "rows.jsonl"} for split in ("train", "validation", "test")]
    card = {"configs": [{"config_name": config, "data_files": splits}]}
    (folder / "README.md").write_text(f"---\n{json.dumps(card)}\n---\n")


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """The files that the snippets name. The README runs first, and makes the folders that later pages use."""
    folder = tmp_path_factory.mktemp("docs")
    shutil.copytree(ROOT / "examples" / "data", folder, dirs_exist_ok=True)
    (folder / "text.txt").write_text("\n\n".join(PROSE[:2] * 10), encoding="utf-8")
    (folder / "corpus.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in PROSE))
    stand_in(folder / "allenai" / "ai2_arc", "ARC-Easy", QUESTION)
    stand_in(folder / "EleutherAI" / "lambada_openai", "default", {"text": PROSE[0].rstrip(".")})
    return folder


def make_quantised_smols(home):
    """As the guide to release gates says that its reader has."""
    from auto_round import AutoRound

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    with tempfile.TemporaryDirectory() as scratch:
        shutil.move(llama_cpp.quantise(llama_cpp.from_the_hub(name, Path(scratch)), "Q4_0"), home / "smol-Q4_0.gguf")
    maker = AutoRound(name, bits=4, group_size=64, sym=False, iters=0, disable_opt_rtn=True, device_map="cpu")
    maker.quantize()
    maker.save_quantized(str(home / "smol-awq"), format="auto_awq")


def run(language, code, home):
    """Returns the status and both outputs. Standard output is a terminal, as it is for a reader."""
    python = Path(os.environ["TRAIN_PYTHON"] if "onnxloss train" in code else sys.executable)
    environment = os.environ | {
        "PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}",
        "HF_DATASETS_CACHE": str(home / "datasets"),
        "RAY_USAGE_STATS_ENABLED": "0",
        "COLUMNS": "120",
        "TERM": "dumb",
    }
    lines = [line for line in code.splitlines() if not re.search("^pip install|--provider cuda", line)]
    command = [*{"sh": ["sh", "-e"], "python": [python]}[language], "-c", "\n".join(lines)]
    screen, terminal = pty.openpty()
    printed = b""
    with tempfile.TemporaryFile("w+") as stderr:
        with subprocess.Popen(command, cwd=home, env=environment, stdout=terminal, stderr=stderr) as process:
            os.close(terminal)
            with contextlib.suppress(OSError):  # that is how a terminal ends
                while part := os.read(screen, 65536):
                    printed += part
        os.close(screen)
        stderr.seek(0)
        return process.returncode, printed.decode(), stderr.read()


def says_the_same(shown, printed, checks_numbers):
    if NUMBER.sub("#", shown).split() != NUMBER.sub("#", printed).split():
        return False
    if not checks_numbers or TIMING.search(shown):
        return True
    for expected, found in zip(NUMBER.findall(shown), NUMBER.findall(printed), strict=True):
        decimals = len(expected.partition(".")[2])
        near = pytest.approx(float(expected.replace(",", "")), rel=1e-4, abs=1.5 * 10**-decimals if decimals else 0)
        if float(found.replace(",", "")) != near:
            return False
    return True


@pytest.mark.docs
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.quick] if page.name in QUICK else [])
        for page in PAGES
        if SNIPPET.search(page.read_text())
    ],
)
def test_each_snippet_prints_what_its_page_shows(page, home, request):
    if page.name == "release-gates.md":
        make_quantised_smols(home)
    url = USUAL_URL
    for language, code, shown in SNIPPET.findall(page.read_text()):
        if serve := re.search("^onnxloss serve (.*)", code, re.MULTILINE):  # it runs on, at a port that is free
            request.addfinalizer((stack := contextlib.ExitStack()).close)
            url = stack.enter_context(servers.serving(*serve[1].split())).url
            continue
        status, stdout, stderr = run(language, code.replace(USUAL_URL, url), home)
        print(code, stdout, stderr, sep="\n")
        assert status == 0
        shown_lines, printed_lines = shown.splitlines(), [*stdout.splitlines(), *stderr.splitlines()]
        checks_numbers = "int8" not in code  # its figures depend on the processor
        for line in shown_lines:
            assert any(says_the_same(line, printed, checks_numbers) for printed in printed_lines), line
        if language == "sh":
            for printed in stderr.splitlines():
                assert OURS.match(printed) or any(says_the_same(line, printed, False) for line in shown_lines)
        for promised in re.findall(r"# loss ([\d.]+)", code):
            assert promised in stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_leads_to_a_file_and_a_heading(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", SNIPPET.sub("", page.read_text())):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
