"""Score texts and conversations one by one. scoring/rows/scores.py shapes the results."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxloss import progress
from onnxloss.errors import OnnxLossError, check_choice, check_count
from onnxloss.graph.contract import Reduction
from onnxloss.notices import warn
from onnxloss.runtime.question import DETAILS, LOSS, Question
from onnxloss.runtime.runner import TargetValues
from onnxloss.scoring.chat import conversations
from onnxloss.scoring.chat.chat_tokens import ChatTokens
from onnxloss.scoring.chat.conversations import Conversation, Document
from onnxloss.scoring.engine import Engine, RunBatches, count_targets, joined
from onnxloss.scoring.perplexity import protocols
from onnxloss.scoring.perplexity.windows import Windowing, rolling
from onnxloss.scoring.request import Request
from onnxloss.scoring.rows import word_boundary
from onnxloss.scoring.text import continuations, row_notices, scored_text, unread
from onnxloss.scoring.text.row_notices import RowNotice
from onnxloss.scoring.text.tokenizer import Tokenizer
from onnxloss.scoring.text.tokens import Tokens
from onnxloss.scoring.text.unread import Unread

ContextAndText = tuple[str | None, Document]  # the context is None for a text that stands alone, or a conversation

_MOST_TOP_K = 1000
_NO_LIMIT = 2**62


@dataclass(frozen=True)
class ScoreOptions:
    """Each field is a flag of `onnxloss score`. Unfinished runs store them by name."""

    bos: bool = False  # False leaves it to the tokenizer
    window: int | None = None
    stride: int | None = None
    per_token: bool = False
    per_word: bool = False
    rank: bool = False
    entropy: bool = False
    top_k: int | None = None
    word_boundary: bool = False
    turns: str = conversations.ASSISTANT  # those that count, where a text is a conversation
    masking: str | None = None  # for a masked model; None is "token"

    def __post_init__(self) -> None:
        check_choice("turns", self.turns, conversations.TURNS)
        protocols.check_masking(self.masking)
        check_count("--top-k", self.top_k)
        if (self.top_k or 0) > _MOST_TOP_K:
            raise OnnxLossError(f"--top-k lists at most {_MOST_TOP_K:,} tokens. Ask for fewer.")

    @property
    def lists_tokens(self) -> bool:
        return self.per_token or self.rank or self.entropy or self.top_k is not None

    @property
    def lists_words(self) -> bool:
        return self.per_word or self.word_boundary

    def refuse_for_chat(self) -> None:
        if self.bos:
            raise OnnxLossError("The chat template decides about BOS. Leave out --bos.")
        if self.lists_words:
            raise OnnxLossError("A template's markers are no words, so a conversation has none. Use --per-token.")


@dataclass(frozen=True)
class PreparedText:
    """A text that is ready to score."""

    text: str
    tokens: Tokens  # those that its result shows, so without its context's
    requests: list[Request]
    is_target: np.ndarray  # bool [tokens]
    unread: Unread  # of its targets
    other_notices: list[RowNotice]  # besides those that `unread` and `cut_tokens` stand for
    cut_tokens: int = 0  # of its context, the most that one of its windows lacks
    after_the_end: Request | None = None  # for the word boundary

    @classmethod
    def of(
        cls,
        tokenizer: Tokenizer,
        text: str,
        tokens: Tokens,
        requests: list[Request],
        is_target: np.ndarray,
        notices: list[RowNotice],
        cut_tokens: int = 0,
    ) -> "PreparedText":
        in_all = in_targets = unread.count(tokenizer, text, tokens)
        if in_all.bytes and len(tokens):
            in_targets = scored_text.measure(tokenizer, text, tokens, is_target).unread
        in_the_rest = row_notices.flag(row_notices.UNREADABLE_CONTEXT, in_all != in_targets)
        return cls(
            text, tokens, requests, is_target, in_targets, list(dict.fromkeys(notices + in_the_rest)), cut_tokens
        )

    @property
    def target_count(self) -> int:
        return count_targets(self.requests)


@dataclass(frozen=True)
class AnsweredText:
    """A text, or a part of one, with the values for its targets."""

    text: str
    tokens: Tokens
    is_target: np.ndarray  # bool [tokens]
    values: TargetValues
    unread: Unread
    other_notices: list[RowNotice]

    @property
    def notices(self) -> list[RowNotice]:
        return self.unread.notices + self.other_notices


def prepare(tokenizer: Tokenizer, items: Sequence[ContextAndText], options: ScoreOptions) -> list[PreparedText]:
    """For a causal model. scoring/tasks/__init__.py has those of the other tasks."""
    context_length = tokenizer.facts.context_length
    windowing = protocols.SLIDING.windowing(context_length, options.window, options.stride, options.bos or None)
    prepared = []
    for context, text in items:
        if isinstance(text, Conversation):
            prepared.append(_conversation(tokenizer, text, context_length, options))
        elif context is None:
            prepared.append(_with_word_boundary(_text_alone(tokenizer, text, windowing), options, windowing.window))
        else:
            window = options.window or context_length or _NO_LIMIT
            prepared.append(
                _with_word_boundary(_continuation(tokenizer, context, text, window, options), options, window)
            )
    return prepared


def cut_alike(choices: Sequence[PreparedText]) -> list[PreparedText]:
    """Texts that compete after one context. Each keeps as much of it as the longest can, or the short would gain."""
    start = max((choice.requests[0].start for choice in choices if choice.requests), default=0)
    if not start:
        return list(choices)
    return [
        dataclasses.replace(
            choice,
            requests=[request.starting_at(start) for request in choice.requests],
            cut_tokens=max(choice.cut_tokens, start),
        )
        for choice in choices
    ]


def replies_cut_alike(
    tokenizer: Tokenizer, replies: Sequence[PreparedText], options: ScoreOptions
) -> list[PreparedText]:
    """The same for replies to one prompt. All keep what fits before the longest, and at least half a window."""
    protocol = protocols.for_chat(options.turns)
    windowing = protocol.windowing(tokenizer.facts.context_length, options.window, options.stride)
    first_target = min(int(reply.is_target.argmax()) for reply in replies)
    start = min(max(len(reply.tokens) for reply in replies) - windowing.window, first_target - windowing.window // 2)
    if start <= 0:
        return list(replies)
    cut = []
    for reply in replies:
        kept = reply.tokens[start:]
        if tokenizer.added_bos_id is not None:  # as in every later window
            kept = kept[1:].after([tokenizer.added_bos_id])
        windows = ChatTokens(reply.text, kept, reply.is_target[start:]).requests(windowing, tokenizer.added_bos_id)
        requests = [dataclasses.replace(window, start=start + window.start) for window in windows]
        cut.append(dataclasses.replace(reply, requests=requests, cut_tokens=requests[-1].start))
    return cut


def answer(
    engine: Engine,
    tokenizer: Tokenizer,
    texts: Sequence[PreparedText],
    options: ScoreOptions,
    advance: progress.Advance = progress.ignore,
    run_batches: RunBatches | None = None,
) -> list[AnsweredText]:
    """The values for each text's targets, joined over its windows. All the texts are batched together."""
    question = _question(engine, tokenizer, options)
    requests_by_text = [_all_requests(text) for text in texts]
    requests = [request for own in requests_by_text for request in own]
    window_answers = iter(engine.answer(requests, question, advance, run_batches))
    answered = []
    for text, own in zip(texts, requests_by_text, strict=True):
        parts = [next(window_answers) for _ in own] or [dict.fromkeys(question.outputs, np.zeros(0))]
        values = joined(parts)
        if text.after_the_end is not None:
            ids = text.tokens.ids[text.is_target]
            terms = word_boundary.terms(tokenizer, ids, values["set_log_probs"], bool(text.is_target[0]))
            values = {name: array[:-1] for name, array in values.items()} | terms
        notices = text.other_notices + row_notices.counted(row_notices.CUT_CONTEXT, text.cut_tokens)
        answered.append(AnsweredText(text.text, text.tokens, text.is_target, values, text.unread, notices))
    return answered


def count_predictions(texts: Sequence[PreparedText]) -> int:
    """What `answer` reports as its progress."""
    return sum(count_targets(_all_requests(text)) for text in texts)


def _all_requests(text: PreparedText) -> list[Request]:
    return text.requests if text.after_the_end is None else [*text.requests, text.after_the_end]


def _question(engine: Engine, tokenizer: Tokenizer, options: ScoreOptions) -> Question:
    facts = engine.facts
    if options.top_k is None and not options.word_boundary:
        return DETAILS if options.rank or options.entropy else LOSS
    if (options.top_k or 0) > facts.vocab_size:
        raise OnnxLossError(f"--top-k is past the model's vocabulary. Use {facts.vocab_size:,} or less.")
    if options.word_boundary:
        token_sets = word_boundary.token_sets(tokenizer, facts.eos_token_id)
    else:
        token_sets = np.ones((facts.vocab_size, 1), np.float32)
    return Question(Reduction.ALTERNATIVES, options.top_k or 1, token_sets)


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
    if options.turns != conversations.ASSISTANT:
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


def _conversation(
    tokenizer: Tokenizer, conversation: Conversation, context_length: int | None, options: ScoreOptions
) -> PreparedText:
    options.refuse_for_chat()
    protocol = protocols.for_chat(options.turns)
    windowing = protocol.windowing(context_length, options.window, options.stride)
    (chat,) = protocol.make_requests([conversation], tokenizer, windowing)
    notices = row_notices.flag(row_notices.NO_TURN, not chat.requests)
    cut_tokens = chat.requests[-1].start if chat.requests else 0
    return PreparedText.of(tokenizer, chat.text, chat.tokens, chat.requests, chat.is_target, notices, cut_tokens)
