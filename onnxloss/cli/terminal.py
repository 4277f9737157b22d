"""Results go to standard output; everything else goes to standard error."""

import contextlib
import dataclasses
import json
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from onnxloss.columns import align_columns
from onnxloss.progress import status

_BACKGROUNDS = (231, 230, 223, 222, 216, 209, 202, 160)  # of a terminal's 256 colours, from white to red
_BLACK_ON = "\x1b[38;5;16;48;5;{background}m"
_RESET = "\x1b[0m"


def is_terminal() -> bool:
    return sys.stdout.isatty()


def print_json(document: Any) -> None:
    print(json.dumps(_with_null_for_infinity(document), allow_nan=False))


def print_table(table: Sequence[Sequence[str]]) -> None:
    for line in align_columns(table):
        print(line)


def print_folder(folder: Path, as_json: bool) -> None:
    """Describe a folder that was just written."""
    from onnxloss.store import cache
    from onnxloss.store.manifest import read_manifest

    manifest = read_manifest(folder)
    path = manifest.capabilities.path
    if as_json:
        print_json({"output": str(folder), "path": path, **dataclasses.asdict(manifest)})
        return
    print(f"Wrote {folder} ({manifest.options.precision}, {cache.size_in_bytes(folder) / 1e6:,.0f} MB, {path})")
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
        lines = [_with_controls_spelt_out(line) for line in text.split("\n")]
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

    with Console(file=sys.stderr).status(Text(title)):
        yield


def _with_controls_spelt_out(line: str) -> str:
    """An escape in a user's text becomes the four characters \\x1b, so that the terminal does not obey it."""
    characters = []
    for character in line:
        is_harmless = character.isprintable() or character == "\t"
        characters.append(character if is_harmless else repr(character).strip("'"))
    return "".join(characters)


def _with_null_for_infinity(value: Any) -> Any:
    """JSON has neither infinity nor NaN."""
    if isinstance(value, dict):
        return {key: _with_null_for_infinity(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_null_for_infinity(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
