"""The results of `.score` and `.loglikelihood`, made from the values of each target."""

import dataclasses
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from onnxloss.runtime.runner import TargetValues
from onnxloss.scoring.texts import PreparedText, ScoreOptions
from onnxloss.scoring.tokenizer import Tokenizer
from onnxloss.scoring.totals import exp

_WORD = re.compile(r"\S+")


@dataclass(frozen=True)
class TokenScore:
    token: str  # its part of the text, so that the tokens join to it; the name of one that the tokenizer adds
    id: int
    start: int  # characters of the text; the tokens of one character all span it
    end: int
    loss: float | None  # None for a first token with nothing before it
    rank: int | None = None  # 1 is the model's first choice
    entropy: float | None = None  # of the prediction that this token was scored by, in nats


@dataclass(frozen=True)
class WordScore:
    word: str
    start: int
    end: int
    loss: float | None  # nats; None where one of its tokens was not scored, or it has none of its own
    surprisal: float | None  # the same in bits


@dataclass(frozen=True)
class Score:
    """The figures are None for a text with nothing to score."""

    nll: float | None  # the summed loss, in nats
    tokens: int  # the number of targets
    loss: float | None  # nll / tokens
    perplexity: float | None  # exp(loss)
    per_token: list[TokenScore] | None = None
    per_word: list[WordScore] | None = None


@dataclass(frozen=True)
class LogLikelihood:
    logprob: float
    is_greedy: bool  # greedy decoding would give this continuation
    tokens: int


def to_loglikelihood(values: TargetValues) -> LogLikelihood:
    nll = float(values["loss"].sum(dtype=np.float64))
    logprob = 0.0 - nll  # -nll would give -0.0 for an empty continuation
    return LogLikelihood(logprob, bool(values["greedy"].all()), len(values["loss"]))


def to_score(tokenizer: Tokenizer, text: PreparedText, values: TargetValues, options: ScoreOptions) -> Score:
    return dataclasses.replace(
        total(values),
        per_token=list(token_scores(tokenizer, text, values, options)) if options.lists_tokens else None,
        per_word=list(word_scores(text, values["loss"])) if options.per_word else None,
    )


def total(values: TargetValues) -> Score:
    """A text's figures without its lists."""
    target_count = len(values["loss"])
    if not target_count:
        return Score(None, 0, None, None)
    nll = float(values["loss"].sum(dtype=np.float64))
    loss = nll / target_count
    return Score(nll, target_count, loss, exp(loss))


def token_scores(
    tokenizer: Tokenizer, text: PreparedText, values: TargetValues, options: ScoreOptions
) -> Iterator[TokenScore]:
    """One at a time, since a long text's list takes many times the memory of the text."""
    first_scored = len(text.tokens) - text.target_count
    for index, spelling in enumerate(tokenizer.spell(text.text, text.tokens)):
        token_id, (start, end) = text.tokens.ids.item(index), text.tokens.offsets[index].tolist()
        target = index - first_scored
        if target < 0:
            yield TokenScore(spelling, token_id, start, end, loss=None)
            continue
        rank = values["rank"].item(target) if options.rank else None
        entropy = values["entropy"].item(target) if options.entropy else None
        yield TokenScore(spelling, token_id, start, end, values["loss"].item(target), rank, entropy)


def word_scores(text: PreparedText, losses: np.ndarray) -> Iterator[WordScore]:
    """A token belongs to the first word that ends after its start, so spaces go with the word that follows.

    A token that the tokenizer adds, such as a final EOS, belongs to no word.
    """
    word_ends = np.fromiter((word.end() for word in _WORD.finditer(text.text)), np.int64)
    if not len(word_ends):
        return
    token_losses = np.full(len(text.tokens), np.nan)  # an unscored token makes its word's sum NaN
    token_losses[len(text.tokens) - text.target_count :] = losses
    is_own = ~text.tokens.is_added
    word_of_token = np.searchsorted(word_ends, text.tokens.offsets[is_own, 0], side="right")
    word_of_token = np.minimum(word_of_token, len(word_ends) - 1)  # trailing spaces go with the last word
    sums = np.bincount(word_of_token, weights=token_losses[is_own], minlength=len(word_ends))
    has_tokens = np.bincount(word_of_token, minlength=len(word_ends)) > 0

    for word, loss in zip(_WORD.finditer(text.text), map(float, np.where(has_tokens, sums, np.nan)), strict=True):
        if math.isnan(loss):
            yield WordScore(word[0], word.start(), word.end(), None, None)
        else:
            yield WordScore(word[0], word.start(), word.end(), loss, loss / math.log(2))
