"""The name `wikitext2`: the WikiText-2 test set from the Hub, in the form that a protocol wants."""

import re
from collections.abc import Sequence
from pathlib import Path

from onnxloss.corpus.files import Input
from onnxloss.corpus.reader import Reader, ReadOptions
from onnxloss.errors import OnnxLossError, require
from onnxloss.store import hub

NAME = "wikitext2"
REPOSITORY = "Salesforce/wikitext"
FILE = "wikitext-2-raw-v1/test-00000-of-00001.parquet"
_TITLE = re.compile(r" = [^=].* = \n")


def is_chosen(names: Sequence[str]) -> bool:
    """A file of that name comes first."""
    if NAME not in names or Path(NAME).exists():
        return False
    if len(names) > 1:
        raise OnnxLossError(f"{NAME} is a whole data set. Give it alone.")
    return True


def fetch() -> Input:
    require("parquet", f"The {NAME} set", "pyarrow")
    instead = "Or download WikiText-2 yourself, and give its file."
    try:
        path = hub.fetch(REPOSITORY, FILE, repo_type="dataset")
    except OnnxLossError as error:
        raise OnnxLossError(f"Cannot fetch {NAME}: {error} {instead}") from error
    if path is None:
        raise OnnxLossError(f"{REPOSITORY} no longer has {FILE}. Upgrade onnxloss. {instead}")
    return Input(FILE, path)


def documents(protocol: str) -> list[str]:
    rows = list(Reader([fetch()], ReadOptions()).texts())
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
