"""Measured tables, written into the docs between markers."""

import re
from pathlib import Path

from benchmarks import timing

DOCS = Path(__file__).parents[1] / "docs"


def markdown(header, rows):
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in [header, ["---"] * len(header), *rows])


def read_rows(page, name):
    """The cells of a section that holds one table, without its header."""
    table = (DOCS / page).read_text().split(f"<!-- {name} -->\n")[1].split("<!-- end -->")[0]
    return [line[2:-2].split(" | ") for line in table.splitlines()[2:]]


def publish(name, table, page=None):
    """Print a table of timings, and write it into the docs, under the machine that it was measured on."""
    print(text := f"{timing.machine()}.\n\n{table}", flush=True)
    pages = (own for own in ("performance.md", "more-benchmarks.md") if f"<!-- {name} -->" in (DOCS / own).read_text())
    write_section(page or next(pages, "performance.md"), name, text)


def write_section(page, name, text):
    path = DOCS / page
    pattern = re.compile(rf"(<!-- {name} -->\n).*?(<!-- end -->)", re.DOTALL)
    content, count = pattern.subn(lambda match: f"{match[1]}{text}\n{match[2]}", path.read_text())
    if count != 1:
        raise SystemExit(f"{path} has no section marked {name}")
    path.write_text(content)
