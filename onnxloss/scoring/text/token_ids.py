"""A row that comes as token ids. They are fed as they are: nothing is tokenised, and nothing is added."""

from dataclasses import dataclass

import numpy as np

from onnxloss.errors import BadRowError
from onnxloss.graph.contract import IGNORE
from onnxloss.scoring.perplexity import windows
from onnxloss.scoring.request import Request
from onnxloss.scoring.text.tokenizer import Tokenizer
from onnxloss.scoring.text.tokens import Tokens
from onnxloss.store.manifest import ModelFacts

NO_LABELS = "no row has two ids, with a label for the second that is not -100. Check the input and --field."
_CHARACTERS_FOR_A_TOKEN = 4
_NO_IDS = np.zeros(0, np.int64)


@dataclass(frozen=True)
class TokenIds:
    """The first three are [columns], and have the meaning that they have for model.onnx."""

    ids: np.ndarray
    labels: np.ndarray
    is_real: np.ndarray
    context: np.ndarray | None = None  # ids that are fed first, and are not scored

    @property
    def characters(self) -> int:
        """About those of its text."""
        return _CHARACTERS_FOR_A_TOKEN * (len(self.ids) + len(self._context))

    @property
    def is_target(self) -> np.ndarray:
        """[columns]. A label counts when it is not IGNORE, and its token and the one before it are real."""
        follows_a_token = np.concatenate([[len(self._context) > 0], self.is_real])[:-1]
        if len(self._context) and self.is_real.any():  # padding may lie between the context and the rest
            follows_a_token[self.is_real.argmax()] = True
        return (self.labels != IGNORE) & self.is_real & follows_a_token

    @property
    def whole(self) -> Request:
        """Without padding, and in one piece, however long."""
        ids = np.concatenate([self._context, self.ids[self.is_real]])
        positions = np.flatnonzero(self.is_target[self.is_real]) + len(self._context) - 1
        return Request(ids.astype(np.int32), positions, self.labels[self.is_target].astype(np.int32))

    @property
    def has_prompt(self) -> bool:
        """Whether a target follows some token, besides the very first, that is only there to be read."""
        targets = np.flatnonzero(self.is_target[self.is_real])
        return len(targets) > 0 and (len(self._context) > 0 or targets[-1] > len(targets))

    @property
    def opens_with_a_prompt(self) -> bool:
        """Even one of a single token."""
        return self.has_prompt or self.labels[self.is_real][:1].tolist() == [IGNORE]

    @property
    def _context(self) -> np.ndarray:
        return _NO_IDS if self.context is None else self.context

    def check(self, facts: ModelFacts) -> None:
        named = (
            ("the context's id", self._context, True, facts.input_vocab_size),
            ("the id", self.ids, self.is_real, facts.input_vocab_size),
            ("the label", self.labels, self.is_real & (self.labels != IGNORE), facts.vocab_size),
        )
        for name, values, matters, limit in named:
            outside = np.flatnonzero(matters & ((values < 0) | (values >= limit)))
            if len(outside):
                raise BadRowError(
                    f"{name} at index {outside[0]} is {values[outside[0]]}, and the model's vocabulary has "
                    f"{limit:,} ids, from 0. Use the ids of the model's own tokenizer"
                )

    def requests(self, windowing: windows.Windowing, bos_id: int | None) -> list[Request]:
        """In the windows that its text would get."""
        whole = self.whole
        if len(self._context):
            return list(windows.covering(whole, windows.rolling(whole.ids, len(self._context), windowing.window)))
        return windows.sliding_over(whole, windowing, bos_id)

    def spelt(self, tokenizer: Tokenizer, with_text: bool = True) -> tuple[str, Tokens]:
        """The text that it decodes to, and a token for each column. Padding and special tokens stand for no text."""
        shown = np.where(self.is_target, self.labels, self.ids).clip(0, np.iinfo(np.int32).max).astype(np.int32)
        is_added = ~self.is_real | np.isin(shown, tokenizer.marker_ids)
        lengths, text = np.zeros(len(shown), np.int64), ""
        if with_text:
            lead_in = self._context[-1:]  # so that the first token keeps its space
            spellings = tokenizer.spellings(np.concatenate([lead_in, shown[~is_added]]))[len(lead_in) :]
            lengths[~is_added], text = list(map(len, spellings)), "".join(spellings)
        ends = np.cumsum(lengths)
        return text, Tokens(shown, np.stack([ends - lengths, ends], axis=1), is_added)

    def without_padding(self) -> "TokenIds":
        labels = np.where(self.is_target, self.labels, IGNORE)
        return TokenIds(self.ids[self.is_real], labels[self.is_real], self.is_real[self.is_real], self.context)
