"""The results of `.score` and `.loglikelihood`, made from the values of each target."""

import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxloss.runtime.runner import TargetValues
from onnxloss.scoring.texts import PreparedText, ScoreOptions
from onnxloss.scoring.tokenizer import Tokenizer
from onnxloss.scoring.totals import exp


@dataclass(frozen=True)
class TokenScore:
    token: str
    id: int
    start: int  # characters of the text
    end: int
    loss: float | None  # None for a first token with nothing before it
    rank: int | None = None  # 1 is the model's first choice
    entropy: float | None = None  # of the prediction that this token was scored by, in nats


@dataclass(frozen=True)
class WordScore:
    word: str
    start: int
    end: int
    loss: float | None  # nats; None where one of its tokens was not scored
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
    per_token = per_word = None
    if options.per_token or options.rank or options.entropy:
        per_token = _token_scores(tokenizer, text, values, options)
    if options.per_word:
        per_word = _word_scores(text, values["loss"])
    target_count = len(values["loss"])
    if not target_count:
        return Score(None, 0, None, None, per_token, per_word)
    nll = float(values["loss"].sum(dtype=np.float64))
    loss = nll / target_count
    return Score(nll, target_count, loss, exp(loss), per_token, per_word)


def _token_scores(
    tokenizer: Tokenizer, text: PreparedText, values: TargetValues, options: ScoreOptions
) -> list[TokenScore]:
    def for_each_token(name: str, wanted: bool) -> list[Any]:
        """None for a token that was not scored."""
        column = np.full(len(text.tokens.ids), None)
        if wanted:
            column[text.scored_tokens] = values[name].tolist()
        return column.tolist()

    losses = for_each_token("loss", wanted=True)
    ranks = for_each_token("rank", options.rank)
    entropies = for_each_token("entropy", options.entropy)
    offsets = text.tokens.offsets.tolist()
    scores = []
    for index, token_id in enumerate(text.tokens.ids.tolist()):
        start, end = offsets[index]
        spelling = text.text[start:end] or tokenizer.decode([token_id])  # an added token spans no character
        scores.append(TokenScore(spelling, token_id, start, end, losses[index], ranks[index], entropies[index]))
    return scores


def _word_scores(text: PreparedText, losses: np.ndarray) -> list[WordScore]:
    """A token belongs to the first word that ends after its start, so spaces go with the word that follows."""
    words = list(re.finditer(r"\S+", text.text))
    if not words:
        return []
    token_starts = text.tokens.offsets[:, 0]
    word_of_token = np.searchsorted([word.end() for word in words], token_starts, side="right")
    word_of_token = np.minimum(word_of_token, len(words) - 1)  # trailing spaces go with the last word
    token_losses = np.full(len(token_starts), np.nan)  # an unscored token makes its word's sum NaN
    token_losses[text.scored_tokens] = losses
    word_losses = np.bincount(word_of_token, weights=token_losses, minlength=len(words))

    scores = []
    for word, loss in zip(words, word_losses.tolist(), strict=True):
        if math.isnan(loss):
            scores.append(WordScore(word[0], word.start(), word.end(), None, None))
        else:
            scores.append(WordScore(word[0], word.start(), word.end(), loss, loss / math.log(2)))
    return scores
