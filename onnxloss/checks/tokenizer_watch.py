"""Notice when two tokenizers with one vocabulary give different ids for the text that is compared."""

from collections.abc import Iterable, Iterator

import numpy as np

from onnxloss.scoring.detokenize import detokenize_wikitext
from onnxloss.scoring.tokenizer import Tokenizer
from onnxloss.scoring.windowed_corpus import PerplexityOptions
from onnxloss.scoring.windows import Windowing

_SHOWN_TOKENS = 4
_ONE_WINDOW = Windowing(window=2**62, stride=2**62)


class TokenizerWatch:
    """`failures` names the first difference among the documents that have gone through `over`."""

    def __init__(self, base: Tokenizer, other: Tokenizer, options: PerplexityOptions) -> None:
        self.failures: list[str] = []
        self._tokenizers, self._options = (base, other), options

    def over(self, documents: Iterable[str]) -> Iterator[str]:
        for number, document in enumerate(documents, start=1):
            if not self.failures:
                self._compare(detokenize_wikitext(document) if self._options.wikitext else document, number)
            yield document

    def _compare(self, text: str, number: int) -> None:
        base_ids, other_ids = (self._ids(tokenizer, text) for tokenizer in self._tokenizers)
        if np.array_equal(base_ids, other_ids):
            return
        length = min(len(base_ids), len(other_ids))
        index = int(min(np.flatnonzero(base_ids[:length] != other_ids[:length]), default=length))
        base_names, other_names = (
            [tokenizer.name_of(token_id) for token_id in ids[index : index + _SHOWN_TOKENS]]
            for tokenizer, ids in zip(self._tokenizers, (base_ids, other_ids), strict=True)
        )
        self.failures.append(
            f"The tokenizers differ: at token {index} of document {number}, the base's gives {base_names} and the "
            f"other's {other_names}. These figures are for the base's tokens, so they are not what the other model "
            "scores alone. Run `perplexity` on it for that, or give it the base's tokenizer."
        )

    def _ids(self, tokenizer: Tokenizer, text: str) -> np.ndarray:
        """With all that the protocol puts around the text."""
        (windowed,) = self._options.protocol.make_requests([text], tokenizer, _ONE_WINDOW)
        return windowed.tokens.ids
