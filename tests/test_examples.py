import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import transformers

from support import corpora, signatures, truth

pytestmark = pytest.mark.slow
EXAMPLES = Path(__file__).parents[1] / "examples"


def run(name, *arguments):
    return subprocess.check_output([sys.executable, EXAMPLES / name, *map(str, arguments)], text=True)


def losses(made, text, before=()):
    return truth.losses(made.torch, [*before, *made.words(text).input_ids])


def test_bare_session(gpt2):
    assert float(run("bare_session.py", gpt2.folder, "the cat")) == pytest.approx(
        losses(gpt2, "the cat").mean(), abs=1e-5
    )


def test_step_by_step(exported):
    made = exported("gpt2", with_past=True, shift=False, position_ids=True, int32=True)
    found = [float(line.split()[0]) for line in run("step_by_step.py", made.folder, "the cat sat down").splitlines()]
    assert found == pytest.approx([losses(made, "the cat sat down").mean()] * 2, abs=2e-5)


def test_two_graphs(tmp_path):
    found = float(run("two_graphs.py", signatures.write("plain", tmp_path), 5, 6, 7))
    assert found == pytest.approx(signatures.losses([5, 6, 7]).mean(), abs=1e-5)


def test_filter_corpus(gpt2, tmp_path):
    (tmp_path / "in.txt").write_text("\n".join(texts := corpora.texts(4)))
    best = sorted(texts, key=lambda text: losses(gpt2, text).mean())[:2]
    assert set(run("filter_corpus.py", gpt2.folder, tmp_path / "in.txt").splitlines()) == set(best)


def test_minimal_pairs(gpt2):
    expected = losses(gpt2, "Maria hurt itself.", [1]).sum() - losses(gpt2, "Maria hurt herself.", [1]).sum()
    assert float(run("minimal_pairs.py", gpt2.folder).splitlines()[1].split()[0]) == pytest.approx(expected, abs=1e-3)


def test_check_quantised(gpt2, exported, tmp_path):
    (tmp_path / "in.txt").write_text(text := corpora.texts(1)[0])
    printed = run("check_quantised.py", gpt2.folder, exported("gpt2", precision="int8").folder, tmp_path / "in.txt")
    assert float(printed.split()[0]) == pytest.approx(np.exp(losses(gpt2, text).mean()), rel=1e-4)


def test_parity_in_pytest(gpt2):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", EXAMPLES / "test_parity.py"]
    assert "1 passed" in subprocess.check_output(command, env={**os.environ, "MODEL": str(gpt2.folder)}, text=True)


@pytest.mark.train
def test_fine_tune(gpt2, tmp_path):
    (tmp_path / "in.txt").write_text(" ".join(texts := corpora.texts(100)))
    run("fine_tune.py", gpt2.source, tmp_path / "in.txt", tmp_path / "out")
    tuned = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert truth.losses(tuned, gpt2.words(texts[0]).input_ids).mean() < losses(gpt2, texts[0]).mean() - 1
