"""A causal model's test cases, recast for a classifier."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from onnxloss.graph.contract import IGNORE
from onnxloss.scoring.tasks.classification.problems import ONE_LABEL, REGRESSION
from onnxloss.scoring.tasks.classification.tensors import Labels, TextLabels
from onnxloss.scoring.tasks.task import SHARED_PREFIXES, Case
from onnxloss.scoring.tensors import Tensors
from onnxloss.store.manifest import ModelFacts

_TWICE_UP_TO = 200  # tokens


def recast(label: Callable[[Tensors, ModelFacts], Labels], cases: Sequence[Case], facts: ModelFacts) -> list[Case]:
    recast_cases = [dataclasses.replace(case, tensors=label(case.tensors, facts)) for case in cases]
    for batch in [case.tensors for case in recast_cases if case.name == SHARED_PREFIXES]:
        if facts.token_types > 1:
            types = np.indices(batch.ids.shape).sum(axis=0) // 3 % facts.token_types
            recast_cases.append(Case("token types", dataclasses.replace(batch, token_types=types)))
        if facts.skipped_id is not None:
            is_last_or_third = np.isin(batch.mask[:, ::-1].cumsum(axis=1)[:, ::-1], (1, 3))
            ids = np.where(is_last_or_third, facts.skipped_id, batch.ids)
            recast_cases.append(Case("the padding id in a text", dataclasses.replace(batch, ids=ids)))
    return recast_cases


def with_text_labels(batch: Tensors, facts: ModelFacts) -> TextLabels:
    """A label that the model is sure of has a loss of 0 whatever the error, so a short row comes with two labels."""
    copies = 2 if batch.ids.shape[1] <= _TWICE_UP_TO and facts.problem_type != REGRESSION else 1
    ids, mask = (np.tile(own, (copies, 1)) for own in (batch.ids, batch.mask))
    numbers = (batch.ids[:, :1] + np.arange(copies)).T.reshape(-1, 1)
    if facts.problem_type == ONE_LABEL:
        has_label = np.tile((batch.labels != IGNORE).any(axis=1, keepdims=True), (copies, 1))
        labels = np.where(has_label, numbers % facts.vocab_size, IGNORE)
    else:
        labels = (numbers + np.arange(facts.vocab_size)) % 2 * 1.0
    return TextLabels(ids, mask, labels, problem_type=facts.problem_type)
