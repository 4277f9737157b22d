"""Results go to standard output; everything else goes to standard error."""

import contextlib
import dataclasses
import json
import logging
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

status = logging.getLogger("onnxloss.status")
_BACKGROUNDS = (231, 230, 223, 222, 216, 209, 202, 160)  # of the 256 colours, from white to red


def print_json(document: Any) -> None:
    print(json.dumps(_finite(document), allow_nan=False))


def print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def shaded(tokens: Iterable[tuple[str, float | None]]) -> str:
    """Text on a background that darkens with the loss. Control characters in it are shown, not obeyed."""
    from onnxloss.checks.page import shade

    parts = []
    for text, loss in tokens:
        lines = [
            "".join(c if c.isprintable() or c == "\t" else repr(c)[1:-1] for c in line) for line in text.split("\n")
        ]
        if loss is not None:
            lines = [line and f"\x1b[38;5;16;48;5;{_BACKGROUNDS[shade(loss)]}m{line}\x1b[0m" for line in lines]
        parts.append("\n".join(lines))
    return "".join(parts)


def is_terminal() -> bool:
    return sys.stdout.isatty()


def _finite(value: Any) -> Any:
    """JSON has no infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


@contextlib.contextmanager
def working(title: str) -> Iterator[None]:
    """A spinner, for work whose length is not known."""
    if not sys.stderr.isatty():
        yield
        return
    from rich.console import Console
    from rich.text import Text

    with Console(file=sys.stderr).status(Text(title)):
        yield


def print_folder(folder: Path, as_json: bool) -> None:
    from onnxloss.store import cache, manifest

    record = manifest.read(folder)
    if as_json:
        print_json({"output": str(folder), "path": record.capabilities.path, **dataclasses.asdict(record)})
        return
    print(
        f"Wrote {folder} ({record.options.precision}, {cache.size(folder) / 1e6:,.0f} MB, {record.capabilities.path})"
    )
    parity = record.parity
    print(
        f"Matches {parity['against']} in {parity['cases']} cases: worst error {parity['worst_error']:.1e}, "
        f"tolerance {parity['tolerance']:.1e}"
    )
    if drift := record.drift:
        change = drift["perplexity_change_percent"]
        print(f"Perplexity moved by {change:+.2f}% from fp32 on {drift['tokens']} tokens of {drift['measured_on']}")
    for note in record.notes:
        status.info(note)
