"""One result for each text, or for each continuation of a context."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from onnxloss import progress
from onnxloss.errors import OnnxLossError, warn
from onnxloss.graph.names import Want
from onnxloss.scoring import protocols
from onnxloss.scoring.engine import Answer, Engine, RunBatch
from onnxloss.scoring.request import Request, rolling, sliding
from onnxloss.scoring.tokenizer import Tokenizer, Tokens
from onnxloss.scoring.totals import exp


@dataclass(frozen=True)
class ScoreOptions:
    bos: bool = False
    window: int | None = None
    stride: int | None = None
    per_token: bool = False
    per_word: bool = False
    rank: bool = False
    entropy: bool = False

    @property
    def want(self) -> Want:
        return Want.DETAIL if self.rank or self.entropy else Want.LOSS


@dataclass(frozen=True)
class TokenScore:
    token: str
    id: int
    start: int
    end: int
    loss: float | None  # None for a first token with nothing before it
    rank: int | None = None  # 1 is the model's first choice
    entropy: float | None = None


@dataclass(frozen=True)
class WordScore:
    word: str
    start: int
    end: int
    loss: float | None  # nats; None where one of its tokens was not scored
    surprisal: float | None  # the same in bits


@dataclass(frozen=True)
class Score:
    nll: float | None
    tokens: int
    loss: float | None
    perplexity: float | None
    per_token: list[TokenScore] | None = None
    per_word: list[WordScore] | None = None


@dataclass(frozen=True)
class LogLikelihood:
    logprob: float
    is_greedy: bool
    tokens: int


@dataclass(frozen=True)
class Prepared:
    """A text ready to score: its own tokens, of which the requests score the last ones, in order."""

    text: str
    tokens: Tokens
    requests: list[Request]


def prepare(
    tokenizer: Tokenizer, limit: int | None, pairs: Iterable[tuple[str | None, str]], options: ScoreOptions
) -> list[Prepared]:
    """Each pair is a context, or None, and a text. `limit` is the model's context."""
    windows = protocols.windows("sliding", limit, options.window, options.stride)
    return [
        _text(tokenizer, text, windows, options.bos)
        if context is None
        else _continuation(tokenizer, context, text, limit, options)
        for context, text in pairs
    ]


def _text(tokenizer: Tokenizer, text: str, w: protocols.Windows, bos: bool) -> Prepared:
    tokens = tokenizer.encode(text)
    full = tokens.after(tokenizer.prefix) if bos else tokens
    added = len(tokens.ids) > 0 and tokens.ids[0] == tokenizer.added_bos and not tokens.offsets[0].any()
    return Prepared(text, tokens[int(added) :], list(sliding(full.ids, w.window, w.stride, tokenizer.added_bos)))


def _continuation(tokenizer: Tokenizer, context: str, text: str, limit: int | None, options: ScoreOptions) -> Prepared:
    """Split as lm-eval splits it."""
    if options.bos or options.stride is not None:
        warn("A continuation follows its own context, so bos and stride have no effect on it.")
    if not isinstance(context, str) or not isinstance(text, str):
        raise OnnxLossError(f"A context and its continuation must both be text, not {(context, text)!r:.80}.")
    lead = tokenizer.encode(context.rstrip()).ids if context else np.zeros(0, np.int32)
    whole = tokenizer.encode(context + text, special=bool(context))
    own = whole[len(lead) :]
    if not len(lead):
        own = own.after(tokenizer.prefix)[1:]
        lead = np.array([tokenizer.prefix], np.int32)
    ids = np.concatenate([lead, own.ids])
    window = options.window or limit or len(ids)
    if len(ids) > window + 1:
        warn(f"A context and its continuation pass {window:,} tokens, so the context loses its beginning.")
    offsets = np.maximum(own.offsets.astype(np.int64) - len(context), 0)
    return Prepared(text, Tokens(own.ids, offsets), list(rolling(ids, len(lead), window)))


def answer(
    engine: Engine,
    rows: Sequence[Prepared],
    want: Want,
    advance: progress.Advance = progress.ignore,
    run_batch: RunBatch | None = None,
) -> list[Answer]:
    """Each row's answers, joined over its windows."""
    answers = iter(engine.answer([r for row in rows for r in row.requests], want, advance, run_batch))
    joined = []
    for row in rows:
        parts = [next(answers) for _ in row.requests]
        joined.append({name: np.concatenate([p[name] for p in parts] or [np.zeros(0)]) for name in want.value})
    return joined


def targets(rows: Sequence[Prepared]) -> int:
    return sum(request.count for row in rows for request in row.requests)


def to_loglikelihood(found: Answer) -> LogLikelihood:
    losses = found["loss"]
    return LogLikelihood(0.0 - float(losses.sum(dtype=np.float64)), bool(found["greedy"].all()), len(losses))


def to_score(tokenizer: Tokenizer, row: Prepared, found: Answer, options: ScoreOptions) -> Score:
    count = len(found["loss"])
    unscored = len(row.tokens.ids) - count

    def column(name: str, wanted: bool = True) -> list:
        return [None] * unscored + found[name].tolist() if wanted else [None] * len(row.tokens.ids)

    per_token = None
    if options.per_token or options.rank or options.entropy:
        figures = zip(column("loss"), column("rank", options.rank), column("entropy", options.entropy), strict=True)
        per_token = [
            TokenScore(row.text[start:end] or tokenizer.decode([token]), token, start, end, *rest)
            for token, (start, end), rest in zip(
                row.tokens.ids.tolist(), row.tokens.offsets.tolist(), figures, strict=True
            )
        ]
    per_word = _words(row, column("loss")) if options.per_word else None
    if not count:
        return Score(None, 0, None, None, per_token, per_word)
    nll = float(found["loss"].sum(dtype=np.float64))
    return Score(nll, count, nll / count, exp(nll / count), per_token, per_word)


def _words(row: Prepared, losses: list[float | None]) -> list[WordScore]:
    """A token belongs to the first word that ends after its start, so spaces go with the word that follows."""
    words = list(re.finditer(r"\S+", row.text))
    if not words:
        return []
    owners = np.searchsorted([word.end() for word in words], row.tokens.offsets[:, 0], side="right")
    sums = np.bincount(np.minimum(owners, len(words) - 1), np.array(losses, np.float64), len(words))
    known = [None if math.isnan(total) else total for total in sums.tolist()]
    return [
        WordScore(word[0], word.start(), word.end(), total, None if total is None else total / math.log(2))
        for word, total in zip(words, known, strict=True)
    ]
