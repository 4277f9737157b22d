"""The HTML page, in a real browser."""

import os
import re
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest
import torch

from onnxloss.checks.pages import passages
from support import corpora, truth
from support.chromium import BROWSER

HOSTILE = '</p><script>document.title = "ran"</script><img src=x onerror="alert(1)"> &amp; é'


class Document(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.hints, self.text = set(), [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.hints += [value for name, value in attributes if name == "title"]

    def handle_data(self, data):
        self.text += data


def rendered(path):
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", f"--user-data-dir={path.parent / 'profile'}"]
    flags += ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    result = subprocess.run([BROWSER, *flags, "--dump-dom", path.as_uri()], capture_output=True, text=True, timeout=120)
    return Document(result.stdout)


@pytest.mark.skipif(BROWSER is None, reason="Chromium is not on PATH")
@pytest.mark.parametrize("command", ["perplexity", "score", "compare"])
def test_text_stays_text_and_each_token_has_its_figures(command, gpt2, cli, tmp_path):
    models = [gpt2.folder] * (2 if command == "compare" else 1)
    cli(command, *models, "-", "--html", tmp_path / "page.html", input=HOSTILE)
    document = rendered(tmp_path / "page.html")
    assert HOSTILE in document.text
    assert "svg" in document.tags and not document.tags & {"script", "img", "link"}
    expected = truth.losses(gpt2.torch, gpt2.words(HOSTILE).input_ids)
    shown = [float(hint.split()[1].rstrip(",")) for hint in document.hints[-len(expected) :]]
    assert shown == pytest.approx(expected, abs=0.006)


def test_a_long_corpus_gives_a_bounded_page_that_says_so(gpt2, cli, tmp_path):
    cli("perplexity", gpt2.folder, corpora.write(tmp_path / "in.jsonl", 2500), "--html", tmp_path / "page.html")
    document = Document((tmp_path / "page.html").read_text())
    assert f"The first {passages.SHOWN_TOKENS:,} of" in document.text
    assert len(document.hints) < passages.SHOWN_TOKENS + 300


def test_a_comparison_opens_with_its_verdict_and_shades_by_kl(gpt2, longrope, cli, tmp_path):
    text, page = corpora.texts(1)[0], tmp_path / "page.html"
    cli("compare", gpt2.folder, longrope.folder, "-", "--max-kl", 0.01, "--html", page, input=text, status=1)
    source = page.read_text()
    opening = Document(source.partition("</style>")[2]).text.strip().splitlines()[0]
    assert opening == f"FAILED: {longrope.folder.name} did not pass against {gpt2.folder.name}."

    p, q = (truth.logits(made.torch, gpt2.words(text).input_ids)[:-1].log_softmax(-1) for made in (gpt2, longrope))
    kl = torch.nn.functional.kl_div(q, p, log_target=True, reduction="none").sum(-1).numpy()
    darkest = float(re.search(r"([\d.]+) nats or more", source)[1])
    shades = [int(shade) for shade in re.findall(r'class="s(\d)" title', source)[-len(kl) :]]
    assert shades == pytest.approx(7 * np.minimum(kl / darkest, 1), abs=0.501) and len(set(shades)) > 1
