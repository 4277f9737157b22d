"""Lay requests out as batches: packed as prefix trees where the model allows it, else sorted by length."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from onnxloss.runtime.batch import Batch
from onnxloss.scoring.request import Request

_LONG_PREFIX = 32  # a prefix this long is worth a wider row
_WIDEST_ROW = 4  # rows' worth of continuations behind one copy of it


@dataclass(frozen=True)
class Layout:
    batch_tokens: int
    row_tokens: int
    padding: float  # the largest share of a batch that may be padding
    packed: bool
    whole_rows: bool = False
    one_row: bool = False
    context: int | None = None
    length_switch: int | None = None


@dataclass(frozen=True)
class Planned:
    batch: Batch
    owners: list[tuple[int, np.ndarray]]  # a request's index, and the pair that answers each of its targets


class _Row:
    """Requests that share one row. Added in sorted order, they fill it depth first."""

    def __init__(self) -> None:
        self.width = 0
        self.members: list[tuple[int, np.ndarray, np.ndarray]] = []  # index, ids fed, their columns

    def shared(self, ids: np.ndarray) -> int:
        if not self.members:
            return 0
        last = self.members[-1][1][: len(ids)]
        different = np.flatnonzero(last != ids[: len(last)])
        return int(different[0]) if len(different) else len(last)

    def add(self, index: int, ids: np.ndarray, shared: int = 0) -> "_Row":
        columns = np.arange(len(ids)) + (self.width - shared)
        if shared:
            columns[:shared] = self.members[-1][2][:shared]
        self.members.append((index, ids, columns))
        self.width += len(ids) - shared
        return self


def plan(requests: Sequence[Request], layout: Layout) -> Iterator[Planned]:
    """Batches that cover every request with a target. The same requests always give the same batches."""
    fed = {index: _fed(request, layout) for index, request in enumerate(requests) if request.count}
    alone = {i for i in fed if not layout.packed or requests[i].positions is not None}
    rows = [_Row().add(index, fed[index]) for index in sorted(alone)]
    rows += _pack({index: ids for index, ids in fed.items() if index not in alone}, layout.row_tokens)
    for group in _group(rows, layout):
        yield _assemble(group, requests)


def _fed(request: Request, layout: Layout) -> np.ndarray:
    return request.ids[: layout.context] if layout.whole_rows else request.ids[: request.targets()[0][-1]]


def _pack(fed: dict[int, np.ndarray], row_tokens: int) -> list[_Row]:
    rows: list[_Row] = []
    for index in sorted(fed, key=lambda index: fed[index].astype(">u4").tobytes()):
        ids = fed[index]
        shared = rows[-1].shared(ids) if rows else 0
        limit = shared + _WIDEST_ROW * row_tokens if shared >= _LONG_PREFIX else row_tokens
        if not rows or (shared < len(ids) and rows[-1].width + len(ids) - shared > limit):
            rows.append(_Row())
            shared = 0
        rows[-1].add(index, ids, shared)
    return rows


def _group(rows: list[_Row], layout: Layout) -> Iterator[list[_Row]]:
    group: list[_Row] = []
    used = 0
    for row in sorted(rows, key=lambda row: -row.width):
        if group:
            width = group[0].width
            size = (len(group) + 1) * width
            straddles = layout.length_switch is not None and row.width <= layout.length_switch < width
            wasteful = used + row.width < size * (1 - layout.padding)
            if layout.one_row or size > layout.batch_tokens or straddles or wasteful:
                yield group
                group, used = [], 0
        group.append(row)
        used += row.width
    if group:
        yield group


def _assemble(rows: list[_Row], requests: Sequence[Request]) -> Planned:
    width = rows[0].width
    ids, positions, places = (np.zeros((len(rows), width), np.int64) for _ in range(3))
    ends = np.tile(np.arange(1, width + 1, dtype=np.int64), (len(rows), 1))  # padding sees only itself
    owners, wanted = [], []
    for number, row in enumerate(rows):
        for index, fed, columns in row.members:
            request, steps = requests[index], np.arange(len(fed))
            ids[number, columns] = fed
            places[number, columns] = steps
            positions[number, columns] = steps if request.positions is None else request.positions[steps]
            ends[number, columns] = np.maximum(ends[number, columns], columns[-1] + 1)
            indices, targets = request.targets()
            owners.append(index)
            wanted.append((number * width + columns[indices - 1]) << 32 | targets.astype(np.int64))
    keys, answers = np.unique(np.concatenate(wanted), return_inverse=True)
    scored, row_of_pair = np.unique(keys >> 32, return_inverse=True)
    pairs = np.stack([row_of_pair, keys & 0xFFFFFFFF], axis=1).astype(np.int64)
    pieces = np.split(answers, np.cumsum([len(piece) for piece in wanted[:-1]], dtype=np.int64))
    return Planned(Batch(ids, positions, places, ends, scored, pairs), list(zip(owners, pieces, strict=True)))
