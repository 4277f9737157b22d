"""Results go to standard output; everything else goes to standard error."""

import contextlib
import dataclasses
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from onnxloss import strict_json
from onnxloss.columns import align_columns
from onnxloss.progress import status

_BACKGROUNDS = (231, 230, 223, 222, 216, 209, 202, 160)  # of a terminal's 256 colours, from white to red
_BLACK_ON = "\x1b[38;5;16;48;5;{background}m"
_RESET = "\x1b[0m"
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
    from onnxloss.store import cache
    from onnxloss.store.manifest import read_manifest

    manifest = read_manifest(folder)
    path = manifest.capabilities.path
    if as_json:
        print_json({"output": str(folder), "path": path, **dataclasses.asdict(manifest)})
        return
    size = cache.size_in_bytes(folder)
    print(as_text(f"Wrote {folder} ({manifest.options.precision}, {size / 1e6:,.0f} MB, {path})"))
    parity, drift = manifest.parity, manifest.drift
    print(
        f"Matches {parity['against']} in {parity['cases']} cases: worst error {parity['worst_error']:.1e}, "
        f"tolerance {parity['tolerance']:.1e}"
    )
    if drift:
        change = drift["perplexity_change_percent"]
        print(f"Perplexity moved by {change:+.2f}% from fp32 on {drift['tokens']} tokens of {drift['measured_on']}")
    for note in manifest.notes:
        status.info(note)


def shaded(tokens: Iterable[tuple[str, float | None]]) -> str:
    """Each token's text, on a background that darkens with its loss."""
    from onnxloss.checks.page import shade

    parts = []
    for text, loss in tokens:
        lines = as_text(text).split("\n")
        if loss is not None:  # line by line, or the colour would run to the edge of the screen
            colour = _BLACK_ON.format(background=_BACKGROUNDS[shade(loss)])
            lines = [f"{colour}{line}{_RESET}" if line else "" for line in lines]
        parts.append("\n".join(lines))
    return "".join(parts)


@contextlib.contextmanager
def spinner(title: str) -> Iterator[None]:
    """For work whose length is not known."""
    if not sys.stderr.isatty():
        yield
        return
    from rich.console import Console
    from rich.text import Text

    with Console(file=sys.stderr).status(Text(as_text(title))):
        yield
