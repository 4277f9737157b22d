"""Measured tables, written into the docs between markers."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"


def markdown(header, rows):
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in [header, ["---"] * len(header), *rows])


def write_section(page, name, text):
    path = DOCS / page
    pattern = re.compile(rf"(<!-- {name} -->\n).*?(<!-- end -->)", re.DOTALL)
    content, count = pattern.subn(lambda match: f"{match[1]}{text}\n{match[2]}", path.read_text())
    if count != 1:
        raise SystemExit(f"{path} has no section marked {name}")
    path.write_text(content)
