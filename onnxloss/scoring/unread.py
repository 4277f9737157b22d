"""Count the text that a tokenizer cannot read. The model never predicts it, so its loss comes out too low."""

import unicodedata
from dataclasses import dataclass

import numpy as np

from onnxloss.errors import warn
from onnxloss.scoring.tokenizer import Tokenizer
from onnxloss.scoring.tokens import Tokens

_VISIBLE_CATEGORIES = "LNPS"  # letters, numbers, punctuation and symbols; normalisers drop the others on purpose


@dataclass(frozen=True)
class Unread:
    unknown_tokens: int = 0
    dropped_characters: int = 0  # by a tokenizer that has no unknown token; its offsets then shift, so this is near

    def __add__(self, other: "Unread") -> "Unread":
        return Unread(self.unknown_tokens + other.unknown_tokens, self.dropped_characters + other.dropped_characters)

    def warn(self, token_count: int) -> None:
        consequence = "The model does not predict that text, so the loss and the bits per byte are too low."
        if self.unknown_tokens:
            share = min(self.unknown_tokens / max(token_count, 1), 1)
            warn(
                f"{self.unknown_tokens:,} token(s), {100 * share:.3g}% of those scored, are the unknown token, which "
                f"stands for characters that the tokenizer lacks. {consequence}"
            )
        if self.dropped_characters:
            warn(f"The tokenizer dropped about {self.dropped_characters:,} character(s) that it lacks. {consequence}")


def count(tokenizer: Tokenizer, text: str, tokens: Tokens, start: int = 0, stop: int | None = None) -> Unread:
    """In the part of `text` that tokens[start:stop] stand for."""
    part = tokens[start:stop]
    offsets = part.offsets[~part.is_added]
    if tokenizer.unknown_id is not None:
        name = tokenizer.name_of(tokenizer.unknown_id)
        spans = part.offsets[(part.ids == tokenizer.unknown_id) & ~part.is_added].tolist()
        return Unread(unknown_tokens=sum(text[left:right].strip() != name for left, right in spans))  # unless spelt

    # Dropped characters lie before the first token, between two, or after the last.
    first = 0 if start == 0 or not len(offsets) else offsets[0, 0]
    last = len(text) if stop is None or stop >= len(tokens) else offsets[:, 1].max(initial=first)
    gaps = np.concatenate([[first], offsets.ravel(), [last]]).reshape(-1, 2)
    between = "".join(text[left:right] for left, right in gaps[gaps[:, 0] < gaps[:, 1]].tolist()).replace(" ", "")
    return Unread(dropped_characters=sum(unicodedata.category(each)[0] in _VISIBLE_CATEGORIES for each in between))
