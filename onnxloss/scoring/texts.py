"""Score texts one by one, each alone or as the continuation of a context. scoring/scores.py shapes the results."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxloss import progress
from onnxloss.errors import OnnxLossError, warn
from onnxloss.runtime.runner import Reduction, TargetValues
from onnxloss.scoring import protocols
from onnxloss.scoring.engine import Engine, RunBatch, count_targets
from onnxloss.scoring.request import Request
from onnxloss.scoring.tokenizer import Tokenizer, Tokens
from onnxloss.scoring.windows import Windowing, rolling, sliding

ContextAndText = tuple[str | None, str]  # the context is None for a text that stands alone


@dataclass(frozen=True)
class ScoreOptions:
    """Each field is a flag of `onnxloss score`. Unfinished runs store them by name."""

    bos: bool = False
    window: int | None = None
    stride: int | None = None
    per_token: bool = False
    per_word: bool = False
    rank: bool = False
    entropy: bool = False

    @property
    def reduction(self) -> Reduction:
        return Reduction.DETAILS if self.rank or self.entropy else Reduction.LOSS


@dataclass(frozen=True)
class PreparedText:
    """A text that is ready to score."""

    text: str
    tokens: Tokens  # those that its result shows, so without its context's
    requests: list[Request]
    scored_tokens: np.ndarray  # for each target of the requests, in order, its index in `tokens`


def prepare(
    tokenizer: Tokenizer, context_length: int | None, items: Sequence[ContextAndText], options: ScoreOptions
) -> list[PreparedText]:
    windowing = protocols.SLIDING.windowing(context_length, options.window, options.stride, options.bos)
    prepared = []
    for context, text in items:
        if context is None:
            tokens, requests = _text_alone(tokenizer, text, windowing)
        else:
            if options.bos or options.stride is not None:
                warn("A continuation follows its own context, so bos and stride have no effect on it.")
            tokens, requests = _continuation(tokenizer, context, text, options.window or context_length)
        # Both kinds score their last tokens: all of them, or all but a first that has nothing before it.
        scored_tokens = np.arange(len(tokens.ids) - count_targets(requests), len(tokens.ids))
        prepared.append(PreparedText(text, tokens, requests, scored_tokens))
    return prepared


def answer(
    engine: Engine,
    texts: Sequence[PreparedText],
    reduction: Reduction,
    advance: progress.Advance = progress.ignore,
    run_batch: RunBatch | None = None,
) -> list[TargetValues]:
    """The values for each text's targets, joined over its windows. All the texts are batched together."""
    requests = [request for text in texts for request in text.requests]
    window_answers = iter(engine.answer(requests, reduction, advance, run_batch))
    text_answers = []
    for text in texts:
        parts = [next(window_answers) for _ in text.requests]
        if parts:
            text_answers.append({name: np.concatenate([part[name] for part in parts]) for name in reduction.value})
        else:
            text_answers.append({name: np.zeros(0) for name in reduction.value})
    return text_answers


def count_scored_tokens(texts: Sequence[PreparedText]) -> int:
    return sum(len(text.scored_tokens) for text in texts)


def _text_alone(tokenizer: Tokenizer, text: str, windowing: Windowing) -> tuple[Tokens, list[Request]]:
    """Window it as the sliding protocol does."""
    tokens = tokenizer.encode(text)
    fed = tokens.starting_with(tokenizer.prefix_id) if windowing.bos else tokens
    requests = list(sliding(fed.ids, windowing.window, windowing.stride, tokenizer.added_bos_id))
    # A BOS that we or the tokenizer put in front spans no character, and the result does not show it.
    may_have_bos = windowing.bos or tokenizer.added_bos_id is not None
    if may_have_bos and len(fed.ids) > 0 and not fed.offsets[0].any():
        return fed[1:], requests
    return fed, requests


def _continuation(tokenizer: Tokenizer, context: str, text: str, window: int | None) -> tuple[Tokens, list[Request]]:
    """Split as lm-eval does: tokenise both together, and score what follows the tokens of the context alone.

    The context's trailing whitespace goes with the continuation.
    """
    if not isinstance(context, str) or not isinstance(text, str):
        raise OnnxLossError(f"A context and its continuation must both be text, not {(context, text)!r:.80}.")
    context_ids = tokenizer.encode(context.rstrip()).ids if context else np.zeros(0, np.int32)
    together = tokenizer.encode(context + text, add_special_tokens=bool(context))
    continuation = together[len(context_ids) :]
    if len(context_ids) == 0:  # the prefix token stands in for the context, and is not repeated
        context_ids = np.array([tokenizer.prefix_id], np.int32)
        continuation = continuation.starting_with(tokenizer.prefix_id)[1:]
    ids = np.concatenate([context_ids, continuation.ids])
    window = window or len(ids)
    if len(ids) > window + 1:
        warn(f"A context and its continuation pass {window:,} tokens, so the context loses its beginning.")
    offsets_in_text = np.maximum(continuation.offsets.astype(np.int64) - len(context), 0)
    return Tokens(continuation.ids, offsets_in_text), list(rolling(ids, first=len(context_ids), window=window))
