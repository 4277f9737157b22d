"""A batch with a label for each token. With a causal body, those of padding are ignored."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from onnxloss.graph.contract import IGNORE
from onnxloss.scoring.tasks.classification import tensors
from onnxloss.scoring.tasks.classification.problems import ONE_LABEL
from onnxloss.scoring.tensors import Tensors
from onnxloss.store.manifest import ModelFacts


class TokenLabels(tensors.Labels):
    def positions(self, row: int) -> np.ndarray:
        return np.flatnonzero(self.labels[row] != IGNORE)


def read(batch: Mapping[str, Any], facts: ModelFacts) -> TokenLabels:
    given, token_types = tensors.read_inputs(batch, facts)
    labels = given.like_ids("labels", IGNORE)
    tensors.check_classes(labels, facts)
    labels = np.where(given.mask != 0, labels, IGNORE) if facts.is_causal else labels
    return TokenLabels(given.ids, given.mask, labels, token_types=token_types, problem_type=ONE_LABEL)


def with_token_labels(batch: Tensors, facts: ModelFacts) -> TokenLabels:
    """For a test case."""
    labels = np.where(batch.is_real & (batch.labels != IGNORE), batch.ids % facts.vocab_size, IGNORE)
    return TokenLabels(batch.ids, batch.mask, labels, problem_type=ONE_LABEL)
