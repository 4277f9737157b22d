"""Count the text that a tokenizer cannot read. The model never predicts it, so its loss comes out too low."""

from dataclasses import dataclass

import numpy as np

from onnxloss.scoring.text import row_notices
from onnxloss.scoring.text.tokenizer import Tokenizer
from onnxloss.scoring.text.tokens import Tokens


@dataclass(frozen=True)
class Unread:
    unknown_tokens: int = 0
    dropped_characters: int = 0  # besides whitespace
    bytes: int = 0  # of both

    def __add__(self, other: "Unread") -> "Unread":
        return Unread(*(count + vars(other)[name] for name, count in vars(self).items()))

    @property
    def charge(self) -> float:
        return row_notices.charge(self.notices)

    @property
    def notices(self) -> list[row_notices.RowNotice]:
        return row_notices.counted(row_notices.UNREADABLE, self.bytes)


def count(tokenizer: Tokenizer, text: str, tokens: Tokens, part: slice = slice(None)) -> Unread:
    """`tokens` are those of text[part], with offsets into all of `text`."""
    unknown: list[str] = []
    if tokenizer.unknown_id is not None:
        name = tokenizer.name_of(tokenizer.unknown_id)
        spans = tokens.offsets[(tokens.ids == tokenizer.unknown_id) & ~tokens.is_added].tolist()
        unknown = [text[start:stop] for start, stop in spans if text[start:stop].strip() != name]  # unless it is spelt
    own_text = text[part]
    dropped = {character: own_text.count(character) for character in filter(tokenizer.drops, set(own_text))}
    size = sum(len((piece.strip() or piece).encode()) for piece in unknown)
    size += sum(len(character.encode()) * times for character, times in dropped.items())
    return Unread(len(unknown), sum(dropped.values()), size)


def of_context(tokenizer: Tokenizer, context: str, ids: np.ndarray) -> list[row_notices.RowNotice]:
    """Of text that the model reads, and does not predict."""
    unknown_id = tokenizer.unknown_id
    has_unknown = unknown_id is not None and (ids == unknown_id).sum() > context.count(tokenizer.name_of(unknown_id))
    return row_notices.flag(row_notices.UNREADABLE_CONTEXT, has_unknown or any(map(tokenizer.drops, set(context))))
