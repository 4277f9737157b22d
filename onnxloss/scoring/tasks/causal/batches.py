"""Lay a causal model's requests out as batches: packed as prefix trees where it allows that, else sorted by length.

1. Requests are put into rows. Sorted by their ids, those with a common prefix are neighbours, and share it.
2. Rows of similar width are grouped into batches.
3. Each batch's arrays are filled in, and equal targets at one position are scored once.

On a CPU, attention costs only what is visible. On an accelerator, which is any other provider, a mask costs the
square of its row's width, and kernels want aligned widths and few of them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from onnxloss.runtime.batch import Batch
from onnxloss.scoring.batching import Layout, PlannedBatch, shared_length
from onnxloss.scoring.request import Request

_LONG_PREFIX = 32  # tokens; sharing a prefix this long is worth a wider row
_ROWS_BEHIND_PREFIX = 4  # how many rows' worth of continuations may follow one copy of it


@dataclass(frozen=True)
class _Placed:
    """A request in a row."""

    number: int
    ids: np.ndarray  # those that are fed
    columns: np.ndarray  # of each of them


class _Row:
    """Requests that share one row. Added in sorted order, they fill it depth first."""

    def __init__(self) -> None:
        self.width = 0
        self.requests: list[_Placed] = []

    @property
    def is_one_text(self) -> bool:
        return self.width == len(self.requests[-1].ids)

    def add(self, number: int, ids: np.ndarray, shared: int = 0) -> None:
        """The first `shared` ids take the columns of the last request's."""
        columns = np.arange(len(ids), dtype=np.int64) + (self.width - shared)
        if shared:
            columns[:shared] = self.requests[-1].columns[:shared]
        self.requests.append(_Placed(number, ids, columns))
        self.width += len(ids) - shared


def plan(requests: Sequence[Request], layout: Layout) -> Iterator[PlannedBatch]:
    """Batches that cover every request with a target. The same requests always give the same batches."""
    rows = []
    packable = {}
    for number, request in enumerate(requests):
        if not request.target_count:
            continue
        ids = _ids_to_feed(request, layout)
        if layout.packed and request.position_ids is None:
            packable[number] = ids
        else:
            rows.append(_Row())
            rows[-1].add(number, ids)
    rows += _pack(packable, layout)
    for alike in _keep_masks_apart(rows, layout):
        for group in _group_by_width(alike, layout):
            yield _assemble(group, layout.padded_width(group[0].width), requests)


def _ids_to_feed(request: Request, layout: Layout) -> np.ndarray:
    if layout.whole_rows:
        return request.ids[: layout.context_length]
    return request.ids[: request.positions[-1] + 1]


def _pack(ids_by_request: dict[int, np.ndarray], layout: Layout) -> list[_Row]:
    def dictionary_order(number: int) -> bytes:
        return ids_by_request[number].astype(">u4").tobytes()  # big-endian bytes sort as the ids do

    rows: list[_Row] = []
    for number in sorted(ids_by_request, key=dictionary_order):
        ids = ids_by_request[number]
        shared = shared_length(rows[-1].requests[-1].ids, ids) if rows else 0  # no earlier request shares more
        if not rows or not _fits(rows[-1], len(ids), shared, layout):
            rows.append(_Row())
            shared = 0
        rows[-1].add(number, ids, shared)
    return rows


def _fits(row: _Row, length: int, shared: int, layout: Layout) -> bool:
    new_tokens = length - shared
    is_worth_a_mask = shared >= new_tokens or not layout.for_accelerator
    if shared >= _LONG_PREFIX and is_worth_a_mask:
        widest = shared + _ROWS_BEHIND_PREFIX * layout.row_tokens
    else:
        widest = layout.row_tokens if layout.side_by_side else 0
    return new_tokens == 0 or row.width + new_tokens <= widest


def _keep_masks_apart(rows: list[_Row], layout: Layout) -> list[list[_Row]]:
    """One packed row makes its whole batch take a mask. So the rows that gain most from having none go together."""
    if not layout.for_accelerator:
        return [rows]
    unmasked: list[_Row] = []
    masked: list[_Row] = []
    for row in rows:
        gains = row.is_one_text and (row.width > layout.row_tokens or not layout.side_by_side)
        (unmasked if gains else masked).append(row)
    return [unmasked, masked]


def _group_by_width(rows: list[_Row], layout: Layout) -> Iterator[list[_Row]]:
    """Widest first, so a group's first row sets the width that the others are padded to."""
    group: list[_Row] = []
    real_tokens = 0
    for row in sorted(rows, key=lambda row: -row.width):
        if group:
            width = layout.padded_width(group[0].width)
            padded_size = (len(group) + 1) * width
            too_large = padded_size > layout.batch_tokens
            adds_padding = layout.padded_width(row.width) < width
            too_padded = adds_padding and real_tokens + row.width < padded_size * (1 - layout.max_padding)
            # Padding must not carry a row past the length at which the rotary scaling changes.
            crosses_switch = layout.length_switch is not None and row.width <= layout.length_switch < width
            if layout.one_row or too_large or too_padded or crosses_switch:
                yield group
                group, real_tokens = [], 0
        group.append(row)
        real_tokens += row.width
    if group:
        yield group


def _assemble(rows: list[_Row], width: int, requests: Sequence[Request]) -> PlannedBatch:
    shape = (len(rows), width)
    input_ids = np.zeros(shape, np.int64)
    position_ids = np.zeros(shape, np.int64)
    depths = np.zeros(shape, np.int64)
    subtree_ends = np.tile(np.arange(1, width + 1, dtype=np.int64), (len(rows), 1))  # padding sees only itself

    flat_positions: dict[int, np.ndarray] = {}  # of each request's targets, in the flattened batch
    for row_index, row in enumerate(rows):
        for placed in row.requests:
            request, columns = requests[placed.number], placed.columns
            own_depths = np.arange(len(columns))
            input_ids[row_index, columns] = placed.ids
            depths[row_index, columns] = own_depths
            chosen = request.position_ids
            position_ids[row_index, columns] = own_depths if chosen is None else chosen[own_depths]
            # Each token of this request is an ancestor of its last.
            subtree_ends[row_index, columns] = np.maximum(subtree_ends[row_index, columns], columns[-1] + 1)
            flat_positions[placed.number] = row_index * width + columns[request.positions]

    every_position = np.concatenate(list(flat_positions.values()))
    every_id = np.concatenate([requests[number].targets for number in flat_positions]).astype(np.int64)
    positions, target_ids, index_among_distinct = _distinct_targets(every_position, every_id)
    scored, scored_indices = np.unique(positions, return_inverse=True)
    batch = Batch(input_ids, position_ids, depths, subtree_ends, scored, scored_indices.astype(np.int64), target_ids)

    boundaries = np.cumsum([len(own) for own in flat_positions.values()])[:-1]
    return PlannedBatch(batch, dict(zip(flat_positions, np.split(index_among_distinct, boundaries), strict=True)))


def _distinct_targets(positions: np.ndarray, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The distinct (position, id) combinations in order, as two arrays, and the index among them of each given one."""
    id_limit = ids.max() + 1
    distinct, index_among_distinct = np.unique(positions * id_limit + ids, return_inverse=True)
    distinct_positions, distinct_ids = np.divmod(distinct, id_limit)
    return distinct_positions, distinct_ids, index_among_distinct
