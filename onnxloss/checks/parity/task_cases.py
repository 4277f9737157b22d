"""The cases of checks/parity/cases.py, recast for a masked or an encoder-decoder model."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import numpy as np

from onnxloss.checks.parity.cases import SHARED_PREFIXES, Case
from onnxloss.graph.contract import IGNORE
from onnxloss.scoring.tasks.masked.tensors import MaskedTensors
from onnxloss.scoring.tasks.seq2seq.tensors import Seq2SeqTensors
from onnxloss.scoring.tensors import Tensors
from onnxloss.store.manifest import CAUSAL, MASKED, SEQ2SEQ, ModelFacts

_MASK_EVERY = 5  # tokens
_LONG_ROW = 100  # tokens
_SHARED_SOURCE_LENGTH = 5


def recast(cases: Sequence[Case], facts: ModelFacts) -> list[Case]:
    return _BY_TASK[facts.task](cases, facts)


def of_one_text(ids: np.ndarray, facts: ModelFacts) -> Tensors:
    """A batch of one row that is typical of this task's work."""
    case = Case("text", Tensors(ids[None], np.ones_like(ids)[None], ids[None]), natural=True)
    return recast([case], facts)[0].tensors


def as_scored(ids: np.ndarray, facts: ModelFacts) -> Tensors:
    """The same, but a masked model gets a row for each token between the two at the ends, as when it scores text."""
    if facts.mask_token_id is None:
        return of_one_text(ids, facts)
    is_masked = np.eye(len(ids), dtype=bool)[1:-1]
    fed = np.where(is_masked, facts.mask_token_id, ids)
    return MaskedTensors(fed, np.ones_like(fed), np.where(is_masked, ids, IGNORE))


def _for_masked(cases: Sequence[Case], facts: ModelFacts) -> list[Case]:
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


def _for_seq2seq(cases: Sequence[Case], facts: ModelFacts) -> list[Case]:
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


_BY_TASK: dict[str, Callable[[Sequence[Case], ModelFacts], list[Case]]] = {
    CAUSAL: lambda cases, _: list(cases),
    MASKED: _for_masked,
    SEQ2SEQ: _for_seq2seq,
}
