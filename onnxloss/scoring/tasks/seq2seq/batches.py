"""Lay an encoder-decoder model's requests out as batches.

The encoder gets each source once, and the decoder a row for each target. Only attention sees those padded rows. All
other work is done for the tokens of each `TokenSet`: no padding, one copy of each source, and one copy of any
beginning that the targets of a source share.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from onnxloss.graph.contract import TokenSet
from onnxloss.runtime.batch import PlainBatch
from onnxloss.scoring.batching import Layout, PlannedBatch, shared_length
from onnxloss.scoring.tasks.seq2seq.requests import Seq2SeqRequest

Group = dict[int, Seq2SeqRequest]  # by their numbers. They have one source, and are in the order of their ids.

_MOST_PADDING = 0.25  # of a source's row
# Attention holds the decoder's padded rows, and a copy of the source's keys and values for each. A batch may have this
# many times its tokens in each of those.
_TIMES_IN_TARGETS, _TIMES_IN_COPIES = 4, 16


def plan(requests: Sequence[Seq2SeqRequest], layout: Layout) -> Iterator[PlannedBatch]:
    groups: list[Group] = []
    tokens = rows = target_width = 0
    for group in sorted(_groups(requests, layout), key=_source_length, reverse=True):
        own_tokens = _source_length(group) + sum(len(request.ids) for request in group.values())
        own_width = max(len(request.ids) for request in group.values())
        if groups:
            width = _source_length(groups[0])
            shortest = width if layout.whole_rows else width * (1 - _MOST_PADDING)
            fits = _fits(rows + len(group), width, max(target_width, own_width), layout)
            if not fits or tokens + own_tokens > layout.batch_tokens or _source_length(group) < shortest:
                yield _assemble(groups, layout.pad_id)
                groups, tokens, rows, target_width = [], 0, 0, 0
        groups.append(group)
        tokens, rows, target_width = tokens + own_tokens, rows + len(group), max(target_width, own_width)
    if groups:
        yield _assemble(groups, layout.pad_id)


def _groups(requests: Sequence[Seq2SeqRequest], layout: Layout) -> Iterator[Group]:
    """One for each source, or several where its targets are too many for one batch."""
    by_source: dict[bytes, list[int]] = {}
    for number, request in enumerate(requests):
        by_source.setdefault(request.source.tobytes() + request.source_mask.tobytes(), []).append(number)
    for numbers in by_source.values():
        group: Group = {}
        width = 0
        for number in sorted(numbers, key=lambda number: requests[number].ids.tolist()):
            request = requests[number]
            if group and not _fits(len(group) + 1, len(request.source), max(width, len(request.ids)), layout):
                yield group
                group, width = {}, 0
            group[number], width = request, max(width, len(request.ids))
        yield group


def _fits(rows: int, source_width: int, target_width: int, layout: Layout) -> bool:
    return rows * max(target_width / _TIMES_IN_TARGETS, source_width / _TIMES_IN_COPIES) <= layout.batch_tokens


def _source_length(group: Group) -> int:
    return len(next(iter(group.values())).source)


def _assemble(groups: Sequence[Group], pad_id: int) -> PlannedBatch:
    requests = {number: request for group in groups for number, request in group.items()}
    firsts = [next(iter(group.values())) for group in groups]
    source_of_row = np.repeat(np.arange(len(groups), dtype=np.int64), [len(group) for group in groups])
    source_ids, is_source = _padded([request.source for request in firsts], pad_id)
    source_mask, _ = _padded([request.source_mask for request in firsts], 0)
    decoder_ids, is_new = _padded([request.ids for request in requests.values()], pad_id)

    # A target that begins like the one before it takes that one's tokens.
    shared = np.zeros(len(requests), np.int64)
    in_order = list(requests.values())
    for row in np.flatnonzero(np.diff(source_of_row) == 0) + 1:
        shared[row] = shared_length(in_order[row - 1].ids, in_order[row].ids)
        is_new[row, : shared[row]] = False
    target_places = _places(is_new)
    for row in np.flatnonzero(shared):
        target_places[row, : shared[row]] = target_places[row - 1, : shared[row]]

    source_places = _places(is_source)
    is_first_row = np.diff(source_of_row, prepend=-1) != 0
    inputs = {
        "input_ids": source_ids,
        "attention_mask": source_mask,
        "decoder_input_ids": decoder_ids,
        "source_of_row": source_of_row,
    }
    for tokens, is_kept, places in (
        (TokenSet.SOURCES, is_source, source_places),
        (TokenSet.CROSSED, is_source[source_of_row] & is_first_row[:, None], source_places[source_of_row]),
        (TokenSet.TARGETS, is_new, target_places),
    ):
        inputs |= {tokens.kept_input: np.flatnonzero(is_kept).astype(np.int64), tokens.places_input: places}
    (sources, source_width), (rows, width) = source_ids.shape, decoder_ids.shape
    batch = PlainBatch(
        inputs,
        attention_shapes=[(sources, source_width, source_width), (rows, width, width), (rows, width, source_width)],
        token_count=int(is_source.sum() + is_new.sum()),
        scored_indices=np.concatenate(
            [places[request.positions] for places, request in zip(target_places, in_order, strict=True)]
        ),
        target_ids=np.concatenate([request.targets for request in in_order]).astype(np.int64),
    )
    return PlannedBatch.in_order(batch, requests)


def _padded(rows: Sequence[np.ndarray], fill: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows as one matrix, and which of its entries are theirs."""
    lengths = np.array([len(row) for row in rows])
    is_real = np.arange(lengths.max()) < lengths[:, None]
    matrix = np.full(is_real.shape, fill, np.int64)
    matrix[is_real] = np.concatenate(rows)
    return matrix, is_real


def _places(is_kept: np.ndarray) -> np.ndarray:
    """Each kept token's index among them. Padding gets the one before it, which does no harm, as nothing sees it."""
    return np.cumsum(is_kept, dtype=np.int64).reshape(is_kept.shape) - 1
