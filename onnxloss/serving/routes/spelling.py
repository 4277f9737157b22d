"""The text of a choice, and the part of it that each token stands for."""

import itertools
from dataclasses import dataclass

import numpy as np

from onnxloss.scoring.text.tokenizer import Tokenizer
from onnxloss.serving.routes.choices import Choice


@dataclass(frozen=True)
class Spelling:
    """The tokens join to the text, but for those that stand for none of it, such as BOS. Those have their names.

    A character of several tokens goes with the last of them, and the others are empty.
    """

    text: str
    tokens: list[str]
    offsets: list[int]  # in characters

    def followed_by(self, other: "Spelling") -> "Spelling":
        offsets = [len(self.text) + offset for offset in other.offsets]
        return Spelling(self.text + other.text, self.tokens + other.tokens, self.offsets + offsets)


def of_prompt(tokenizer: Tokenizer, choice: Choice) -> Spelling:
    text, tokens = choice.prompt.text, choice.prompt.tokens
    if text is None or tokens is None:
        parts = tokenizer.spellings(choice.prompt.ids)
        return Spelling("".join(parts), parts, _starts(parts))
    return Spelling(text, list(tokenizer.spell(text, tokens)), tokens.cuts(len(text))[:-1].tolist())


def of_new_tokens(tokenizer: Tokenizer, choice: Choice) -> tuple[Spelling, str]:
    """The text ends before any stop. Also returns the `finish_reason`."""
    new_ids, stopping = choice.text.new_ids, choice.stopping
    # What a token adds depends on those before it: a first one may lose its space, and a character may be unfinished.
    earlier = choice.prompt.ids if choice.prompt.text is None else tokenizer.split("a").ids
    parts = tokenizer.spellings(np.concatenate([earlier, new_ids]).astype(np.int64))[len(earlier) :] if new_ids else []
    markers = {*tokenizer.marker_ids, *stopping.ids}
    written = ["" if token_id in markers else part for token_id, part in zip(new_ids, parts, strict=True)]
    text = "".join(written)
    stops = [index for index in map(text.find, stopping.texts) if index >= 0]
    text = text[: min(stops, default=len(text))]
    offsets = [min(start, len(text)) for start in _starts(written)]
    return Spelling(text, parts, offsets), "stop" if stops or (new_ids and stopping(new_ids)) else "length"


def _starts(parts: list[str]) -> list[int]:
    return list(itertools.accumulate(map(len, parts), initial=0))[:-1]
