"""A causal model's requests for a text, a continuation or a conversation."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from onnxloss.notices import warn
from onnxloss.options.reading import ASSISTANT
from onnxloss.options.scoring import ScoreOptions, WindowOptions
from onnxloss.scoring.chat import chat_tokens
from onnxloss.scoring.chat.conversations import Conversation
from onnxloss.scoring.perplexity import protocols
from onnxloss.scoring.perplexity.windows import Windowing, rolling
from onnxloss.scoring.request import count_targets
from onnxloss.scoring.rows import word_boundary
from onnxloss.scoring.rows.prepared import ContextAndText, PreparedText
from onnxloss.scoring.text import continuations, row_notices, unread
from onnxloss.scoring.text.tokenizer import Tokenizer

_NO_LIMIT = 2**62


def prepare(tokenizer: Tokenizer, items: Sequence[ContextAndText], options: ScoreOptions) -> list[PreparedText]:
    context_length = tokenizer.facts.context_length
    windowing = protocols.SLIDING.windowing(context_length, options.window, options.stride, options.bos or None)
    prepared = []
    for context, text in items:
        if isinstance(text, Conversation):
            prepared.append(_conversation(tokenizer, text, options))
        elif context is None:
            prepared.append(_with_word_boundary(_text_alone(tokenizer, text, windowing), options, windowing.window))
        else:
            window = options.window or context_length or _NO_LIMIT
            continuation = _continuation(tokenizer, context, text, window, options)
            prepared.append(_with_word_boundary(continuation, options, window))
    return prepared


def refuse_bad_conversation(tokenizer: Tokenizer, options: WindowOptions, item: ContextAndText) -> None:
    if isinstance(document := item[1], Conversation):
        chat_tokens.render(tokenizer, document, options.counted_turns)


def _text_alone(tokenizer: Tokenizer, text: str, windowing: Windowing) -> PreparedText:
    (windowed,) = protocols.SLIDING.make_requests([text], tokenizer, windowing)
    tokens = windowed.tokens
    if len(tokens) > len(tokenizer.ids_after) and tokens.is_added[0]:
        tokens = tokens[1:]  # the result does not show an added BOS
    # All are targets, or all but a first that has nothing before it.
    is_target = np.arange(len(tokens)) >= len(tokens) - count_targets(windowed.requests)
    return PreparedText.of(tokenizer, text, tokens, windowed.requests, is_target, [])


def _continuation(tokenizer: Tokenizer, context: str, text: str, window: int, options: ScoreOptions) -> PreparedText:
    """With as much of the context as fits."""
    if options.bos or options.stride is not None:
        warn("A continuation follows its own context, so bos and stride have no effect on it.")
    if options.counted_turns != ASSISTANT:
        warn("--turns has no effect after a context of plain text. To make that a message, pass --chat.")
    context_ids, tokens, changes_context = continuations.split(tokenizer, context, text)
    requests = list(rolling(np.concatenate([context_ids, tokens.ids]), len(context_ids), window))
    cut_tokens = min(requests[-1].start, len(context_ids)) if requests and context.strip() else 0
    notices = unread.of_context(tokenizer, context, context_ids)
    notices += row_notices.flag(row_notices.TOKENISED_APART, changes_context)
    return PreparedText.of(tokenizer, text, tokens, requests, np.ones(len(tokens), bool), notices, cut_tokens)


def _with_word_boundary(text: PreparedText, options: ScoreOptions, window: int) -> PreparedText:
    if not options.word_boundary or not text.requests:
        return text
    notices = row_notices.flag(row_notices.OTHER_WHITESPACE, word_boundary.has_other_whitespace(text.text))
    after_the_end = word_boundary.after_the_end(text.requests[-1], window)
    return dataclasses.replace(text, after_the_end=after_the_end, other_notices=text.other_notices + notices)


def _conversation(tokenizer: Tokenizer, conversation: Conversation, options: ScoreOptions) -> PreparedText:
    options.refuse_for_chat()
    protocol = protocols.for_chat(options.counted_turns)
    windowing = protocol.windowing(tokenizer.facts.context_length, options.window, options.stride)
    (chat,) = protocol.make_requests([conversation], tokenizer, windowing)
    notices = row_notices.flag(row_notices.NO_TURN, not chat.requests)
    cut_tokens = chat.requests[-1].start if chat.requests else 0
    return PreparedText.of(tokenizer, chat.text, chat.tokens, chat.requests, chat.is_target, notices, cut_tokens)
