"""The name `wikitext2`: the WikiText-2 test set from the Hub, in the form that a protocol wants."""

import re
from pathlib import Path

from onnxloss.corpus.files import Input
from onnxloss.corpus.reader import Reader, ReadOptions
from onnxloss.errors import OnnxLossError, require
from onnxloss.store import hub

NAME = "wikitext2"
REPOSITORY = "Salesforce/wikitext"
FILE = "wikitext-2-raw-v1/test-00000-of-00001.parquet"
_TITLE = re.compile(r" = [^=].* = \n")


def is_named(name: str) -> bool:
    return name == NAME and not Path(name).exists()


def documents(protocol: str) -> list[str]:
    require("parquet", f"The {NAME} set", "pyarrow")
    if (path := hub.fetch(REPOSITORY, FILE, repo_type="dataset")) is None:
        raise OnnxLossError(f"{REPOSITORY} no longer has {FILE}. Download WikiText-2, and give its file.")
    rows = list(Reader([Input(FILE, path)], ReadOptions()).texts())
    if protocol in ("run-clm", "evaluate"):
        return rows if protocol == "run-clm" else [row for row in rows if row]
    raw = [row or " \n" for row in rows]  # the Hub's rows drop the original's blank lines
    if protocol == "llama.cpp":
        return ["".join(raw)]
    if protocol != "lm-eval":
        return ["\n\n".join(rows)]
    starts = [index for index, line in enumerate(raw) if _TITLE.fullmatch(line)]
    articles = ["".join(raw[start:stop]) for start, stop in zip(starts, [*starts[1:], None], strict=False)]
    return [article.removesuffix("\n") for article in articles[:-1]] + articles[-1:]
