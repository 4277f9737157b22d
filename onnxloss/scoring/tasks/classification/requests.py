"""The request for one row of a classifier. One with a causal body gets a causal model's, and so its fast path."""

from dataclasses import dataclass

import numpy as np

from onnxloss.scoring.request import Request
from onnxloss.store.manifest import ModelFacts


@dataclass(frozen=True, kw_only=True)
class EncoderRow(Request):
    attention_mask: np.ndarray
    token_types: np.ndarray
    is_pooled: bool  # the model gives it one prediction, which has the position 0


def for_row(
    ids: np.ndarray,
    positions: np.ndarray | None,
    facts: ModelFacts,
    token_types: np.ndarray | None = None,
    mask: np.ndarray | None = None,
) -> Request:
    """`positions` are those to classify, or None for the whole row. Only an encoder's row may hold padding."""
    is_pooled = positions is None
    if positions is None:
        last_readable = np.flatnonzero(ids != facts.skipped_id).max(initial=0)
        positions = np.array([last_readable if facts.is_causal else 0])
    any_class = np.zeros(len(positions), np.int64)
    if facts.is_causal:
        return Request(ids, positions, any_class)
    mask = np.ones_like(ids) if mask is None else mask
    token_types = np.zeros_like(ids) if token_types is None else token_types
    return EncoderRow(ids, positions, any_class, attention_mask=mask, token_types=token_types, is_pooled=is_pooled)
