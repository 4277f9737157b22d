"""A causal model's test cases, recast for an encoder-decoder."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from onnxloss.graph.contract import IGNORE
from onnxloss.scoring.tasks.seq2seq.tensors import Seq2SeqTensors
from onnxloss.scoring.tasks.task import SHARED_PREFIXES, Case
from onnxloss.store.manifest import ModelFacts

_LONG_ROW = 100  # tokens
_SHARED_SOURCE_LENGTH = 5


def recast(cases: Sequence[Case], facts: ModelFacts) -> list[Case]:
    """Most rows keep their ids as the source, and get a target of another length. A long row's is as long."""
    recast_cases = []
    for case in cases:
        batch = case.tensors
        ids, mask = batch.ids, batch.mask
        targets = [labels[is_real] for labels, is_real in zip(batch.labels, batch.is_real, strict=True)]
        if case.name == SHARED_PREFIXES:  # all but the last are targets of one source
            ids = ids[[0] * (len(ids) - 1) + [-1], :_SHARED_SOURCE_LENGTH]
            mask = np.ones_like(ids)
        elif case.natural:
            targets = [target[len(target) // 3 :] for target in targets]
        else:
            targets = [_unlike_its_source(target) for target in targets[1:] + targets[:1]]  # each from the next row
        labels = np.full((len(ids), max(map(len, targets))), IGNORE)
        for row, target in zip(labels, targets, strict=True):
            row[: len(target)] = target
        recast_cases.append(dataclasses.replace(case, tensors=Seq2SeqTensors(ids, mask, labels)))
    return recast_cases


def _unlike_its_source(ids: np.ndarray) -> np.ndarray:
    """Reversed, and two thirds as long. A long row stays whole, to reach the decoder's last positions."""
    length = len(ids) if len(ids) > _LONG_ROW else math.ceil(2 * len(ids) / 3)
    return ids[::-1][:length]
