"""An encoder-decoder model's requests."""

from dataclasses import dataclass

import numpy as np

from onnxloss.graph.contract import IGNORE
from onnxloss.scoring.request import Request
from onnxloss.store.manifest import ModelFacts


@dataclass(frozen=True, kw_only=True)
class Seq2SeqRequest(Request):
    """`ids` are the decoder's. As in a causal model, the prediction at a position is of the next token."""

    source: np.ndarray  # [source tokens]
    source_mask: np.ndarray  # [source tokens]: 0 for padding that the caller put there

    @property
    def size(self) -> int:
        return len(self.ids) + len(self.source)

    def fed(self) -> list[np.ndarray]:
        return [self.source, self.ids]

    @classmethod
    def of(
        cls, source: np.ndarray, labels: np.ndarray, facts: ModelFacts, source_mask: np.ndarray | None = None
    ) -> "Seq2SeqRequest":
        """The decoder's ids are the labels, one column to the right. graph.py does the same in ONNX."""
        positions = np.flatnonzero(labels != IGNORE)
        ids = np.where(labels == IGNORE, facts.pad_token_id, labels)
        start = facts.decoder_start_id
        if start is None and len(ids):
            length = int((ids != facts.pad_token_id).sum())
            start = int(ids[max(length - 1, 0)])  # mBART starts with the target's last token
        fed = np.concatenate([[start or 0], ids])[: positions.max(initial=0) + 1]
        mask = np.ones(len(source), np.int64) if source_mask is None else source_mask
        return cls(fed, positions, labels[positions], source=source.astype(np.int64), source_mask=mask)
