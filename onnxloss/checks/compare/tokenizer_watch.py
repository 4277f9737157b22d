"""Notice when two tokenizers with one vocabulary give different ids for the text that is compared."""

import numpy as np

from onnxloss.notices import Notice
from onnxloss.scoring.perplexity.documents import as_document
from onnxloss.scoring.perplexity.protocols import Protocol, WindowedText
from onnxloss.scoring.perplexity.windows import Windowing
from onnxloss.scoring.text.tokenizer import Tokenizer

_BORROWS_TEMPLATE = Notice("borrowed-template", "It has no chat template, so it was given the base's.")
_SHOWN_TOKENS = 4
_ONE_WINDOW = Windowing(window=2**62, stride=2**61)  # a masked model refuses a stride of its whole window


class TokenizerWatch:
    """`failures` names the first difference in the texts that `observe` has been shown."""

    def __init__(self, base: Tokenizer, other: Tokenizer, protocol: Protocol) -> None:
        self.failures: list[str] = []
        self._tokenizers, self._protocol = (base, other), protocol
        self._borrows_template = protocol.turns is not None and not other.has_chat_template
        self.notices = [_BORROWS_TEMPLATE] if self._borrows_template else []

    def observe(self, windowed: WindowedText) -> None:
        if self.failures:
            return
        base_ids, other_ids = (self._ids(tokenizer, windowed) for tokenizer in self._tokenizers)
        if np.array_equal(base_ids, other_ids):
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

    def _ids(self, tokenizer: Tokenizer, shown: WindowedText) -> np.ndarray:
        """With all that the protocol puts around the text, or as its own chat template renders the conversation."""
        if self._borrows_template:
            return tokenizer.split(shown.text).ids
        document = as_document(shown.source, shown.conversation or shown.text)
        (windowed,) = self._protocol.make_requests([document], tokenizer, _ONE_WINDOW)
        if shown.source is None:
            return windowed.tokens.ids
        return np.concatenate([windowed.tokens.ids, tokenizer.for_sources.encode(shown.source).ids])
