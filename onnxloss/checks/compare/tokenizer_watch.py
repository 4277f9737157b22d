"""Notice when two tokenizers with one vocabulary give different ids for the text that is compared."""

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
        self._has_gguf = any(str(manifest.source_format).startswith("GGUF") for manifest in manifests)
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
        if self._has_gguf and self._differ_only_in_spaces(base_ids, other_ids):
            self.notices += [_OTHER_SPACES] * (_OTHER_SPACES not in self.notices)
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

    def _differ_only_in_spaces(self, *all_ids: np.ndarray) -> bool:
        """SentencePiece puts a space of its own before a text. GGUF does not record where else the original did."""
        base, other = ("".join(map(own.name_of, ids)) for own, ids in zip(self._tokenizers, all_ids, strict=True))
        return _SPACE in base and base.replace(_SPACE, "") == other.replace(_SPACE, "")

    def _ids(self, tokenizer: Tokenizer, shown: Shown) -> np.ndarray:
        """With all that the protocol puts around the text, or as its own chat template renders the conversation."""
        if self._borrows_template:
            return tokenizer.split(shown.text).ids
        document = as_document(shown.source, shown.conversation or shown.text)
        (windowed,) = self._protocol.make_requests([document], tokenizer, _ONE_WINDOW)
        if shown.source is None:
            return windowed.tokens.ids
        return np.concatenate([windowed.tokens.ids, tokenizer.for_sources.encode(shown.source).ids])
