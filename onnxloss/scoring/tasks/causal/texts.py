"""A causal model's requests for a text, a continuation, a conversation or a row of ids."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from onnxloss.errors import OnnxLossError
from onnxloss.notices import warn
from onnxloss.options.reading import ASSISTANT
from onnxloss.options.scoring import ScoreOptions, WindowOptions
from onnxloss.scoring.chat import chat_tokens
from onnxloss.scoring.chat.conversations import Conversation
from onnxloss.scoring.perplexity import protocols
from onnxloss.scoring.perplexity.windows import Windowing, rolling
from onnxloss.scoring.request import Request, count_targets
from onnxloss.scoring.rows import word_boundary
from onnxloss.scoring.rows.examples import Example
from onnxloss.scoring.rows.prepared import ContextAndText, PreparedText
from onnxloss.scoring.tasks.causal import ids
from onnxloss.scoring.text import continuations, row_notices, unread
from onnxloss.scoring.text.token_ids import TokenIds
from onnxloss.scoring.text.tokenizer import Tokenizer

_NO_LIMIT = 2**62


def prepare(tokenizer: Tokenizer, items: Sequence[ContextAndText], options: ScoreOptions) -> list[PreparedText]:
    context_length = tokenizer.facts.context_length
    windowing = protocols.SLIDING.windowing(context_length, options.window, options.stride, options.bos or None)
    prepared = []
    for index, (context, text) in enumerate(items):
        assert not isinstance(text, Example)
        if isinstance(text, TokenIds):
            prepared.append(ids.prepare(tokenizer, text, index, options))
        elif isinstance(text, Conversation):
            prepared.append(_conversation(tokenizer, text, options))
        elif context is None:
            prepared.append(_with_word_boundary(_text_alone(tokenizer, text, windowing), options, windowing.window))
        else:
            window = options.window or context_length or _NO_LIMIT
            continuation = _continuation(tokenizer, context, text, window, options)
            prepared.append(_with_word_boundary(continuation, options, window))
    if "ifd" in options.measures:
        window = options.window or context_length or _NO_LIMIT
        return [dataclasses.replace(text, alone=_without_prompt(tokenizer, text, window)) for text in prepared]
    return prepared


def refuse_bad_row(tokenizer: Tokenizer, options: WindowOptions, item: ContextAndText) -> None:
    if isinstance(document := item[1], Conversation):
        chat_tokens.render(tokenizer, document, options.counted_turns)
    elif isinstance(document, TokenIds):
        ids.refuse_bad_row(document, tokenizer, options)


def _without_prompt(tokenizer: Tokenizer, text: PreparedText, window: int) -> list[Request]:
    """The same targets again. Each stretch of them, such as a turn, follows only the tokenizer's opening ids."""
    if (tokenizer.facts.bos_token_id, tokenizer.facts.eos_token_id, tokenizer.added_bos_id) == (None, None, None):
        raise OnnxLossError(
            "ifd scores a reply after BOS or EOS alone, and this model names neither. Name a bos_token in "
            "tokenizer_config.json, and export again."
        )
    opening = np.array(tokenizer.opening_ids, np.int32)
    requests: list[Request] = []
    for start, stop in np.flatnonzero(np.diff(text.is_target, prepend=False, append=False)).reshape(-1, 2):
        requests += rolling(np.concatenate([opening, text.tokens.ids[start:stop]]), len(opening), window)
    return requests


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
    text = PreparedText.of(tokenizer, chat.text, chat.tokens, chat.requests, chat.is_target, notices, cut_tokens)
    return dataclasses.replace(text, has_markers=True)
