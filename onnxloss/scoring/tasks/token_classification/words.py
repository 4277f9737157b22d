"""Classify each word by its first token, as such models are trained.

A row is a list of words, or a text, which the tokenizer cuts into words. One that is too long is read in windows that
overlap by half, and each word is classified in the one where it is nearest to the middle.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxloss.errors import BadRowError, OnnxLossError
from onnxloss.graph.contract import IGNORE
from onnxloss.notices import Notice
from onnxloss.options.reading import ContentOptions
from onnxloss.options.scoring import ScoreOptions, WindowOptions
from onnxloss.scoring import arguments
from onnxloss.scoring.request import Request
from onnxloss.scoring.rows.answered import AnsweredText
from onnxloss.scoring.rows.examples import Example, Words, as_words
from onnxloss.scoring.rows.prepared import ContextAndText, PreparedText
from onnxloss.scoring.rows.results import FieldTypes
from onnxloss.scoring.tasks.classification import labels, predictions, requests, texts
from onnxloss.scoring.tasks.classification.predictions import Classified
from onnxloss.scoring.tasks.classification.texts import Asked
from onnxloss.scoring.text import row_notices
from onnxloss.scoring.text.scored_text import WORD
from onnxloss.scoring.text.tokenizer import Tokenizer
from onnxloss.store.manifest import ModelFacts


def as_examples(given: Any, contexts: Any, options: ContentOptions) -> list[ContextAndText]:
    if contexts is not None:
        raise OnnxLossError("A token classifier reads one text. Leave out contexts.")
    arguments.refuse_table(given)
    examples: list[ContextAndText] = []
    for index, item in enumerate(arguments.as_items(given)):
        content = item if isinstance(item, str | Example) else as_words(item)
        if content is None:
            raise OnnxLossError(f"Expected a text or a list of words at index {index}, and got {item!r:.60}.")
        examples.append((None, content if isinstance(content, Example) else Example(content)))
    return examples


def refuse_bad_row(tokenizer: Tokenizer, _: WindowOptions, item: ContextAndText) -> None:
    example: Any = item[1]
    _labels(example, tokenizer.facts)


def prepare(tokenizer: Tokenizer, items: Sequence[ContextAndText], options: ScoreOptions) -> list[PreparedText]:
    return texts.prepare_each(_prepare_one, tokenizer, items, options)


def as_training_rows(text: PreparedText) -> list[dict[str, Any]]:
    rows, first = [], 0
    for request in text.requests if text.asked.labels is not None else ():
        own = np.full(len(request.ids), IGNORE)
        own[request.positions] = text.asked.labels[first : first + request.target_count, 0]
        rows.append(texts.inputs_of(request) | {"labels": own})
        first += request.target_count
    return rows


def _labels(example: Example, facts: ModelFacts) -> np.ndarray | None:
    """[words]"""
    if example.first is not None:
        raise BadRowError("a token classifier reads one text. Leave out --context-field")
    listed, words = labels.plain(example.label), as_words(example.content)
    if labels.is_missing(listed):
        return None
    if words is None:
        raise BadRowError('labels need a list of words, such as ["Anna", "sang"], and this is one text. Split it')
    if not isinstance(listed, list) or len(listed) != len(words):
        raise BadRowError(f"it has {len(words):,} words, and its label {listed!r:.60} is no list of so many")
    kind = example.label_kind
    classes = [IGNORE if labels.is_missing(own) else labels.class_of(own, kind, facts.labels) for own in listed]
    return np.array(classes, np.int64)


def _prepare_one(tokenizer: Tokenizer, example: Example, window: int) -> PreparedText:
    own_labels, words = _labels(example, tokenizer.facts), as_words(example.content)
    if words is None:
        text = str(example.content)
        words, ids, word_of_token = _cut_into_words(tokenizer, text)
    else:
        text, (ids, word_of_token) = " ".join(words), tokenizer.split_words(words)
    read_words, firsts = np.unique(word_of_token, return_index=True)
    rows = _in_windows(tokenizer, ids, firsts, window)
    asked = Asked(
        None if own_labels is None else own_labels[read_words, None],
        token_count=sum(len(row.ids) for row in rows),
        words=words,
        is_read=np.isin(np.arange(len(words)), read_words).tolist(),
    )
    is_long = len(ids) + texts.added_count(tokenizer, 1) > window
    notices = row_notices.flag(row_notices.IN_WINDOWS, is_long) + texts.about_unreadable(tokenizer, text, ids)
    return texts.prepared(rows, asked, notices)


def _cut_into_words(tokenizer: Tokenizer, text: str) -> tuple[Words, np.ndarray, np.ndarray]:
    """The words, the ids, and the word of each. A tokenizer that knows no words is taken to part them at spaces."""
    tokens = tokenizer.split(text, with_words=True)
    begins_word = tokens.begins_word
    if begins_word is None or not len(tokens):
        return (), tokens.ids, np.zeros(0, np.int64)
    if not tokenizer.splits_words:
        word_ends = np.array([word.end() for word in WORD.finditer(text)])
        begins_word = np.diff(np.searchsorted(word_ends, tokens.offsets[:, 0], side="right"), prepend=-1) != 0
    firsts = np.flatnonzero(begins_word)
    spans = zip(tokens.offsets[firsts, 0], np.maximum.reduceat(tokens.offsets[:, 1], firsts), strict=True)
    return (
        tuple(text[start:stop].strip() or text[start:stop] for start, stop in spans),
        tokens.ids,
        begins_word.cumsum() - 1,
    )


def _in_windows(tokenizer: Tokenizer, ids: np.ndarray, firsts: np.ndarray, window: int) -> list[Request]:
    room = min(window - texts.added_count(tokenizer, 1), max(len(ids), 1))
    starts = np.array([*range(0, len(ids) - room, max(room // 2, 1)), max(len(ids) - room, 0)])
    middles_of_overlaps = (starts[1:] + starts[:-1] + room) // 2
    rows = []
    for start, own in zip(starts, np.split(firsts, np.searchsorted(firsts, middles_of_overlaps)), strict=True):
        if len(own):
            row, types = texts.joined(tokenizer, [ids[start : start + room]])
            rows.append(requests.for_row(row, own - start + len(tokenizer.ids_before), tokenizer.facts, types))
    return rows


def _result(tokenizer: Tokenizer, text: AnsweredText, _: ScoreOptions, of_the_call: Sequence[Notice]) -> Classified:
    facts = tokenizer.facts
    logits = predictions.logits_of(text, facts)
    units = iter(predictions.for_each_unit(logits, facts))
    by_word = [next(units) if is_read else (None, None, None) for is_read in text.asked.is_read]
    first_three = [list(own) for own in zip(*by_word, strict=True)] if len(logits) else [None] * 3
    counts, words = predictions.count(logits, text, facts), list(text.asked.words)
    return predictions.with_verdict(first_three, counts, words, facts.task, [*text.notices, *of_the_call])


def _field_types(facts: ModelFacts, has_labels: bool) -> FieldTypes:
    of_labels = {"loss": float, "accuracy": float} if has_labels else {}
    return {"words": [str], "prediction": [str], "probabilities": [dict.fromkeys(facts.labels, float)]} | of_labels


RESULTS = predictions.results(_result, _field_types)
