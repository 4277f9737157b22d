"""When a generated text ends."""

from dataclasses import dataclass

import numpy as np

from onnxloss.scoring.text.tokenizer import Tokenizer

_TOKENS_AROUND_A_STOP = 4  # those of a character that is cut in two


@dataclass(frozen=True)
class Stopping:
    tokenizer: Tokenizer
    ids: list[int]
    texts: list[str]
    goes_on: bool = False  # the text counts as the prompt's continuation, so its first token keeps its space

    def __call__(self, new_ids: list[int]) -> bool:
        """Only a stop that the last id completes is new, and each id that helps to spell it has a byte of it."""
        if new_ids[-1] in self.ids or not self.texts:
            return new_ids[-1] in self.ids
        reach = max(len(text.encode(errors="replace")) for text in self.texts) + _TOKENS_AROUND_A_STOP
        if not self._has_a_stop("".join(self.tokenizer.spellings(np.array(new_ids[-reach:]), goes_on=True))):
            return False
        return self.goes_on or self._has_a_stop(self.tokenizer.decode(new_ids))

    def _has_a_stop(self, text: str) -> bool:
        return any(stop in text for stop in self.texts)
