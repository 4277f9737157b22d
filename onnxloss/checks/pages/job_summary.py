"""A verdict, a table and remarks as Markdown, for the summary of a CI job."""

import html
import re
from collections.abc import Sequence
from pathlib import Path

from onnxloss.store import staging


def to_markdown(verdict: str, table: Sequence[Sequence[str]], remarks: Sequence[str]) -> str:
    """The table's first line is its header."""
    lines = [f"| {' | '.join(map(_escape, cells))} |" for cells in table]
    lines.insert(1, "| --- " * len(table[0]) + "|")
    return "\n".join([f"### {_escape(verdict)}", "", *lines, "", *(f"- {_escape(remark)}" for remark in remarks), ""])


def ensure_appendable(path: Path | None) -> None:
    if path is not None and not path.is_file():  # appending needs no right to the folder
        staging.ensure_writable(path)


def append(path: Path, markdown: str) -> None:
    """Several steps of a job add to one summary."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", encoding="utf-8") as file:
        file.write(markdown)


def _escape(text: str) -> str:
    text = html.escape(text, quote=False).replace("\n", " ")
    return re.sub(r"([\\`*_\[\]|~$@#])", r"\\\1", text)
