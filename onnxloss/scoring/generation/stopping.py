"""When a generated text ends."""

from dataclasses import dataclass

from onnxloss.scoring.text.tokenizer import Tokenizer

_TOKENS_AROUND_A_STOP = 4  # those of a character that is cut in two


@dataclass(frozen=True)
class Stopping:
    tokenizer: Tokenizer
    ids: list[int]
    texts: list[str]

    def __call__(self, new_ids: list[int]) -> bool:
        """Only a stop that the last id completes is new, and each id that helps to spell it has a byte of it."""
        reach = max((len(text.encode(errors="replace")) for text in self.texts), default=0) + _TOKENS_AROUND_A_STOP
        return new_ids[-1] in self.ids or (self._spell_a_stop(new_ids[-reach:]) and self._spell_a_stop(new_ids))

    def _spell_a_stop(self, ids: list[int]) -> bool:
        text = self.tokenizer.decode(ids)
        return any(stop in text for stop in self.texts)
