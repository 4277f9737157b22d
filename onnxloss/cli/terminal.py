"""Results go to standard output; everything else goes to standard error."""

import dataclasses
import re
import shlex
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from onnxloss import notices, strict_json
from onnxloss.columns import align_columns
from onnxloss.progress import status

_BACKGROUNDS = (231, 230, 223, 222, 216, 209, 202, 160)  # of a terminal's 256 colours, from white to red
_BLACK_ON = "\x1b[38;5;16;48;5;{background}m"
_RESET = "\x1b[0m"
_ABOUT_PATH = {  # docs/architectures.md defines the paths
    "fused, packed": "Scoring will use fast attention, and put several short texts in one row",
    "fused": "Scoring will use fast attention, with a row for each text",
    "plain": "Scoring will run the model's own layers as they are, with a row for each text",
}
_NOT_PLAIN = re.compile(r"[^\t\n -~]")


def is_terminal() -> bool:
    return sys.stdout.isatty()


def as_text(text: str) -> str:
    """An escape in a user's text becomes the four characters \\x1b, so that the terminal does not obey it."""
    return _NOT_PLAIN.sub(lambda found: found[0] if found[0].isprintable() else repr(found[0])[1:-1], text)


def print_json(document: Any) -> None:
    print(strict_json.dumps(document, ascii_only=True))


def print_table(table: Sequence[Sequence[str]]) -> None:
    for line in align_columns(table):
        print(as_text(line))


def print_folder(folder: Path, as_json: bool) -> None:
    """Describe a folder that was just written."""
    from onnxloss.scoring import tasks
    from onnxloss.store import cache
    from onnxloss.store.manifest import TOKENIZER_FILE, read_manifest

    manifest = read_manifest(folder)
    path = manifest.capabilities.path
    if as_json:
        every_notice = list(dict.fromkeys(manifest.notices + notices.so_far()))
        print_json({"output": str(folder), "path": path, **dataclasses.asdict(manifest), "notices": every_notice})
        return
    size = cache.size_in_bytes(folder)
    print(as_text(f"Wrote {folder}: {size / 1e6:,.0f} MB in {manifest.precision}"))
    task = tasks.named(manifest.model.task)
    print(task.about or _ABOUT_PATH[path])
    parity, drift = manifest.parity, manifest.drift
    print(
        f"Matches {parity['against']} in {parity['cases']} test cases: the largest error in a loss is "
        f"{parity['worst_error']:.1e}, where {parity['tolerance']:.1e} is allowed"
    )
    if drift and "perplexity_change_percent" not in drift:
        change = drift["mean_token_loss_change"]
        print(
            f"A loss moved by {change:.2g} from fp32 on average, for {drift['tokens']} labels on {drift['measured_on']}"
        )
    elif drift:
        change = drift["perplexity_change_percent"]
        figure = task.figure_name("Perplexity")
        print(f"{figure} moved by {change:+z.2f}% from fp32 on {drift['tokens']} tokens of {drift['measured_on']}")
    for note in manifest.notes:
        status.info(note)
    if TOKENIZER_FILE in manifest.files:
        print(as_text(f"Next: onnxloss {task.example.format(folder=_quoted(str(folder)))}"))
    else:
        labels = task.example_labels
        print(as_text(f"Next, in Python: onnxloss.load({str(folder)!r}).loss(input_ids=[[1, 2, 3]]{labels})"))


def _quoted(argument: str) -> str:
    """As this system's shell needs it. cmd.exe knows only double quotes."""
    return subprocess.list2cmdline([argument]) if sys.platform == "win32" else shlex.quote(argument)


def shaded(tokens: Iterable[tuple[str, float | None]]) -> str:
    """Each token's text, on a background that darkens with its loss."""
    from onnxloss.checks.pages.page import shade

    parts = []
    for text, loss in tokens:
        lines = as_text(text).split("\n")
        if loss is not None:  # line by line, or the colour would run to the edge of the screen
            colour = _BLACK_ON.format(background=_BACKGROUNDS[shade(loss)])
            lines = [f"{colour}{line}{_RESET}" if line else "" for line in lines]
        parts.append("\n".join(lines))
    return "".join(parts)
