"""Compare models whose vocabularies differ. Each scores its own tokens, and the figures cover what both scored."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from onnxloss import notices
from onnxloss.checks.compare.comparison import Comparison, OwnFigures, comparison_of
from onnxloss.errors import OnnxLossError
from onnxloss.notices import Notice
from onnxloss.scoring.model import Model
from onnxloss.scoring.perplexity.documents import AnyDocument
from onnxloss.scoring.perplexity.measure import Perplexity, measure_perplexity
from onnxloss.scoring.perplexity.protocols import WindowedText
from onnxloss.scoring.perplexity.windowed_corpus import Method
from onnxloss.scoring.text import scored_text
from onnxloss.scoring.text.tokens import Tokens

_TOKENIZERS_DIFFER = Notice(
    "other-vocabulary",
    "The tokenizers differ, so the models predict different tokens: only bits per byte compares, over the text that "
    "both scored. The perplexity ratio, KL divergence and top-1 agreement need one vocabulary.",
)
_BOTH_GET_BOS = Notice("bos-for-both", "Only one of the tokenizers adds BOS, so each model was given its own.")


@dataclass(frozen=True)
class _Scored:
    """A text as one model read it. The arrays are [tokens]."""

    text: str
    tokens: Tokens
    is_target: np.ndarray
    losses: np.ndarray  # 0 where a token is no target

    def part(self, start: int, stop: int) -> "_Scored":
        """The characters from `start` to `stop`, with the tokens that reach into them."""
        starts, ends = self.tokens.offsets.T
        own = slice(np.searchsorted(ends, start, side="right"), np.searchsorted(starts, stop))
        return _Scored(self.text[start:stop], self.tokens[own].shifted(-start), self.is_target[own], self.losses[own])


@dataclass(frozen=True)
class _Run:
    """One model's pass over the documents."""

    model: Model
    result: Perplexity
    texts: list[WindowedText]
    losses: list[np.ndarray]  # for each request of those texts

    def scored(self) -> Iterator[_Scored]:
        remaining = iter(self.losses)
        for text in self.texts:
            losses = np.zeros(len(text.tokens))
            for request in text.requests:
                losses[request.target_indices] = next(remaining)
            yield _Scored(text.text, text.tokens, text.is_target, losses)

    def own_figures(self, nll: float, byte_count: int) -> OwnFigures:
        result = self.result
        return OwnFigures(result.perplexity, nll / math.log(2) / byte_count, result.tokens / result.seconds)


def compare(
    base: Model, others: Sequence[Model], documents: Sequence[AnyDocument], options: Method, show_progress: bool
) -> list[Comparison]:
    def run(model: Model, bos: bool | None) -> _Run:
        texts: list[WindowedText] = []
        losses: list[np.ndarray] = []
        with model.in_memory() as engine:
            result = measure_perplexity(
                engine,
                model.tokenizer,
                documents,
                dataclasses.replace(options, bos=bos),
                show_progress,
                observe=lambda _, own: losses.append(own),
                observe_text=texts.append,
            )
        return _Run(model, result, texts, losses)

    run_base = functools.cache(functools.partial(run, base))
    windowing = options.windowing(base.manifest.model.context_length)
    comparisons = []
    for other in others:
        bos = True if options.protocol.takes_bos and _one_lacks_bos(base, other) else None
        base_run = run_base(bos)
        with notices.apart() as own_notices:
            other_run = run(other, bos)
        nlls, byte_count = _of_shared(base_run, other_run)
        if options.wikitext or options.protocol.sizes_as_lm_eval:  # as the base counts them, less those left out
            byte_count += base_run.result.bytes - _of_shared(base_run, base_run)[1]
        if byte_count <= 0:
            raise OnnxLossError("The two models score no text in common. Give longer texts, or --protocol sliding.")
        figures = base_run.own_figures(nlls[0], byte_count), other_run.own_figures(nlls[1], byte_count)
        told = [_TOKENIZERS_DIFFER, *([_BOTH_GET_BOS] if bos else []), *own_notices]
        comparisons.append(comparison_of(*figures, other, base_run.result.tokens, options.protocol, windowing, told))
    return comparisons


def _one_lacks_bos(*models: Model) -> bool:
    """And it has a token that can stand in."""
    lacking = [model.manifest.model for model in models if not model.tokenizer.ids_before]
    return len(lacking) == 1 and (lacking[0].bos_token_id, lacking[0].eos_token_id) != (None, None)


def _of_shared(*runs: _Run) -> tuple[list[float], int]:
    """Each model's loss on the text that all scored, and its bytes."""
    nlls, byte_count = [0.0] * len(runs), 0
    for texts in _same_texts(runs):
        if not all(text.is_target.any() for text in texts):
            continue
        for side, (text, is_shared) in enumerate(zip(texts, _shared_tokens(texts), strict=True)):
            size = scored_text.measure(runs[side].model.tokenizer, text.text, text.tokens, is_shared)
            nlls[side] += float(text.losses[is_shared].sum()) + size.unread.charge
            byte_count += size.bytes if side == 0 else 0
    return nlls, byte_count


def _same_texts(runs: Sequence[_Run]) -> Iterator[Sequence[_Scored]]:
    """Each template writes a conversation in its own way. What they share is the contents that all write whole."""
    for windowed, *texts in zip(runs[0].texts, *(run.scored() for run in runs), strict=True):
        if windowed.conversation is None:
            yield texts
            continue
        places = [0] * len(texts)
        for content in windowed.conversation.texts():
            starts = [text.text.find(content, place) for text, place in zip(texts, places, strict=True)]
            if min(starts) >= 0:
                places = [start + len(content) for start in starts]
                yield list(map(_Scored.part, texts, starts, places))


def _shared_tokens(texts: Sequence[_Scored]) -> list[np.ndarray]:
    """For each tokenising of one text, bool [tokens].

    The text is cut into pieces wherever all have a boundary between tokens. A piece is shared if all scored the whole
    of it. A token that a tokenizer adds, such as EOS, is in no piece.
    """
    cuts = [text.tokens.cuts(len(text.text)) for text in texts]
    bounds = functools.reduce(np.intersect1d, cuts)
    pieces = [np.searchsorted(bounds, own[:-1], side="right") - 1 for own in cuts]
    is_shared = np.ones(len(bounds), bool)
    for text, piece in zip(texts, pieces, strict=True):
        is_shared[piece[~text.is_target & ~text.tokens.is_added]] = False
    return [is_shared[piece] & ~text.tokens.is_added for text, piece in zip(texts, pieces, strict=True)]
