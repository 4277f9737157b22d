"""From an example to the row that a classifier reads: what `tokenizer(first, text, truncation=True)` gives."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxloss.errors import BadRowError, OnnxLossError, check_count
from onnxloss.options.reading import ContentOptions
from onnxloss.options.scoring import ScoreOptions, WindowOptions
from onnxloss.scoring import arguments
from onnxloss.scoring.chat import chat_tokens
from onnxloss.scoring.chat.conversations import Conversation
from onnxloss.scoring.request import Request
from onnxloss.scoring.rows.examples import Example
from onnxloss.scoring.rows.prepared import ContextAndText, PreparedText
from onnxloss.scoring.tasks.classification import labels, requests
from onnxloss.scoring.tasks.classification.requests import EncoderRow
from onnxloss.scoring.text import row_notices, unread
from onnxloss.scoring.text.row_notices import RowNotice
from onnxloss.scoring.text.tokenizer import Tokenizer
from onnxloss.scoring.text.tokens import Tokens
from onnxloss.scoring.text.unread import Unread

_NO_LIMIT = 2**62
_NO_TOKENS = Tokens(np.zeros(0, np.int32), np.zeros((0, 2), np.uint32), np.zeros(0, bool))


@dataclass(frozen=True)
class Asked:
    """What a prepared text keeps for its result."""

    labels: np.ndarray | None  # [units, any], as problems.py takes them
    token_count: int
    words: Sequence[str] = ()  # of a token classifier's text
    is_read: Sequence[bool] = ()  # for each word, whether it has a token, and so is a unit


def as_examples(texts: Any, contexts: Any, options: ContentOptions) -> list[ContextAndText]:
    if isinstance(texts, list) and all(isinstance(text, Example) for text in texts) and contexts is None:
        return [(None, text) for text in texts]
    items: list[Any] = arguments.with_contexts(texts, contexts, options)
    return [(None, Example(text, first)) for first, text in items]


def refuse_bad_row(tokenizer: Tokenizer, _: WindowOptions, item: ContextAndText) -> None:
    example: Any = item[1]
    labels.of_text(example.label, example.label_kind, tokenizer.facts)
    if isinstance(example.content, Conversation):
        chat_tokens.render(tokenizer, example.content, "all")


def prepare(tokenizer: Tokenizer, items: Sequence[ContextAndText], options: ScoreOptions) -> list[PreparedText]:
    return prepare_each(_prepare_one, tokenizer, items, options)


def prepare_each(
    prepare_one: Any, tokenizer: Tokenizer, items: Sequence[ContextAndText], options: ScoreOptions
) -> list[PreparedText]:
    """`prepare_one` takes the tokenizer, an example and the window."""
    window, prepared = _window(tokenizer, options), []
    for index, (_, example) in enumerate(items):
        try:
            prepared.append(prepare_one(tokenizer, example, window))
        except BadRowError as error:
            raise OnnxLossError(f"At index {index}, {error}.") from None
    return prepared


def as_training_rows(text: PreparedText) -> list[dict[str, Any]]:
    own = text.asked.labels
    return [] if own is None else [inputs_of(request) | {"labels": own[0]} for request in text.requests]


def inputs_of(request: Request) -> dict[str, Any]:
    return {"input_ids": request.ids} | (
        {"token_type_ids": request.token_types} if isinstance(request, EncoderRow) else {}
    )


def prepared(rows: list[Request], asked: Asked, notices: list[RowNotice], cut_tokens: int = 0) -> PreparedText:
    return PreparedText("", _NO_TOKENS, rows, np.zeros(0, bool), Unread(), notices, cut_tokens, asked=asked)


def joined(tokenizer: Tokenizer, texts: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray | None]:
    """The ids of one text or two, with those that the tokenizer adds. Also their token types, if the model has any."""
    remaining, form = iter(texts), tokenizer.forms[len(texts)]
    parts = [next(remaining) if added is None else np.array([added], np.int32) for added, _ in form]
    types = np.repeat([type_id for _, type_id in form], list(map(len, parts)))
    facts = tokenizer.facts
    if not facts.marks_token_types or facts.token_types < 2:
        return np.concatenate(parts), None
    if types.max(initial=0) >= facts.token_types:
        raise OnnxLossError(f"The tokenizer marks more token types than the model's {facts.token_types}. Use its own.")
    return np.concatenate(parts), types


def added_count(tokenizer: Tokenizer, text_count: int) -> int:
    return len(tokenizer.forms[text_count]) - text_count


def about_unreadable(tokenizer: Tokenizer, text: str, ids: np.ndarray) -> list[RowNotice]:
    return row_notices.flag(row_notices.UNREADABLE_TEXT, bool(unread.of_context(tokenizer, text, ids)))


def _window(tokenizer: Tokenizer, options: ScoreOptions) -> int:
    context_length = tokenizer.facts.context_length or _NO_LIMIT
    check_count("--window", options.window, least=added_count(tokenizer, 2) + 2)
    if (options.window or 0) > context_length:
        raise OnnxLossError(f"--window is past the model's context length. Use {context_length:,} or less.")
    return options.window or context_length


def _prepare_one(tokenizer: Tokenizer, example: Example, window: int) -> PreparedText:
    facts, content = tokenizer.facts, example.content
    own_labels = labels.of_text(example.label, example.label_kind, facts)
    types, cut_context, notices = None, 0, []
    if isinstance(content, Conversation):  # its end is what is judged, so it loses its beginning
        text = chat_tokens.render(tokenizer, content, "all").text
        whole = ids = tokenizer.split(text).ids
        if cut_context := max(len(whole) - window, 0):
            front = int(whole[0] == tokenizer.added_bos_id)
            ids = np.delete(whole, slice(front, front + cut_context))
    else:
        assert isinstance(content, str)
        texts = [content] if example.first is None else [example.first, content]
        parts = [tokenizer.split(own).ids for own in texts]
        text, whole = "".join(texts), np.concatenate(parts)
        lengths = _kept_lengths(list(map(len, parts)), window - added_count(tokenizer, len(parts)))
        kept = [
            own[len(own) - n :] if tokenizer.truncates_left else own[:n] for own, n in zip(parts, lengths, strict=True)
        ]
        ids, types = joined(tokenizer, kept)
        notices += row_notices.counted(row_notices.CUT_TEXT, len(whole) - sum(lengths))
    rows = [requests.for_row(ids, None, facts, types)] if len(ids) else []
    return prepared(rows, Asked(own_labels, len(ids)), notices + about_unreadable(tokenizer, text, whole), cut_context)


def _kept_lengths(lengths: list[int], room: int) -> list[int]:
    """Of a pair, the longer loses tokens first. If both must, it keeps the odd one."""
    if len(lengths) == 1 or sum(lengths) <= room:
        return [min(length, room) for length in lengths]
    shorter = min(*lengths, room // 2)
    return [room - shorter, shorter] if lengths[0] > lengths[1] else [shorter, room - shorter]
