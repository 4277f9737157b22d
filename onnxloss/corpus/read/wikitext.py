"""The name `wikitext2`: the WikiText-2 test set from the Hub, in the form that a protocol wants."""

import re
from collections.abc import Sequence
from pathlib import Path

from onnxloss.corpus.read.reader import Reader
from onnxloss.corpus.read.sources import InputFile
from onnxloss.errors import OnnxLossError, require
from onnxloss.options.reading import ReadOptions
from onnxloss.scoring.perplexity.protocols import WikiTextForm
from onnxloss.store import hub

NAME = "wikitext2"
REPOSITORY = "Salesforce/wikitext"
FILE = "wikitext-2-raw-v1/test-00000-of-00001.parquet"
_ARTICLE_TITLE = re.compile(r" = [^=].* = \n")  # a section's has more equals signs


def is_chosen(names: Sequence[str]) -> bool:
    """Whether the user's inputs mean the data set. A file of that name comes first."""
    if NAME not in names or Path(NAME).exists():
        return False
    if len(names) > 1:
        raise OnnxLossError(f"{NAME} is a whole data set. Give it alone.")
    return True


def fetch() -> InputFile:
    require("parquet", f"The {NAME} set", "pyarrow")
    instead = "Or download WikiText-2 yourself, and give its file."
    try:
        path = hub.fetch(REPOSITORY, FILE, repo_type="dataset")
    except OnnxLossError as error:
        raise OnnxLossError(f"Cannot fetch {NAME}: {error} {instead}") from error
    if path is None:
        raise OnnxLossError(f"{REPOSITORY} no longer has {FILE}. Upgrade onnxloss. {instead}")
    return InputFile(FILE, path)


def documents(form: WikiTextForm) -> list[str]:
    entries = list(map(str, Reader([fetch()], ReadOptions()).documents()))
    original_lines = [entry or " \n" for entry in entries]  # the Hub's copy has emptied the blank lines
    match form:
        case WikiTextForm.ENTRIES:
            return entries
        case WikiTextForm.NON_EMPTY_ENTRIES:
            return [entry for entry in entries if entry]
        case WikiTextForm.JOINED:
            return ["\n\n".join(entries)]
        case WikiTextForm.RAW_FILE:
            return ["".join(original_lines)]
        case WikiTextForm.ARTICLES:
            return _articles(original_lines)


def _articles(lines: list[str]) -> list[str]:
    """As in lm-eval's copy, where the line end between two articles belongs to neither."""
    starts = [index for index, line in enumerate(lines) if _ARTICLE_TITLE.fullmatch(line)]
    stops = [*starts[1:], len(lines)]
    articles = ["".join(lines[start:stop]) for start, stop in zip(starts, stops, strict=False)]
    return [article.removesuffix("\n") for article in articles[:-1]] + articles[-1:]
