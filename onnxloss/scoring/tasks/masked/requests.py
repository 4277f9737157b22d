"""A masked model's requests. Its prediction at a position is of that position's own token."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxloss.scoring.request import Request


@dataclass(frozen=True, kw_only=True)
class MaskedRow(Request):
    """One row of a batch. Many rows share their `ids`, so those in `masked` become `mask_id` only as they are fed."""

    masked: slice | None = None
    mask_id: int = 0
    attention_mask: np.ndarray | None = None  # [tokens]; None for all ones
    token_types: np.ndarray | None = None  # [tokens]; None for all zeros

    def fed(self) -> list[np.ndarray]:
        return [self.inputs()[0]]

    def inputs(self) -> np.ndarray:
        """[3, tokens]: the ids, the attention mask and the token types."""
        inputs = np.empty((3, len(self.ids)), np.int64)
        inputs[0] = self.ids
        inputs[1] = 1 if self.attention_mask is None else self.attention_mask
        inputs[2] = 0 if self.token_types is None else self.token_types
        if self.masked is not None:
            inputs[0, self.masked] = self.mask_id
        return inputs


@dataclass(frozen=True, kw_only=True)
class MaskedWindow(Request):
    """A text with no mask in it yet. Each target is scored in a copy of its own, in which it is masked."""

    mask_id: int
    masked_until: np.ndarray  # [targets]: each copy is masked from the target's position up to this one
    added_in_front: int  # ids, such as [CLS], that every window of the text begins with

    @property
    def lead_in(self) -> np.ndarray:
        return self.ids[: self.positions[0]]

    def starting_at(self, start: int) -> Request:
        front = self.added_in_front
        cut = max(min(start - self.start, int(self.positions[0]) - front), 0)
        ids = np.delete(self.ids, slice(front, front + cut))
        return dataclasses.replace(
            self, ids=ids, positions=self.positions - cut, start=self.start + cut, masked_until=self.masked_until - cut
        )

    def parts(self) -> Sequence[Request]:
        spans = enumerate(map(slice, self.positions.tolist(), self.masked_until.tolist()))
        return [
            MaskedRow(self.ids, self.positions[k : k + 1], self.targets[k : k + 1], masked=span, mask_id=self.mask_id)
            for k, span in spans
        ]
