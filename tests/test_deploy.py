"""The examples that need no Python, against PyTorch. `make test-deploy` installs their libraries."""

import functools
import http.server
import math
import os
import re
import shutil
import subprocess
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import transformers

import onnxloss
from support import chromium, truth

pytestmark = pytest.mark.deploy

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples"
ONNXRUNTIME = Path(os.environ.get("ONNXRUNTIME_PREFIX", ROOT / ".venv-cpp"))
SENTENCE = "here is an example of gpt2 model"
AWKWARD = "  It's <b>naïve</b> &amp; 港 🚢 ,\n\nisn't it?<|endoftext|><img src=x> 1234 "


@pytest.fixture(scope="module")
def distilgpt2():
    return SimpleNamespace(
        folder=onnxloss.load("distilgpt2").folder,
        torch=transformers.AutoModelForCausalLM.from_pretrained("distilgpt2").eval(),
        words=transformers.AutoTokenizer.from_pretrained("distilgpt2"),
    )


def run(*command):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300)


def node(made, text):
    return run("node", EXAMPLES / "javascript" / "perplexity.js", made.folder, text)


def matches_pytorch(result, made, ids):
    assert result.returncode == 0, result.stderr
    figures = {name: float(value) for name, value in map(str.split, result.stdout.splitlines())}
    assert figures["loss"] == pytest.approx(truth.losses(made.torch, ids).mean(), abs=1e-4)
    assert figures["tokens"] == len(ids) - 1
    return figures


def is_refused(result, message):
    assert (result.returncode, result.stdout) == (1, "") and message in result.stderr, result.stderr


@pytest.mark.parametrize("text", [SENTENCE, AWKWARD], ids=["sentence", "awkward"])
def test_node_gives_the_perplexity_of_pytorch_and_of_the_command(text, distilgpt2, cli):
    ids = distilgpt2.words(text).input_ids
    perplexity = matches_pytorch(node(distilgpt2, text), distilgpt2, ids)["perplexity"]
    assert perplexity == pytest.approx(math.exp(truth.losses(distilgpt2.torch, ids).mean()), rel=2e-4)
    ours = cli("perplexity", distilgpt2.folder, "--text", text, "--json").json()
    assert perplexity == pytest.approx(ours["perplexity"], rel=2e-4)


@pytest.mark.parametrize(("text", "plain"), [("the cat sat",) * 2, ("<s>the cat sat", "the cat sat"), ("a", "a")])
def test_node_puts_bos_in_front_once(text, plain, mistral):
    ids = mistral.words(plain).input_ids
    assert ids[0] == mistral.words.bos_token_id
    matches_pytorch(node(mistral, text), mistral, ids)


def test_node_scores_a_full_context_and_refuses_more(mistral):
    context = mistral.torch.config.max_position_embeddings
    ids = mistral.words("~" * (context - 1)).input_ids
    assert len(ids) == context
    matches_pytorch(node(mistral, "~" * (context - 1)), mistral, ids)
    is_refused(node(mistral, "~" * context), f"has {context + 1} tokens, and the model takes at most {context}")


@pytest.mark.parametrize("text", ["", "a"])
def test_node_refuses_a_text_with_nothing_to_score(text, gpt2):
    is_refused(node(gpt2, text), "at least 2 tokens")


@pytest.mark.parametrize("character", ["\x85", "\ufeff"])
def test_node_refuses_what_its_tokenizer_splits_otherwise(character, gpt2):
    is_refused(node(gpt2, f"the {character}cat"), f"U+{ord(character):04X}")


@pytest.fixture(scope="module")
def cpp(tmp_path_factory):
    program, libraries = tmp_path_factory.mktemp("cpp") / "loss", ONNXRUNTIME / "lib"
    flags = ["-std=c++17", f"-I{ONNXRUNTIME}/include/onnxruntime/core/session"]
    flags += [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lonnxruntime"]
    built = run("c++", EXAMPLES / "cpp" / "loss.cpp", "-o", program, *flags)
    assert built.returncode == 0, built.stderr
    return lambda made, ids: run(program, made.folder, *ids)


def test_cpp_gives_the_loss_of_pytorch(cpp, distilgpt2):
    ids = distilgpt2.words(SENTENCE).input_ids
    matches_pytorch(cpp(distilgpt2, ids), distilgpt2, ids)


def test_cpp_refuses_what_it_cannot_score(cpp, gpt2):
    is_refused(cpp(gpt2, [5]), "at least 2 ids")
    is_refused(cpp(gpt2, [5, "6x"]), "6x is no token id")
    is_refused(cpp(gpt2, [5, gpt2.torch.config.vocab_size]), "")
    is_refused(cpp(gpt2, [5] * (gpt2.torch.config.n_positions + 1)), "")


def test_both_programs_refuse_a_graph_that_does_not_shift(cpp, exported):
    made = exported("gpt2", shift=False)
    is_refused(node(made, "the cat sat"), "--no-shift")
    is_refused(cpp(made, [5, 6, 7]), "--no-shift")


@pytest.fixture
def url(distilgpt2, tmp_path):
    site = tmp_path / "site"
    for name in ("browser", "javascript"):
        shutil.copytree(EXAMPLES / name, site / name, ignore=shutil.ignore_patterns("node_modules", "model"))
    (site / "browser" / "node_modules").symlink_to(EXAMPLES / "browser" / "node_modules")
    (site / "browser" / "model").symlink_to(distilgpt2.folder)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=site)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/browser/"
        server.shutdown()


@pytest.fixture
def browser(tmp_path):
    with chromium.running(tmp_path) as process:
        yield process


def test_the_page_scores_typed_text_as_pytorch_does(url, browser, distilgpt2):
    page = chromium.Page(browser, url)
    assert page.status() == "Ready."
    for text in (SENTENCE, AWKWARD):
        expected = truth.losses(distilgpt2.torch, distilgpt2.words(text).input_ids)
        status = page.score(text)
        assert status.startswith("Perplexity"), status
        perplexity, loss, count = map(float, re.findall(r"[\d.]+", status))
        assert perplexity == pytest.approx(math.exp(expected.mean()), rel=2e-4)
        assert loss == pytest.approx(expected.mean(), abs=1e-4) and count == len(expected)
        first, *losses = page.texts("#tokens small")
        assert first == "-" and list(map(float, losses)) == pytest.approx(expected, abs=1e-3)
        assert "".join(page.texts("#tokens span")) == text
        assert page.texts("#tokens span *, img, b") == []

    for text, message in [("here", "at least 2 tokens"), (" a" * 1025, "at most 1024")]:
        assert message in page.score(text) and page.texts("#tokens li") == []
    loaded = page.value("performance.getEntriesByType('resource').map((entry) => entry.name)")
    assert loaded and all(name.startswith(url.removesuffix("browser/")) for name in loaded)
