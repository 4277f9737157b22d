"""The lowest versions that pyproject.toml admits. As a program, it prints them for the extras that it is given."""

import re
import sys
import tomllib
from pathlib import Path


def lowest(*extras):
    """Pins for the base package and these extras."""
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    wanted = project["dependencies"] + [line for extra in extras for line in project["optional-dependencies"][extra]]
    return [re.sub(r">=([\d.]+).*", r"==\1", line) for line in wanted if not line.startswith("onnxloss")]


if __name__ == "__main__":
    print(*lowest(*sys.argv[1:]))
