"""Lay a classifier's rows out as batches. An encoder's are sorted by length, and padded on the right.

The self-check shows whether padding changes a result. If it does, only rows of one length share a batch.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from onnxloss.graph.contract import TokenSet
from onnxloss.runtime.batch import PlainBatch
from onnxloss.scoring.batching import Layout, PlannedBatch
from onnxloss.scoring.tasks.causal import batches as causal_batches
from onnxloss.scoring.tasks.classification.requests import EncoderRow

_FREE_PADDING = 24  # tokens. One more batch would cost about as much.


def plan(requests: Sequence[Any], layout: Layout) -> Iterator[PlannedBatch]:
    if requests and not isinstance(requests[0], EncoderRow):
        yield from causal_batches.plan(requests, layout)
        return
    group: dict[int, EncoderRow] = {}
    width = tokens = 0
    for number in sorted(range(len(requests)), key=lambda number: -len(requests[number].ids)):
        length, padded_size = len(requests[number].ids), (len(group) + 1) * width
        most_padding = 0 if layout.whole_rows else max(padded_size * layout.max_padding, _FREE_PADDING)
        if group and (padded_size > layout.batch_tokens or padded_size - tokens - length > most_padding):
            yield _assemble(group, width, layout.pad_id)
            group = {}
        if not group:
            width, tokens = length, 0
        group[number], tokens = requests[number], tokens + length
    if group:
        yield _assemble(group, width, layout.pad_id)


def _assemble(requests: dict[int, EncoderRow], width: int, pad_id: int) -> PlannedBatch:
    rows = list(requests.values())
    ids, mask, token_types = np.zeros((3, len(rows), width), np.int64)
    ids[:] = pad_id
    for index, row in enumerate(rows):
        own = (index, slice(len(row.ids)))
        ids[own], mask[own], token_types[own] = row.ids, row.attention_mask, row.token_types
    numbers = np.arange(len(rows), dtype=np.int64)
    predictions_in_a_row = 1 if rows[0].is_pooled else width
    scored = np.concatenate([index * predictions_in_a_row + row.positions for index, row in enumerate(rows)])
    inputs = {
        "input_ids": ids,
        "attention_mask": mask,
        "token_type_ids": token_types,
        TokenSet.SCORED.kept_input: scored.astype(np.int64),
        TokenSet.FIRST.kept_input: numbers * width,
        TokenSet.FIRST.places_input: numbers[:, None],
    }
    targets = np.arange(len(scored), dtype=np.int64)
    batch = PlainBatch(inputs, [(len(rows), width, width)], ids.size, targets, np.zeros_like(targets))
    return PlannedBatch.in_order(batch, requests)
