"""The size of just the text that some tokens stand for, so that a loss and its divisor cover the same text."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np

from onnxloss.scoring.text import unread
from onnxloss.scoring.text.tokenizer import Tokenizer
from onnxloss.scoring.text.tokens import Tokens
from onnxloss.scoring.text.unread import Unread

WORD = re.compile(r"\S+")
_SPACE = re.compile(r"\s")
_TWO_NON_SPACES = re.compile(r"\S\S")


@dataclass(frozen=True)
class Size:
    bytes: int = 0
    words: int = 0  # those of which some part is scored
    unread: Unread = field(default_factory=Unread)

    def __add__(self, other: "Size") -> "Size":
        return Size(self.bytes + other.bytes, self.words + other.words, self.unread + other.unread)


def count_words(text: str) -> int:
    return sum(1 for _ in WORD.finditer(text))


def measure(
    tokenizer: Tokenizer, text: str, tokens: Tokens, is_scored: np.ndarray, joins: Collection[int] = ()
) -> Size:
    """`is_scored` is bool [tokens]. At each of `joins` a new document begins, and so a new word."""
    joins_in_words = [join for join in joins if _TWO_NON_SPACES.match(text, join - 1)]

    def bytes_in_earlier_tokens(index: int, cut: int) -> int:
        """Of the character at `cut`, which may be spread over several tokens."""
        in_later_tokens = tokenizer.bytes_of_cut_character(tokens.ids[index:])
        return max(len(text[cut : cut + 1].encode()) - in_later_tokens, 0) if in_later_tokens else 0

    size, counted_up_to = Size(), 0
    stretches = np.flatnonzero(np.diff(is_scored, prepend=False, append=False)).reshape(-1, 2)
    for start, stop in stretches.tolist():
        first, last = tokens.cut(start, len(text)), tokens.cut(stop, len(text))
        part = text[first:last]
        byte_count = len(part.encode()) + bytes_in_earlier_tokens(stop, last) - bytes_in_earlier_tokens(start, first)
        word_count = count_words(part) + sum(first < join < last for join in joins_in_words)
        if part and counted_up_to and not _SPACE.search(text, counted_up_to - 1, first + 1):
            word_count -= 1  # the stretch before has counted its first word
        counted_up_to = last if part else counted_up_to
        size += Size(byte_count, word_count, unread.count(tokenizer, text, tokens[start:stop], slice(first, last)))
    return size
