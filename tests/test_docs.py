"""Every snippet of the README and the docs, with the real models: `make test-docs`.

`pip install` lines are left to `make test-install`, and CUDA ones to `make test-cuda`.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from onnxloss.checks.cases import PROSE

pytestmark = pytest.mark.docs
ROOT = Path(__file__).parents[1]
SNIPPET = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
OURS = re.compile(
    r"\[\d+:\d\d\] |Preparing |Scored |Already finished|[A-Z][a-z]+ [a-z]+: [\d,]+"
)  # notices, and progress
PAGES = [
    page for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))) if SNIPPET.search(page.read_text())
]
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
    (folder / "text.txt").write_text("\n\n".join(PROSE[:2] * 10), encoding="utf-8")
    (folder / "corpus.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in PROSE))
    stand_in(folder / "allenai" / "ai2_arc", "ARC-Easy", QUESTION)
    stand_in(folder / "EleutherAI" / "lambada_openai", "default", {"text": PROSE[0].rstrip(".")})
    return folder


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_snippet_runs(page, home):
    python = Path(os.environ["TRAIN_PYTHON"] if page.name == "training.md" else sys.executable)
    environment = os.environ | {
        "PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}",
        "HF_DATASETS_CACHE": str(home / "datasets"),
        "RAY_USAGE_STATS_ENABLED": "0",
    }
    for language, code in SNIPPET.findall(page.read_text()):
        lines = [line for line in code.splitlines() if not re.search("^pip install|--provider cuda", line)]
        program = {"sh": ["sh", "-e"], "python": [python]}[language]
        result = subprocess.run(
            [*program, "-c", "\n".join(lines)], cwd=home, env=environment, capture_output=True, text=True
        )
        print(code, result.stdout, result.stderr, sep="\n")
        assert result.returncode == 0
        if language == "sh":
            assert [line for line in result.stderr.splitlines() if not OURS.match(line)] == []
        for promised in re.findall(r"# loss ([\d.]+)", code):
            assert promised in result.stdout
