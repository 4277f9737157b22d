"""The page at /, in Chromium."""

import math
import re

import pytest

from support import chromium, servers, truth

pytestmark = [pytest.mark.slow, pytest.mark.skipif(chromium.BROWSER is None, reason="Chromium is not on PATH")]
TEXT = "the <img src=x onerror=alert(1)> cat\n  <b>sat</b> 😀"


def press(page, key, code):
    for kind in ("rawKeyDown", "keyUp"):
        page.call("Input.dispatchKeyEvent", type=kind, key=key, windowsVirtualKeyCode=code)


def shown(page):
    """The chosen token's bits, and its alternatives' percentages."""
    bits = float(re.search(r": ([\d.]+) bits", page.texts("#summary")[0])[1])
    return bits, [float(cell.removesuffix("%")) for cell in page.texts("#alternatives td:last-child")]


def test_a_text_is_shaded_and_has_alternatives_by_mouse_and_keyboard(chat, tmp_path):
    ids = chat.words(TEXT).input_ids
    bits = truth.losses(chat.torch, ids) / math.log(2)
    percent = 100 * truth.logits(chat.torch, ids).softmax(-1).topk(5).values.numpy()

    def expected(index):
        return pytest.approx(bits[index], abs=0.01), pytest.approx(percent[index], abs=0.01)

    with (
        servers.serving(chat.folder, "--api-key", "k3y", "--name", "<i>m</i>") as server,
        chromium.running(tmp_path) as browser,
    ):
        page = chromium.Page(browser, server.url)
        assert page.status() == "Enter the server's key."
        page.value("document.getElementById('key').value = 'k3y'")
        perplexity = float(re.match(r"Perplexity ([\d.]+)", page.score(TEXT))[1])
        assert perplexity == pytest.approx(2 ** bits.mean(), abs=0.1)
        assert "".join(page.texts("#tokens span")) == TEXT and page.texts("#tokens span *, img, b, i") == []

        colours = page.value(
            "[...document.querySelectorAll('#tokens span')].map((own) => getComputedStyle(own).backgroundColor)"
        )
        opacities = [float(re.findall(r"[\d.]+", colour)[3]) for colour in colours]
        wanted = [*bits[:-4], bits[-4:].sum()]  # the emoji is four tokens
        assert opacities == pytest.approx([0.75 * min(own / 16, 1) for own in wanted], abs=0.01)

        press(page, "Tab", 9)  # to the button
        press(page, "Tab", 9)
        press(page, "ArrowRight", 39)
        press(page, "ArrowRight", 39)
        assert page.value("document.activeElement.dataset.index") == "2" and shown(page) == expected(2)
        page.value("document.querySelectorAll('#tokens span')[7].scrollIntoView()")
        box = page.value("document.querySelectorAll('#tokens span')[7].getBoundingClientRect().toJSON()")
        page.call("Input.dispatchMouseEvent", type="mouseMoved", x=box["x"] + 2, y=box["y"] + 5)
        assert shown(page) == expected(7)

        loaded = page.value("performance.getEntriesByType('resource').map((entry) => entry.name)")
        assert loaded and all(name.startswith(server.url) for name in loaded)
