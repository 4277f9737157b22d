"""Lay a masked model's rows out as batches.

Only rows of one width share a batch. A text gives as many rows as it has tokens, so batches fill up without padding,
which some models would let into their results. Equal rows are computed once: the two sentences of a minimal pair are
equal where the token that tells them apart is masked.
"""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from onnxloss.graph.contract import TokenSet
from onnxloss.runtime.batch import PlainBatch
from onnxloss.scoring.batching import Layout, PlannedBatch
from onnxloss.scoring.tasks.masked.requests import MaskedRow


def plan(requests: Sequence[MaskedRow], layout: Layout) -> Iterator[PlannedBatch]:
    def width_of(number: int) -> int:
        return len(requests[number].ids)

    widest_first = sorted(range(len(requests)), key=width_of, reverse=True)
    for width, same_width in itertools.groupby(widest_first, key=width_of):
        numbers = list(same_width)
        most_rows = max(layout.batch_tokens // width, 1)
        batch_count = math.ceil(len(numbers) / most_rows)
        for own in np.array_split(numbers, batch_count):  # of equal size, since a CPU runs several at once
            yield _assemble({number: requests[number] for number in own.tolist()})


def _assemble(requests: dict[int, MaskedRow]) -> PlannedBatch:
    row_numbers: dict[bytes, int] = {}
    rows: list[np.ndarray] = []
    positions = []
    for request in requests.values():
        inputs = request.inputs()
        row = row_numbers.setdefault(inputs.tobytes(), len(rows))
        if row == len(rows):
            rows.append(inputs)
        positions.append(row * len(request.ids) + request.positions)
    ids, mask, token_types = np.stack(rows, axis=1)
    scored, scored_indices = np.unique(np.concatenate(positions).astype(np.int64), return_inverse=True)
    batch = PlainBatch(
        {"input_ids": ids, "attention_mask": mask, "token_type_ids": token_types, TokenSet.SCORED.kept_input: scored},
        attention_shapes=[(*ids.shape, ids.shape[1])],
        token_count=ids.size,
        scored_indices=scored_indices.astype(np.int64),
        target_ids=np.concatenate([request.targets for request in requests.values()]).astype(np.int64),
    )
    return PlannedBatch.in_order(batch, requests)
