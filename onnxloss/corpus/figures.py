"""The fields that `score` adds to a record. They are plain JSON values, so a journal or a worker can pass them on.

`per_token` and `per_word` are held as JSON text. As Python objects, a long text's would take ten times the memory.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from onnxloss import strict_json
from onnxloss.corpus.fields import Fields, merge
from onnxloss.runtime.runner import TargetValues
from onnxloss.scoring import scores
from onnxloss.scoring.texts import PreparedText, ScoreOptions
from onnxloss.scoring.tokenizer import Tokenizer

Figures = dict[str, Any]

TOTALS = ("nll", "tokens", "loss", "perplexity")  # every scored record gets these
LISTS = ("per_token", "per_word")
_ITEMS_AT_A_TIME = 4096


@dataclass(frozen=True)
class ScoredRecord:
    fields: Fields  # the input's
    figures: Figures

    def json_parts(self) -> Iterator[bytes]:
        """Together they are one JSON object."""
        lists = {name: self.figures[name] for name in LISTS if name in self.figures}
        others = {name: value for name, value in merge(self.fields, self.figures).items() if name not in lists}
        yield strict_json.encode(others).removesuffix(b"}")
        for name, json_text in lists.items():
            yield f', "{name}": '.encode()
            yield json_text.encode()
        yield b"}"


def item_fields(options: ScoreOptions) -> dict[str, list[str]]:
    """For each list that is asked for, the fields of its items. A `TokenScore` has more, which hold None."""
    asked = {}
    if options.lists_tokens:
        names = (field.name for field in dataclasses.fields(scores.TokenScore))
        not_asked = [name for name in ("rank", "entropy") if not getattr(options, name)]
        asked["per_token"] = [name for name in names if name not in not_asked]
    if options.per_word:
        asked["per_word"] = [field.name for field in dataclasses.fields(scores.WordScore)]
    return asked


def of_text(tokenizer: Tokenizer, text: PreparedText, values: TargetValues, options: ScoreOptions) -> Figures:
    total = scores.total(values)
    figures = {name: getattr(total, name) for name in TOTALS}
    if options.lists_tokens:
        token_scores = scores.token_scores(tokenizer, text, values, options)
        figures["per_token"] = _as_json_list(token_scores, item_fields(options)["per_token"])
    if options.per_word:
        figures["per_word"] = _as_json_list(scores.word_scores(text, values["loss"]), item_fields(options)["per_word"])
    return figures


def _as_json_list(items: Iterator[Any], field_names: list[str]) -> str:
    parts = ["["]
    while group := list(itertools.islice(items, _ITEMS_AT_A_TIME)):
        as_list = strict_json.dumps([{name: getattr(item, name) for name in field_names} for item in group])
        parts.append((", " if len(parts) > 1 else "") + as_list[1:-1])
    return "".join([*parts, "]"])
