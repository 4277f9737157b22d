"""The one unit of work: some token ids, and which of them to score."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from onnxloss.graph.names import IGNORE


@dataclass(frozen=True)
class Request:
    """Score ids[first:], each given the ids before it. The last id need not be fed to the model."""

    ids: np.ndarray
    first: int = 1
    labels: np.ndarray | None = None  # targets other than the ids, aligned with them; IGNORE skips one
    positions: np.ndarray | None = None  # positions other than 0, 1, 2, ...

    def targets(self) -> tuple[np.ndarray, np.ndarray]:
        """The scored indices, and the id that is wanted at each."""
        wanted = self.ids if self.labels is None else self.labels
        indices = self.first + np.flatnonzero(wanted[self.first :] != IGNORE)
        return indices, wanted[indices]

    @property
    def count(self) -> int:
        return max(len(self.ids) - self.first, 0) if self.labels is None else len(self.targets()[0])


def sliding(ids: np.ndarray, window: int, stride: int, bos: int | None = None) -> Iterator[Request]:
    """Windows that score every id after the first once. With `bos`, each later window begins with it."""
    done = 1
    for start in range(0, len(ids), min(stride, window - 1)):
        if done >= len(ids):
            return
        piece = ids[start : start + window]
        yield Request(piece if bos is None or start == 0 else starting_with(bos, piece[1:]), done - start)
        done = start + len(piece)


def rolling(ids: np.ndarray, first: int, window: int) -> Iterator[Request]:
    """Score ids[first:], up to `window` at a time, each time feeding the model as much as it takes."""
    for start in range(first, len(ids), window):
        stop = min(start + window, len(ids))
        begin = max(stop - window - 1, 0)
        yield Request(ids[begin:stop], start - begin)


def starting_with(token: int, ids: np.ndarray) -> np.ndarray:
    return np.concatenate([np.array([token], ids.dtype), ids])
