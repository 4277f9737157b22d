"""The fields that `score` adds to a record. They are plain JSON values, so a journal or a worker can pass them on.

`per_token` and `per_word` are held as JSON text. As Python objects, a long text's would take ten times the memory.
"""

import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from onnxloss import strict_json
from onnxloss.corpus.fields import Fields, merge
from onnxloss.corpus.task import LISTS, TOTALS, Task
from onnxloss.scoring import scores
from onnxloss.scoring.texts import AnsweredText
from onnxloss.scoring.tokenizer import Tokenizer

Figures = dict[str, Any]

_ITEMS_AT_A_TIME = 4096


@dataclass(frozen=True)
class ScoredRecord:
    fields: Fields  # the input's
    figures: Figures

    def as_dict(self) -> dict[str, Any]:
        lists = {name: json.loads(self.figures[name]) for name in LISTS if name in self.figures}
        return merge(self.fields, self.figures | lists)

    def json_parts(self) -> Iterator[bytes]:
        """Together they are one JSON object."""
        lists = {name: self.figures[name] for name in LISTS if name in self.figures}
        others = {name: value for name, value in merge(self.fields, self.figures).items() if name not in lists}
        yield strict_json.encode(others).removesuffix(b"}")
        for name, json_text in lists.items():
            yield f', "{name}": '.encode()
            yield json_text.encode()
        yield b"}"


def of_text(tokenizer: Tokenizer, text: AnsweredText, task: Task) -> Figures:
    total = scores.total(text.values)
    figures = {name: getattr(total, name) for name in TOTALS} | task.label
    for name, item_fields in task.lists.items():
        list_items = scores.token_scores if name == "per_token" else scores.word_scores
        figures[name] = _as_json_list(list_items(tokenizer, text, task.options), item_fields)
    return figures


def flattened(record: ScoredRecord, row_number: int, task: Task) -> Iterator[ScoredRecord]:
    """One record for each word or token."""
    for index, item in enumerate(json.loads(record.figures[f"per_{task.rows}"])):
        yield ScoredRecord(record.fields, {"row": row_number, "index": index, **item, **task.label})


def _as_json_list(items: Iterator[Any], field_names: list[str]) -> str:
    def as_object(item: Any) -> dict[str, Any]:
        values = {name: getattr(item, name) for name in field_names}
        return values | {"top": list(map(vars, values["top"]))} if values.get("top") else values

    parts = ["["]
    while group := list(itertools.islice(items, _ITEMS_AT_A_TIME)):
        parts.append((", " if len(parts) > 1 else "") + strict_json.dumps(list(map(as_object, group)))[1:-1])
    return "".join([*parts, "]"])
