"""The public evaluation sets, from the folder that ONNXLOSS_DATA names. docs/protocols.md lists its files."""

import json
import os
from pathlib import Path

MISSING = "skipped, because ONNXLOSS_DATA is not set"


def folder():
    return Path(os.environ["ONNXLOSS_DATA"]).resolve() if os.environ.get("ONNXLOSS_DATA") else None


def wikitext():
    return (folder() / "wiki.test.joined.txt").read_text(encoding="utf-8")


def rows(name, limit=None):
    with (folder() / name).open(encoding="utf-8") as file:
        return [json.loads(line) for line in file][:limit]
