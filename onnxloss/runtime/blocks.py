"""Cut a batch's queries into blocks for attention on a CPU, each with only the keys that it can see.

A block's keys are of two kinds:

- The **open range** is a run of columns that every query of the block sees, in every row. It needs no mask, so
  it is passed as just its start and stop. For one long text it is everything before the block.
- The **edge keys** are the others that some query sees. They are listed, with a bias for each query. For one long
  text they are the block's own columns.

So the inputs grow with the width of a row, and not with its square.
"""

import math
from dataclasses import dataclass

import numpy as np

from onnxloss.graph.contract import HEADS_AT_A_TIME, HIDDEN_KEY, Span
from onnxloss.runtime.batch import Batch

BLOCK_SIZE = 128  # queries; 96 to 192 are equally fast


@dataclass(frozen=True)
class Block:
    """The field names are those of the body's inputs."""

    queries: np.ndarray  # int64 [queries]: columns
    open_range: np.ndarray  # int64 [2]: the start and the stop
    edge_keys: np.ndarray  # int64 [edge keys]: columns
    edge_bias: np.ndarray  # float32 [rows, 1, queries, edge keys]: 0 where visible, else HIDDEN_KEY


def block_inputs(batch: Batch, span: Span) -> dict[str, list[np.ndarray]]:
    """The body's inputs for the layers that attend within `span`."""
    width = batch.input_ids.shape[1]
    block_count = (width + BLOCK_SIZE - 1) // BLOCK_SIZE
    earliest = _earliest_visible_depths(batch.depths, span)
    blocks = [_block(batch, earliest, queries) for queries in np.array_split(np.arange(width), block_count)]
    return {span.input_name(part): [getattr(block, part) for block in blocks] for part in vars(blocks[0])}


def query_blocks(batch: Batch, heads: int, buffer_bytes: int) -> np.ndarray:
    """For graph/lowering/bounded_attention.py: [blocks, queries], so that the scores fit in `buffer_bytes`."""
    rows, width = batch.input_ids.shape
    most_scores = buffer_bytes // np.dtype(np.float32).itemsize
    if rows * HEADS_AT_A_TIME * width * width <= most_scores:
        return np.arange(width, dtype=np.int64)[None]
    count = max(math.ceil(width / max(most_scores // (rows * heads * width), 1)), 2)
    columns = np.arange(count * math.ceil(width / count), dtype=np.int64)
    return np.minimum(columns, width - 1).reshape(count, -1)


def _earliest_visible_depths(depths: np.ndarray, span: Span) -> np.ndarray:
    """[rows, columns]: how far back in its own text each query sees."""
    earliest = np.zeros_like(depths)
    if span.window:
        earliest = np.maximum(earliest, depths - span.window + 1)
    if span.chunk:
        earliest = np.maximum(earliest, depths // span.chunk * span.chunk)
    return earliest


def _block(batch: Batch, earliest: np.ndarray, queries: np.ndarray) -> Block:
    """Query i sees key j when j <= i < subtree_ends[j] and depths[j] >= earliest[i]."""
    first, last = queries[0], queries[-1]
    key_ends = batch.subtree_ends[:, : last + 1]
    key_depths = batch.depths[:, : last + 1]
    query_earliest = earliest[:, queries]

    # Bounds on the rule, over the block's queries, sort the keys without a [queries, keys] array.
    seen_by_all = (key_ends > last) & (key_depths >= query_earliest.max(axis=1, keepdims=True))
    open_start, open_stop = _first_run(seen_by_all.all(axis=0)[:first])
    maybe_seen = ((key_ends > first) & (key_depths >= query_earliest.min(axis=1, keepdims=True))).any(axis=0)
    maybe_seen[open_start:open_stop] = False
    keys = np.flatnonzero(maybe_seen)

    # [rows, queries, keys]: the key is the query itself, or one of its ancestors.
    visible = (keys <= queries[:, None]) & (queries[:, None] < key_ends[:, None, keys])
    if query_earliest.any():  # some query cannot see as far back as its text's start
        visible &= key_depths[:, None, keys] >= query_earliest[:, :, None]
        is_seen = visible.any(axis=(0, 1))
        keys, visible = keys[is_seen], visible[:, :, is_seen]
    bias = np.where(visible[:, None], np.float32(0), np.float32(HIDDEN_KEY))
    return Block(
        queries=queries.astype(np.int64),
        open_range=np.array([open_start, open_stop], np.int64),
        edge_keys=keys.astype(np.int64),
        edge_bias=np.ascontiguousarray(bias),
    )


def _first_run(flags: np.ndarray) -> tuple[int, int]:
    """The start and the stop of the first run of True. Both are 0 if there is none."""
    if not flags.any():
        return 0, 0
    start = int(flags.argmax())
    length = np.append(flags[start:], False).argmin()
    return start, start + int(length)
