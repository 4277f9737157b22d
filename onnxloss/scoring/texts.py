"""Score texts one by one, each alone or as the continuation of a context. scoring/scores.py shapes the results."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxloss import progress
from onnxloss.errors import warn
from onnxloss.graph.contract import Reduction
from onnxloss.runtime.runner import TargetValues
from onnxloss.scoring import continuations, protocols, unread
from onnxloss.scoring.engine import Engine, RunBatches, count_targets
from onnxloss.scoring.request import Request
from onnxloss.scoring.tokenizer import Tokenizer
from onnxloss.scoring.tokens import Tokens
from onnxloss.scoring.windows import Windowing, rolling

ContextAndText = tuple[str | None, str]  # the context is None for a text that stands alone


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

    @property
    def lists_tokens(self) -> bool:
        return self.per_token or self.rank or self.entropy

    @property
    def reduction(self) -> Reduction:
        return Reduction.DETAILS if self.rank or self.entropy else Reduction.LOSS


@dataclass(frozen=True)
class PreparedText:
    """A text that is ready to score."""

    text: str
    tokens: Tokens  # those that its result shows, so without its context's
    requests: list[Request]
    target_count: int  # the last of `tokens`: all, or all but a first that has nothing before it
    unread: unread.Unread


def prepare(
    tokenizer: Tokenizer, context_length: int | None, items: Sequence[ContextAndText], options: ScoreOptions
) -> list[PreparedText]:
    windowing = protocols.SLIDING.windowing(context_length, options.window, options.stride, options.bos or None)
    prepared = []
    for context, text in items:
        if context is None:
            tokens, requests = _text_alone(tokenizer, text, windowing)
        else:
            if options.bos or options.stride is not None:
                warn("A continuation follows its own context, so bos and stride have no effect on it.")
            tokens, requests = _continuation(tokenizer, context, text, options.window or context_length)
        unread_text = unread.count(tokenizer, text, tokens)
        prepared.append(PreparedText(text, tokens, requests, count_targets(requests), unread_text))
    return prepared


def answer(
    engine: Engine,
    texts: Sequence[PreparedText],
    reduction: Reduction,
    advance: progress.Advance = progress.ignore,
    run_batches: RunBatches | None = None,
) -> list[TargetValues]:
    """The values for each text's targets, joined over its windows. All the texts are batched together."""
    requests = [request for text in texts for request in text.requests]
    window_answers = iter(engine.answer(requests, reduction, advance, run_batches))
    text_answers = []
    for text in texts:
        parts = [next(window_answers) for _ in text.requests]
        if parts:
            text_answers.append({name: np.concatenate([part[name] for part in parts]) for name in reduction.value})
        else:
            text_answers.append({name: np.zeros(0) for name in reduction.value})
    return text_answers


def count_scored_tokens(texts: Sequence[PreparedText]) -> int:
    return sum(text.target_count for text in texts)


def _text_alone(tokenizer: Tokenizer, text: str, windowing: Windowing) -> tuple[Tokens, list[Request]]:
    (windowed,) = protocols.SLIDING.make_requests([text], tokenizer, windowing)
    tokens = windowed.tokens
    has_added_bos = len(tokens) > len(tokenizer.ids_after) and tokens.is_added[0]  # the result does not show it
    return tokens[1:] if has_added_bos else tokens, windowed.requests


def _continuation(tokenizer: Tokenizer, context: str, text: str, window: int | None) -> tuple[Tokens, list[Request]]:
    context_ids, tokens = continuations.split(tokenizer, context, text)
    ids = np.concatenate([context_ids, tokens.ids])
    return tokens, continuation_requests(ids, len(context_ids), window or len(ids))


def continuation_requests(ids: np.ndarray, first: int, window: int) -> list[Request]:
    """Score ids[first:], with as much of the context before them as fits."""
    if len(ids) > window + 1:
        warn(f"A context and its continuation pass {window:,} tokens, so the context loses its beginning.")
    return list(rolling(ids, first, window))
