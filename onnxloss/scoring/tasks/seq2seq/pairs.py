"""Score a target given its source. The two are tokenised apart, each with its special tokens, so an EOS counts."""

import functools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from onnxloss.errors import BadRowError
from onnxloss.options.scoring import ScoreOptions, WindowOptions
from onnxloss.scoring.perplexity.documents import Pair
from onnxloss.scoring.perplexity.protocols import Protocol, WindowedText
from onnxloss.scoring.perplexity.windows import Windowing
from onnxloss.scoring.rows.prepared import ContextAndText, PreparedText
from onnxloss.scoring.tasks.seq2seq.requests import Seq2SeqRequest
from onnxloss.scoring.text import row_notices, unread
from onnxloss.scoring.text.tokenizer import Tokenizer
from onnxloss.scoring.text.tokens import Tokens

_DEFAULT_WINDOW = 2048  # the most tokens in a source or a target. Attention's memory is its square.


def prepare(tokenizer: Tokenizer, items: Sequence[ContextAndText], options: ScoreOptions) -> list[PreparedText]:
    window = PROTOCOL.windowing(tokenizer.facts.context_length, options.window).window
    source_ids = functools.cache(functools.partial(_source_ids, tokenizer, window=window))
    prepared = []
    for source, target in items:
        assert source is not None and isinstance(target, str)
        tokens = _target_tokens(tokenizer, target, window)
        request = Seq2SeqRequest.of(source_ids(source), tokens.ids, tokenizer.facts)
        notices = _about_source(tokenizer, source, request.source)
        prepared.append(PreparedText.of(tokenizer, target, tokens, [request], np.ones(len(tokens), bool), notices))
    return prepared


def refuse_bad_pair(tokenizer: Tokenizer, options: WindowOptions, item: ContextAndText) -> None:
    """Refuse a source or a target that is too long. One of at most half a window of bytes is not even tokenised."""
    window = PROTOCOL.windowing(tokenizer.facts.context_length, options.window).window
    source, target = item
    for own_tokenizer, text, name in ((tokenizer.for_sources, source, "source"), (tokenizer, target, "target")):
        if isinstance(text, str) and 2 * len(text.encode()) > window:
            _encode(own_tokenizer, text, window, name)


def _make_requests(documents: Iterable[Pair], tokenizer: Tokenizer, windowing: Windowing) -> Iterator[WindowedText]:
    for pair in documents:
        tokens = _target_tokens(tokenizer, pair.target, windowing.window)
        source = _source_ids(tokenizer, pair.source, windowing.window)
        request = Seq2SeqRequest.of(source, tokens.ids, tokenizer.facts)
        fed, notices = tokens.after(request.ids[:1].tolist()), _about_source(tokenizer, pair.source, source)
        yield WindowedText(pair.target, fed, [request], source=pair.source, notices=notices)


def _about_source(tokenizer: Tokenizer, source: str, ids: np.ndarray) -> list[row_notices.RowNotice]:
    blank = row_notices.flag(row_notices.BLANK_SOURCE, not source.strip())
    return blank + unread.of_context(tokenizer.for_sources, source, ids)


def _target_tokens(tokenizer: Tokenizer, target: str, window: int) -> Tokens:
    """A blank target has nothing to score. As an EOS alone, it would be likelier than most real candidates."""
    tokens = _encode(tokenizer, target, window, "target")
    return tokens if target.strip() else tokens[:0]


def _source_ids(tokenizer: Tokenizer, source: str, window: int) -> np.ndarray:
    tokens = _encode(tokenizer.for_sources, source, window, "source")
    if not len(tokens):
        raise BadRowError("A source is empty, and this tokenizer adds no token to it. Give it some text.")
    return tokens.ids


def _encode(tokenizer: Tokenizer, text: str, window: int, name: str) -> Tokens:
    tokens = tokenizer.between_added(tokenizer.split(text), len(text))
    if len(tokens) > window:
        is_limit = window == tokenizer.facts.context_length
        fix = "That is all that the model takes, so shorten it" if is_limit else "Shorten it, or raise --window"
        raise BadRowError(
            f"The {name} that begins {text[:30]!r} has {len(tokens):,} tokens, and is never cut to fit a window of "
            f"{window:,}. {fix}."
        )
    return tokens


PROTOCOL = Protocol("seq2seq", _make_requests, default_window=_DEFAULT_WINDOW, shortest_text="a token")
