"""A text that is ready to score: its tokens, its requests, and what its row must say."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxloss.options.scoring import ScoreOptions
from onnxloss.scoring.chat.chat_tokens import ChatTokens
from onnxloss.scoring.chat.conversations import Document
from onnxloss.scoring.perplexity import protocols
from onnxloss.scoring.request import Request, count_targets
from onnxloss.scoring.rows.examples import Example
from onnxloss.scoring.text import row_notices, scored_text, unread
from onnxloss.scoring.text.row_notices import RowNotice
from onnxloss.scoring.text.token_ids import TokenIds
from onnxloss.scoring.text.tokenizer import Tokenizer
from onnxloss.scoring.text.tokens import Tokens
from onnxloss.scoring.text.unread import Unread

ContextAndText = tuple[str | None, Document | TokenIds | Example]  # only plain text has a context here


@dataclass(frozen=True)
class PreparedText:
    text: str
    tokens: Tokens  # those that its result shows, so without its context's
    requests: list[Request]
    is_target: np.ndarray  # bool [tokens]
    unread: Unread  # of its targets
    other_notices: list[RowNotice]  # besides those that `unread` and `cut_tokens` stand for
    cut_tokens: int = 0  # of its context, the most that one of its windows lacks
    after_the_end: Request | None = None  # for the word boundary
    alone: Sequence[Request] = ()  # for ifd: the same targets without their prompt
    has_markers: bool = False  # it spells the special tokens of a chat template, which are no text
    asked: Any = None  # whatever else its task makes its result of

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
        other_notices = list(dict.fromkeys(notices + in_the_rest))
        return cls(text, tokens, requests, is_target, in_targets, other_notices, cut_tokens)

    @property
    def target_count(self) -> int:
        return count_targets(self.requests)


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
    protocol = protocols.for_chat(options.counted_turns)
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
