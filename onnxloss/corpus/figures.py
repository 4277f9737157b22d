"""The fields that `score` adds to a record. They are JSON values or arrays, so a journal or a worker can pass them on.

`per_token` and `per_word` are held as JSON text. As Python objects, a long text's would take ten times the memory.
"""

import base64
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from onnxloss import strict_json
from onnxloss.corpus.read.fields import Fields, merge
from onnxloss.corpus.spec import CHOICE_FIGURES, LISTS, NOTICES, ScoreSpec
from onnxloss.scoring.rows import arrays, measures, scores
from onnxloss.scoring.rows.answered import AnsweredText
from onnxloss.scoring.rows.results import LABEL_COUNTS
from onnxloss.scoring.text.row_notices import RowNotice
from onnxloss.scoring.text.tokenizer import Tokenizer

Figures = dict[str, Any]

_ARRAY_KEY = "_array"


@dataclass(frozen=True)
class ScoredRecord:
    fields: Fields  # the input's
    figures: Figures
    number: int  # its place in the input

    def as_dict(self) -> dict[str, Any]:
        lists = {name: json.loads(self.figures[name]) for name in LISTS if name in self.figures}
        return self._merged() | lists

    def json_parts(self) -> Iterator[bytes]:
        """Together they are one JSON object. msgspec would refuse an input field with half of a surrogate pair."""
        lists = {name: value for name, value in self.figures.items() if name in LISTS or isinstance(value, np.ndarray)}
        others = {name: value for name, value in self._merged().items() if name not in lists}
        yield strict_json.encode(others).removesuffix(b"}")
        for name, value in lists.items():
            yield f', "{name}": '.encode()
            yield value.encode() if name in LISTS else strict_json.encode_array(value)
        yield b"}"

    def _merged(self) -> dict[str, Any]:
        """An input field called `notices` makes way for ours in every row, also in those that have none."""
        merged = merge(self.fields, self.figures | {NOTICES: self.figures.get(NOTICES)})
        return {name: value for name, value in merged.items() if name != NOTICES or value}


def of_text(tokenizer: Tokenizer, text: AnsweredText, spec: ScoreSpec) -> Figures:
    own = spec.results.figures(tokenizer, text)
    figures = {name: own[name] for name in (*spec.totals, LABEL_COUNTS) if name in own}
    figures |= measures.of(tokenizer, text, spec.options)
    figures |= spec.label | (arrays.of(text, spec.options) if spec.arrays else {})
    for name, item_fields in spec.lists.items():
        list_items = scores.token_scores if name == "per_token" else scores.word_scores
        figures[name] = _as_json_list(list_items(tokenizer, text, spec.options), item_fields)
    return figures | _as_field(text.notices)


def of_choices(choices: Sequence[AnsweredText], spec: ScoreSpec) -> Figures:
    result = scores.to_choices(choices, spec.task)
    figures = {name: getattr(result, name) for name in CHOICE_FIGURES}
    return figures | spec.label | _as_field(scores.notices_of_choices(choices))


def dumps(value: Any) -> str:
    """For a journal or a worker. It is JSON, in which an array is its type, its shape and its bytes."""

    def pack(array: np.ndarray) -> dict[str, Any]:
        return {_ARRAY_KEY: [array.dtype.str, array.shape, base64.b64encode(array.tobytes()).decode()]}

    return json.dumps(value, default=pack)


def loads(text: str) -> Any:
    def unpack(found: dict[str, Any]) -> Any:
        if _ARRAY_KEY not in found:
            return found
        dtype, shape, content = found[_ARRAY_KEY]
        return np.frombuffer(bytearray(base64.b64decode(content)), dtype).reshape(shape)

    return json.loads(text, object_hook=unpack)


def notices_in(figures: Figures) -> list[RowNotice]:
    return [RowNotice(**notice) for notice in figures.get(NOTICES, ())]


def _as_field(notices: Sequence[RowNotice]) -> Figures:
    """Most rows have none, and lack the field."""
    return {NOTICES: list(map(vars, notices))} if notices else {}


def flattened(record: ScoredRecord, spec: ScoreSpec) -> Iterator[ScoredRecord]:
    """One record for each word or token."""
    shared = spec.label | _as_field(notices_in(record.figures))
    for index, item in enumerate(json.loads(record.figures[f"per_{spec.rows}"])):
        yield ScoredRecord(record.fields, {"row": record.number, "index": index, **item, **shared}, record.number)


def _as_json_list(items: Iterator[Any], field_names: list[str]) -> str:
    objects = ({name: getattr(item, name) for name in field_names} for item in items)
    encoded = msgspec.json.encode([msgspec.Raw(msgspec.json.encode(each)) for each in objects])
    return strict_json.without_controls(msgspec.json.format(encoded, indent=0).decode())
