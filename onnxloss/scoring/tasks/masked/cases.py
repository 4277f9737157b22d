"""A causal model's test cases, recast for a masked one."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from onnxloss.graph.contract import IGNORE
from onnxloss.scoring.tasks.masked.tensors import MaskedTensors
from onnxloss.scoring.tasks.task import SHARED_PREFIXES, Case
from onnxloss.scoring.tensors import Tensors
from onnxloss.store.manifest import ModelFacts

_MASK_EVERY = 5  # tokens


def recast(cases: Sequence[Case], facts: ModelFacts) -> list[Case]:
    """Some tokens are masked. Real text is judged there, and random ids wherever they have a label."""
    recast_cases = []
    for case in cases:
        batch = case.tensors
        is_masked = batch.is_real & (batch.mask.cumsum(axis=1) % _MASK_EVERY == 2)
        ids = batch.ids if facts.mask_token_id is None else np.where(is_masked, facts.mask_token_id, batch.ids)
        labels = np.where(is_masked if case.natural else batch.is_real, batch.labels, IGNORE)
        recast_cases.append(dataclasses.replace(case, tensors=MaskedTensors(ids, batch.mask, labels)))
    if facts.token_types > 1:
        for case in [case for case in recast_cases if case.name == SHARED_PREFIXES]:
            types = np.indices(case.tensors.ids.shape).sum(axis=0) // 3 % facts.token_types
            recast_cases.append(Case("token types", dataclasses.replace(case.tensors, token_types=types)))
    return recast_cases


def as_scored(ids: np.ndarray, facts: ModelFacts) -> Tensors | None:
    """A row for each token between the two at the ends."""
    if facts.mask_token_id is None:
        return None
    is_masked = np.eye(len(ids), dtype=bool)[1:-1]
    fed = np.where(is_masked, facts.mask_token_id, ids)
    return MaskedTensors(fed, np.ones_like(fed), np.where(is_masked, ids, IGNORE))
