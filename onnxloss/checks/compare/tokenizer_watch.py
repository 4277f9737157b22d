"""Notice when two tokenizers with one vocabulary give different ids for the text that is compared."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxloss.notices import Notice
from onnxloss.scoring.chat.conversations import Conversation
from onnxloss.scoring.perplexity.documents import as_document
from onnxloss.scoring.perplexity.protocols import Protocol
from onnxloss.scoring.perplexity.windows import Windowing
from onnxloss.scoring.text.tokenizer import Tokenizer
from onnxloss.store.manifest import Manifest

_BORROWS_TEMPLATE = Notice("borrowed-template", "It has no chat template, so it was given the base's.")
_OTHER_SPACES = Notice(
    "other-spaces",
    "llama.cpp's tokenizer and transformers' differ in the spaces that they add to a text. Both models were given the "
    "base's tokens.",
)
_SPACE = "▁"  # as SentencePiece writes one
_SHOWN_TOKENS = 4
_ONE_WINDOW = Windowing(window=2**62, stride=2**61)  # a masked model refuses a stride of its whole window


@dataclass(frozen=True)
class Shown:
    """A text that was scored, with what it is the rendering of, or the target of."""

    text: str
    conversation: Conversation | None
    source: str | None


class TokenizerWatch:
    """`failures` names the first difference in the texts that `observe` has been shown."""

    def __init__(self, base: Tokenizer, other: Tokenizer, protocol: Protocol, manifests: Sequence[Manifest]) -> None:
        self._one_is_gguf = sum(str(manifest.source_format).startswith("GGUF") for manifest in manifests) == 1
        self.failures: list[str] = []
        self._tokenizers, self._protocol = (base, other), protocol
        self._borrows_template = protocol.turns is not None and not other.has_chat_template
        self.notices = [_BORROWS_TEMPLATE] if self._borrows_template else []

    def observe(self, windowed: Shown) -> None:
        if self.failures:
            return
        base_ids, other_ids = (self._ids(tokenizer, windowed) for tokenizer in self._tokenizers)
        if np.array_equal(base_ids, other_ids):
            return
        if self._one_is_gguf and self._differ_only_in_added_spaces(base_ids, other_ids):
            if _OTHER_SPACES not in self.notices:
                self.notices.append(_OTHER_SPACES)
            return
        length = min(len(base_ids), len(other_ids))
        index = int(min(np.flatnonzero(base_ids[:length] != other_ids[:length]), default=length))
        base_names, other_names = (
            [tokenizer.name_of(token_id) for token_id in ids[index : index + _SHOWN_TOKENS]]
            for tokenizer, ids in zip(self._tokenizers, (base_ids, other_ids), strict=True)
        )
        self.failures.append(
            f"The tokenizers differ: at token {index} of the text that begins {windowed.text[:30]!r}, the base's gives "
            f"{base_names} and the other's {other_names}. These figures are for the base's tokens, so they are not "
            "what the other model scores alone. Run `perplexity` on it for that, or give it the base's tokenizer."
        )

    def _differ_only_in_added_spaces(self, *all_ids: np.ndarray) -> bool:
        """llama.cpp puts a space before a text, and after each special token. GGUF does not say if the original did.

        That can change how the next word is split, and nothing else.
        """
        base, other = map(_stretches, self._tokenizers, all_ids)
        return len(base) == len(other) and all(map(_are_alike, base, other))

    def _ids(self, tokenizer: Tokenizer, shown: Shown) -> np.ndarray:
        """With all that the protocol puts around the text, or as its own chat template renders the conversation."""
        if self._borrows_template:
            return tokenizer.split(shown.text).ids
        document = as_document(shown.source, shown.conversation or shown.text)
        (windowed,) = self._protocol.make_requests([document], tokenizer, _ONE_WINDOW)
        if shown.source is None:
            return windowed.tokens.ids
        return np.concatenate([windowed.tokens.ids, tokenizer.for_sources.encode(shown.source).ids])


def _stretches(tokenizer: Tokenizer, ids: np.ndarray) -> list[list[str]]:
    """The tokens' names, cut after each special one."""
    parts = np.split(ids, np.flatnonzero(np.isin(ids, tokenizer.marker_ids)) + 1)
    return [list(map(tokenizer.name_of, part.tolist())) for part in parts]


def _are_alike(first: list[str], second: list[str]) -> bool:
    """Equal, or else one begins with a space more, and they are equal from their second words on."""
    shorter, longer = sorted(["".join(first), "".join(second)], key=len)
    if longer == _SPACE + shorter:
        return _from_second_word(first) == _from_second_word(second)
    return first == second


def _from_second_word(names: list[str]) -> list[str]:
    in_first_word = itertools.dropwhile(lambda name: not name.strip(_SPACE), names)
    next(in_first_word, None)
    return list(itertools.dropwhile(lambda name: not name.startswith(_SPACE), in_first_word))
