"""Cut a text that is longer than the model's context length into requests."""

import dataclasses
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from onnxloss.scoring.request import Request


@dataclass(frozen=True)
class Windowing:
    """A protocol's settings, with its defaults filled in."""

    window: int  # tokens in a window
    stride: int  # tokens between the starts of two windows
    bos: bool | None = None  # whether to put BOS first; None leaves it to the protocol


def sliding(ids: np.ndarray, window: int, stride: int, bos_id: int | None = None) -> Iterator[Request]:
    """Windows that score every id after the first once. With `bos_id`, it replaces each later window's first id."""
    step = min(stride, window - 1)  # a window's first id is never scored, so windows overlap by at least one
    first_unscored = 1
    for start in range(0, len(ids), step):
        if first_unscored >= len(ids):
            return
        window_ids = ids[start : start + window]
        if bos_id is not None and start > 0:
            window_ids = np.insert(window_ids[1:], 0, bos_id)
        yield Request.next_tokens(window_ids, first=first_unscored - start, start=start)
        first_unscored = start + len(window_ids)


def rolling(ids: np.ndarray, first: int, window: int) -> Iterator[Request]:
    """Score ids[first:], up to `window` at a time, each time feeding the model as many ids as it takes.

    As in lm-eval, the last target is not fed. That matters to a model whose rotary scaling follows a row's length.
    """
    for first_target in range(first, len(ids), window):
        stop = min(first_target + window, len(ids))
        start = max(stop - window - 1, 0)
        request = Request.next_tokens(ids[start:stop], first=first_target - start, start=start)
        yield dataclasses.replace(request, ids=request.ids[:-1])


def covering(whole: Request, windows: Iterable[Request]) -> Iterator[Request]:
    """From windows that score each next id of `whole`, ones that score just its targets."""
    for window in windows:
        first, last = window.start + window.positions[[0, -1]]
        own = slice(*np.searchsorted(whole.positions, [first, last + 1]))
        if own.start < own.stop:
            yield Request(window.ids, whole.positions[own] - window.start, whole.targets[own], start=window.start)


def sliding_over(whole: Request, windowing: Windowing, bos_id: int | None) -> list[Request]:
    """If `whole` begins with `bos_id`, so does each later window."""
    repeated_id = bos_id if whole.ids[:1].tolist() == [bos_id] else None
    return list(covering(whole, sliding(whole.ids, windowing.window, windowing.stride, repeated_id)))


def disjoint(ids: np.ndarray, window: int, first: int = 1, bos_id: int | None = None) -> Iterator[Request]:
    """Windows of exactly this size, each scored from its id `first` on. The rest of `ids` is dropped.

    With `bos_id`, it replaces each window's first id.
    """
    for start in range(0, len(ids) - window + 1, window):
        window_ids = ids[start : start + window]
        if bos_id is not None:
            window_ids = np.insert(window_ids[1:], 0, bos_id)
        yield Request.next_tokens(window_ids, first, start)
