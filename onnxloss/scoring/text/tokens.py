"""A tokenised text, and which of its characters each token stands for."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Tokens:
    ids: np.ndarray  # int32 [tokens]
    offsets: np.ndarray  # [tokens, 2]: the start and end of each, in characters, as the tokenizer gives them
    is_added: np.ndarray  # bool [tokens]: put at an end of the text, as BOS is, and not made from it
    begins_word: np.ndarray | None = None  # bool [tokens], where it was asked for: as the tokenizer splits words

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, part: slice) -> "Tokens":
        begins_word = None if self.begins_word is None else self.begins_word[part]
        return Tokens(self.ids[part], self.offsets[part], self.is_added[part], begins_word)

    def starts_with(self, ids: Sequence[int]) -> bool:
        return self.ids[: len(ids)].tolist() == list(ids)

    def after(self, ids: Sequence[int]) -> "Tokens":
        """These tokens with `ids` added in front."""
        return join([self._added(ids, at=0), self]) if ids else self

    def before(self, ids: Sequence[int], text_length: int) -> "Tokens":
        """These tokens with `ids` added at the end."""
        return join([self, self._added(ids, at=text_length)]) if ids else self

    def shifted(self, characters: int) -> "Tokens":
        """With this added to each offset. None goes below 0."""
        return Tokens(self.ids, np.maximum(self.offsets.astype(np.int64) + characters, 0), self.is_added)

    def cuts(self, text_length: int) -> np.ndarray:
        """[tokens + 1]: token i stands for text[cuts[i] : cuts[i + 1]], so the tokens join to the text.

        Offsets cannot serve, since they overlap and leave gaps. Here:

        1. A character of several tokens goes with the last of them.
        2. Characters between two tokens, such as a space that the tokenizer drops, go with the second.
        3. Characters after the last token go with it.
        4. An added token stands for no character.
        """
        cuts = np.zeros(len(self) + 1, np.int64)
        own = np.flatnonzero(~self.is_added)
        if len(own):
            starts, ends = self.offsets[own].T
            cuts[own[:-1] + 1] = np.minimum(ends[:-1], starts[1:])
            cuts[own[-1] + 1] = text_length
        return np.maximum.accumulate(cuts)

    def cut(self, index: int, text_length: int) -> int:
        """cuts(text_length)[index], without the memory that all of a long text's take."""
        if index >= len(self):
            return text_length
        before = next((own for own in range(index - 1, -1, -1) if not self.is_added[own]), None)
        after = next((own for own in range(index, len(self)) if not self.is_added[own]), None)
        if before is None:
            return 0
        return text_length if after is None else int(min(self.offsets[before, 1], self.offsets[after, 0]))

    def _added(self, ids: Sequence[int], at: int) -> "Tokens":
        offsets = np.full((len(ids), 2), at, self.offsets.dtype)
        return Tokens(np.array(ids, np.int32), offsets, np.ones(len(ids), bool))


def join(parts: Sequence[Tokens]) -> Tokens:
    word_starts = [part.begins_word for part in parts if part.begins_word is not None]
    return Tokens(
        np.concatenate([part.ids for part in parts]),
        np.concatenate([part.offsets for part in parts]),
        np.concatenate([part.is_added for part in parts]),
        np.concatenate(word_starts) if len(word_starts) == len(parts) else None,
    )
