"""One run of the model, and the attention inputs that follow from it."""

from dataclasses import dataclass

import numpy as np

from onnxloss.graph.names import MASKED, Span

BLOCK = 128  # queries at a time on a CPU; 96 to 192 are equally fast


@dataclass(frozen=True)
class Batch:
    """Rows of tokens, each a prefix tree laid out depth first: token i sees token j when j <= i < ends[j].

    `ids`, `positions`, `places` and `ends` are int64 [batch, sequence]. A token's place is its distance from
    the start of its text; its position is what the model is told, which is the same unless a caller chose
    another. `rows` holds flat indices of the tokens whose prediction is needed, and each of `pairs` is an
    index into `rows` and a target id.
    """

    ids: np.ndarray
    positions: np.ndarray
    places: np.ndarray
    ends: np.ndarray
    rows: np.ndarray
    pairs: np.ndarray


def take(values: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """values[indices], with no copy for a range of a matrix's rows: log-probabilities can fill a gigabyte."""
    if values.ndim > 1 and len(indices) and (np.diff(indices) == 1).all():
        return values[indices[0] : indices[-1] + 1]
    return values[indices]


def blocks(batch: Batch, span: Span) -> dict[str, list[np.ndarray]]:
    """Cut the queries into blocks, each with only the keys that one of them can see."""
    plan: dict[str, list[np.ndarray]] = {"queries": [], "keys": [], "bias": []}
    width = batch.ids.shape[1]
    for queries in np.array_split(np.arange(width, dtype=np.int64), -(-width // BLOCK)):
        keys = np.flatnonzero((batch.ends[:, : queries[-1] + 1] > queries[0]).any(axis=0))
        visible = (keys <= queries[:, None]) & (queries[:, None] < batch.ends[:, None, keys])
        here, there = batch.places[:, queries, None], batch.places[:, None, keys]
        if span.window:
            visible &= here - there < span.window
        if span.chunk:
            visible &= here // span.chunk == there // span.chunk
        if span != Span():
            used = visible.any(axis=(0, 1))
            keys, visible = keys[used], visible[:, :, used]
        plan["queries"].append(queries)
        plan["keys"].append(keys.astype(np.int64))
        bias = np.where(visible, np.float32(0), np.float32(MASKED))
        plan["bias"].append(np.ascontiguousarray(bias[:, None]))
    return plan
