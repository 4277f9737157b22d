"""The results of `.score`, `.choose` and `.loglikelihood`, made from the values of each target."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onnxloss.notices import Notice
from onnxloss.options.scoring import ScoreOptions
from onnxloss.runtime.runner import TargetValues
from onnxloss.scoring.perplexity.totals import exp
from onnxloss.scoring.rows import arrays, measures
from onnxloss.scoring.rows.answered import AnsweredText
from onnxloss.scoring.text.row_notices import RowNotice, charge
from onnxloss.scoring.text.scored_text import WORD
from onnxloss.scoring.text.tokenizer import Tokenizer
from onnxloss.store.manifest import CAUSAL


@dataclass(frozen=True)
class Alternative:
    """A token that the model thought likely."""

    token: str
    id: int
    logprob: float


@dataclass(frozen=True)
class TokenScore:
    token: str  # its part of the text, so that the tokens join to it; the name of one that the tokenizer adds
    id: int
    start: int  # characters of the text; the tokens of one character all span it
    end: int
    loss: float | None  # None for a token that is only context, such as a first one with nothing before it
    rank: int | None = None  # 1 is the model's first choice
    entropy: float | None = None  # of the prediction that this token was scored by, in nats
    top: list[Alternative] | None = None  # the likeliest tokens of that prediction, best first


@dataclass(frozen=True)
class WordScore:
    word: str
    start: int
    end: int
    loss: float | None  # nats; None where one of its tokens was not scored, or it has none of its own
    surprisal: float | None  # the same in bits
    rank: int | None = None  # these three are those of its first token
    entropy: float | None = None
    top: list[Alternative] | None = None


@dataclass(frozen=True)
class Score:
    """The figures are None for a text with nothing to score."""

    nll: float | None  # the summed loss, in nats
    tokens: int  # the number of targets
    loss: float | None  # nll / tokens
    perplexity: float | None  # exp(loss)
    per_token: list[TokenScore] | None = None
    per_word: list[WordScore] | None = None
    task: str = CAUSAL  # for "masked", `nll` is minus the pseudo-log-likelihood, and `perplexity` a pseudo one
    notices: list[Notice] = field(default_factory=list, compare=False)  # the row's own, then those of the call
    arrays: dict[str, np.ndarray] | None = field(default=None, compare=False)  # see scoring/rows/arrays.py
    # See scoring/rows/measures.py.
    min_k: float | None = None
    min_k_pp: float | None = None
    fast_detect: float | None = None
    ifd: float | None = None
    bits_per_byte: float | None = None


@dataclass(frozen=True)
class Choices:
    """The figures of several texts that compete."""

    choice_nll: list[float | None]  # None for one with nothing to score
    choice_tokens: list[int]
    best: int | None  # the index of the likeliest; see `_best`
    task: str = CAUSAL
    notices: list[Notice] = field(default_factory=list, compare=False)


@dataclass(frozen=True)
class LogLikelihood:
    logprob: float
    is_greedy: bool  # greedy decoding would give this continuation
    tokens: int
    task: str = CAUSAL
    notices: list[Notice] = field(default_factory=list, compare=False)


def to_loglikelihood(values: TargetValues, task: str, notices: list[Notice]) -> LogLikelihood:
    nll = float(values["loss"].sum(dtype=np.float64))
    logprob = 0.0 - nll  # -nll would give -0.0 for an empty continuation
    return LogLikelihood(logprob, bool(values["greedy"].all()), len(values["loss"]), task, notices)


def to_choices(choices: Sequence[AnsweredText], task: str, of_the_call: Sequence[Notice] = ()) -> Choices:
    totals = [total(choice.values) for choice in choices]
    nlls, own = [score.nll for score in totals], notices_of_choices(choices)
    return Choices(nlls, [score.tokens for score in totals], _best(choices, nlls), task, [*own, *of_the_call])


def notices_of_choices(choices: Sequence[AnsweredText]) -> list[RowNotice]:
    return [
        dataclasses.replace(notice, message=f"Choice {index}: {notice.message}")
        for index, choice in enumerate(choices)
        for notice in choice.notices
    ]


def _best(choices: Sequence[AnsweredText], nlls: Sequence[float | None]) -> int | None:
    """The lowest loss once unreadable text is charged for, and the first of equals.

    None if a choice has nothing to score, or if the best differs from another only in text that cannot be read.
    """
    costs = [nll + charge(choice.notices) for choice, nll in zip(choices, nlls, strict=True) if nll is not None]
    if len(costs) < len(choices):
        return None
    index = costs.index(min(costs))
    best = choices[index]
    if best.unread.bytes:
        look_alike = {choice.text for choice in choices if np.array_equal(choice.tokens.ids, best.tokens.ids)}
        return index if len(look_alike) == 1 else None
    return index


def to_score(tokenizer: Tokenizer, text: AnsweredText, options: ScoreOptions, of_the_call: Sequence[Notice]) -> Score:
    return dataclasses.replace(
        total(text.values),
        per_token=list(token_scores(tokenizer, text, options)) if options.lists_tokens else None,
        per_word=list(word_scores(tokenizer, text, options)) if options.lists_words else None,
        task=tokenizer.facts.task,
        notices=[*text.notices, *of_the_call],
        arrays=arrays.of(text, options) if options.arrays else None,
        **measures.of(tokenizer, text, options),  # type: ignore[arg-type]
    )


def total(values: TargetValues) -> Score:
    """A text's figures without its lists."""
    target_count = len(values["loss"])
    if not target_count:
        return Score(None, 0, None, None)
    nll = float(values["loss"].sum(dtype=np.float64))
    loss = nll / target_count
    return Score(nll, target_count, loss, exp(loss))


def token_scores(tokenizer: Tokenizer, text: AnsweredText, options: ScoreOptions) -> Iterator[TokenScore]:
    """One at a time, since a long text's list takes many times the memory of the text."""
    targets = itertools.count()
    for index, spelling in enumerate(tokenizer.spell(text.text, text.tokens)):
        token_id, (start, end) = text.tokens.ids.item(index), text.tokens.offsets[index].tolist()
        if not text.is_target[index]:
            yield TokenScore(spelling, token_id, start, end, loss=None)
            continue
        target = next(targets)
        details = _details(tokenizer, text.values, target, options)
        yield TokenScore(spelling, token_id, start, end, text.values["loss"].item(target), **details)


def word_scores(tokenizer: Tokenizer, text: AnsweredText, options: ScoreOptions) -> Iterator[WordScore]:
    """A token that the tokenizer adds, such as a final EOS, belongs to no word."""
    word_ends = np.fromiter((word.end() for word in WORD.finditer(text.text)), np.int64)
    if not len(word_ends):
        return
    own = np.flatnonzero(~text.tokens.is_added)
    bounds = first_tokens(text.tokens.offsets[own, 0], word_ends)
    target_of_token = np.cumsum(text.is_target) - 1
    for word, start, stop in zip(WORD.finditer(text.text), bounds, bounds[1:], strict=False):
        if start == stop or not text.is_target[own[start]]:
            yield WordScore(word[0], word.start(), word.end(), None, None)
            continue
        first, last = target_of_token.item(own[start]), target_of_token.item(own[stop - 1])
        loss = sum(text.values["loss"][first : last + 1].tolist())
        if options.word_boundary:
            loss += text.values["boundary_before"].item(first) - text.values["boundary_after"].item(last)
        details = _details(tokenizer, text.values, first, options)
        yield WordScore(word[0], word.start(), word.end(), loss, loss / math.log(2), **details)


def first_tokens(token_starts: np.ndarray, part_ends: np.ndarray) -> np.ndarray:
    """[parts + 1]: the tokens of part i of a text, such as a word, are those from result[i] up to result[i + 1].

    A token belongs to the first part that ends after its start. So spaces go with the part that follows, and those
    at the very end with the last.
    """
    later = np.searchsorted(np.maximum.accumulate(token_starts), part_ends[:-1], side="left")
    return np.concatenate([[0], later, [len(token_starts)]])


def _details(tokenizer: Tokenizer, values: TargetValues, target: int, options: ScoreOptions) -> dict[str, Any]:
    """Those that are asked for."""
    details = {name: values[name].item(target) for name in ("rank", "entropy") if getattr(options, name)}
    if options.top_k is not None:
        likeliest = zip(values["top_ids"][target].tolist(), values["top_log_probs"][target].tolist(), strict=True)
        details["top"] = [Alternative(tokenizer.text_of(id), id, logprob) for id, logprob in likeliest]
    return details
