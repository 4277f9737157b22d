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


@dataclass(frozen=True)
class Spelt:
    prompt: Spelling
    new: Spelling  # its text ends before any stop, and its tokens do not
    finish_reason: str


def of(tokenizer: Tokenizer, choice: Choice) -> Spelt:
    text, tokens, length = choice.prompt.text, choice.prompt.tokens, len(choice.prompt.ids)
    if text is None or tokens is None:  # a new token may finish its last character
        parts = tokenizer.spellings(np.array(choice.text.ids), is_finished=True)
        prompt, new_parts = Spelling("".join(parts[:length]), parts[:length], _starts(parts[:length])), parts[length:]
    else:
        prompt = Spelling(text, list(tokenizer.spell(text, tokens)), tokens.cuts(len(text))[:-1].tolist())
        new_parts = tokenizer.spellings(np.array(choice.text.new_ids), goes_on=True, is_finished=True)
    return Spelt(prompt, *_of_new_tokens(tokenizer, choice, new_parts))


def _of_new_tokens(tokenizer: Tokenizer, choice: Choice, parts: list[str]) -> tuple[Spelling, str]:
    new_ids, stopping = choice.text.new_ids, choice.stopping
    markers = {*tokenizer.marker_ids, *stopping.ids}
    written = ["" if token_id in markers else part for token_id, part in zip(new_ids, parts, strict=True)]
    text = "".join(written)
    stops = [index for index in map(text.find, stopping.texts) if index >= 0]
    text = text[: min(stops, default=len(text))]
    offsets = [min(start, len(text)) for start in _starts(written)]
    return Spelling(text, parts, offsets), "stop" if stops or (new_ids and stopping(new_ids)) else "length"


def _starts(parts: list[str]) -> list[int]:
    return list(itertools.accumulate(map(len, parts), initial=0))[:-1]
