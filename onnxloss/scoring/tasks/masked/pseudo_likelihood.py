"""The pseudo-log-likelihood: the sum, over a text's own tokens, of each one's log-probability when it is masked.

With "token" masking a token alone is masked (Salazar et al. 2020). With "word" masking, so are the later pieces of its
word (Kauf and Ivanova 2023). Special tokens are fed, and not scored.
"""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from onnxloss.errors import OnnxLossError
from onnxloss.options.scoring import ScoreOptions
from onnxloss.scoring.perplexity.protocols import Protocol, WindowedText
from onnxloss.scoring.perplexity.windows import Windowing
from onnxloss.scoring.request import Request
from onnxloss.scoring.rows.prepared import ContextAndText, PreparedText
from onnxloss.scoring.tasks.masked.requests import MaskedWindow
from onnxloss.scoring.text import row_notices, unread
from onnxloss.scoring.text.tokenizer import Tokenizer
from onnxloss.scoring.text.tokens import Tokens

_DEFAULT_WINDOW = 512  # each token costs a run of its whole window


def protocol(masking: str | None) -> Protocol:
    masking = masking or "token"
    return Protocol(
        "pseudo-log-likelihood",
        functools.partial(_make_requests, masking=masking),
        default_window=_DEFAULT_WINDOW,
        takes_stride=True,
        masking=masking,
        shortest_text="a token",
    )


def prepare(tokenizer: Tokenizer, items: Sequence[ContextAndText], options: ScoreOptions) -> list[PreparedText]:
    """A context is tokenised together with its text. Every token that reaches into the text is scored."""
    chosen = protocol(options.masking)
    windowing = chosen.windowing(tokenizer.facts.context_length, options.window, options.stride)
    prepared = []
    for context, text in items:
        assert isinstance(text, str)
        context = context or ""
        together = _split(tokenizer, context + text, chosen.masking)
        first = int(np.searchsorted(together.offsets[:, 1], len(context), side="right")) if context else 0
        tokens = together[first:].shifted(-len(context))
        requests = list(_windows(tokenizer, together, first, windowing))
        is_target = _is_scored(tokenizer, tokens.ids)
        notices = _about_masks(tokenizer, tokens) + unread.of_context(tokenizer, context, together.ids[:first])
        cut_tokens = min(requests[-1].start, first) if requests else 0
        prepared.append(PreparedText.of(tokenizer, text, tokens, requests, is_target, notices, cut_tokens))
    return prepared


def _make_requests(
    documents: Iterable[str], tokenizer: Tokenizer, windowing: Windowing, masking: str
) -> Iterator[WindowedText]:
    for text in documents:
        own = _split(tokenizer, text, masking)
        tokens = tokenizer.between_added(own, len(text))
        requests = list(_windows(tokenizer, own, 0, windowing))
        yield WindowedText(text, tokens, requests, notices=_about_masks(tokenizer, own))


def _about_masks(tokenizer: Tokenizer, tokens: Tokens) -> list[row_notices.RowNotice]:
    names = map(tokenizer.name_of, tokens.ids[~_is_scored(tokenizer, tokens.ids)].tolist())
    return row_notices.counted(row_notices.HOLDS_MASK, len("".join(names).encode()))


def _split(tokenizer: Tokenizer, text: str, masking: str | None) -> Tokens:
    """The text's own tokens, without those at its ends that the tokenizer adds anyway.

    Those up to the next `begins_word` are masked together.
    """
    tokens = tokenizer.split(text, with_words=masking == "word")
    if tokens.starts_with(tokenizer.ids_before):
        tokens = tokens[len(tokenizer.ids_before) :]
    if tokens[::-1].starts_with(tokenizer.ids_after[::-1]):
        tokens = tokens[: len(tokens) - len(tokenizer.ids_after)]
    if tokens.begins_word is None:
        return dataclasses.replace(tokens, begins_word=np.ones(len(tokens), bool))
    if not tokenizer.splits_words:
        raise OnnxLossError("This tokenizer does not split a text into words. Use --masking token.")
    return tokens


def _windows(tokenizer: Tokenizer, own: Tokens, first: int, windowing: Windowing) -> Iterator[Request]:
    """Score own[first:]. A text that does not fit is scored a stride at a time, in a window centred on that stride."""
    before, after = (np.array(ids, own.ids.dtype) for ids in (tokenizer.ids_before, tokenizer.ids_after))
    room = windowing.window - len(before) - len(after)
    if room < 1:
        raise OnnxLossError(f"The tokenizer adds {len(before) + len(after)} tokens to a text. Use a wider --window.")
    if windowing.stride > room:
        raise OnnxLossError(f"The window has room for {room:,} of a text's tokens. Use a --stride of that or less.")
    step = room if len(own) <= room else windowing.stride
    is_scored = _is_scored(tokenizer, own.ids)
    assert own.begins_word is not None
    word_starts = np.append(np.flatnonzero(own.begins_word), len(own))
    for first_target in range(first, len(own), step):
        targets = np.arange(first_target, min(first_target + step, len(own)))
        centred_start = first_target - (room - len(targets)) // 2
        start = max(min(centred_start, len(own) - room), 0)  # the window stays inside the text
        targets = targets[is_scored[targets]]
        if not len(targets):
            continue
        word_ends = np.minimum(word_starts[np.searchsorted(word_starts, targets, side="right")], start + room)
        yield MaskedWindow(
            np.concatenate([before, own.ids[start : start + room], after]),
            positions=targets - start + len(before),
            targets=own.ids[targets],
            start=start,
            mask_id=_mask_id(tokenizer),
            masked_until=word_ends - start + len(before),
            added_in_front=len(before),
        )


def _is_scored(tokenizer: Tokenizer, ids: np.ndarray) -> np.ndarray:
    """All but a mask, and a token that the tokenizer adds, as when a text spells [SEP] between two sentences."""
    return ~np.isin(ids, [_mask_id(tokenizer), *tokenizer.ids_before, *tokenizer.ids_after])


def _mask_id(tokenizer: Tokenizer) -> int:
    if tokenizer.facts.mask_token_id is None:
        raise OnnxLossError(
            "This model's tokenizer names no mask token, so text cannot be scored. Name a mask_token in its "
            "tokenizer_config.json and export again, or pass masked ids and labels to `.loss`."
        )
    return tokenizer.facts.mask_token_id
