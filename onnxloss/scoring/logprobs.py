"""A model's predictions for a batch of ids, as arrays."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np

from onnxloss import notices, progress
from onnxloss.errors import OnnxLossError, check_count
from onnxloss.graph.contract import Reduction
from onnxloss.notices import Notice
from onnxloss.runtime.question import Question
from onnxloss.runtime.runner import TargetValues, cut_into_slices
from onnxloss.scoring import tensors
from onnxloss.scoring.engine import Engine
from onnxloss.scoring.request import Request
from onnxloss.scoring.tensors import Tensors
from onnxloss.store.manifest import CAUSAL

_LOWEST_TEMPERATURE, _HIGHEST_TEMPERATURE = 1e-6, 1e6

# Our name for each output of the head, where users see it as an array.
ARRAY_NAMES = {
    "log_prob": "logprob",
    "entropy": "entropy",
    "variance": "variance",
    "top_ids": "top_ids",
    "top_log_probs": "top_logprobs",
    "candidate_log_probs": "candidate_logprobs",
}


@dataclass(frozen=True)
class LogProbs:
    """Each array is aligned with the labels: column i holds the prediction of label i. It is 0 unless `counted`."""

    counted: np.ndarray  # bool [batch, sequence]
    logprob: np.ndarray  # float32 [batch, sequence]: that of the label
    entropy: np.ndarray  # float32 [batch, sequence]: -sum(p * log p), in nats
    variance: np.ndarray  # float32 [batch, sequence]: sum(p * (log p)^2) - entropy^2
    top_ids: np.ndarray | None = None  # int32 [batch, sequence, top_k], best first
    top_logprobs: np.ndarray | None = None  # float32 [batch, sequence, top_k]
    candidate_logprobs: np.ndarray | None = None  # float32 [batch, sequence, candidates]
    task: str = CAUSAL
    notices: list[Notice] = field(default_factory=list)


def compute(
    engine: Engine,
    batch: Tensors,
    requests: Sequence[Request],
    top_k: int | None,
    candidates: Any,
    temperature: float,
    advance: progress.Advance,
) -> LogProbs:
    """The targets of `requests` are the counted labels, row by row."""
    vocab_size, counted = engine.facts.vocab_size, batch.counted
    _check(top_k, temperature, vocab_size)
    candidate_ids = None if candidates is None else _candidate_ids(candidates, counted, vocab_size)

    arrays = {name: np.zeros(counted.shape, np.float32) for name in ("log_prob", "entropy", "variance")}
    if top_k is not None:
        arrays["top_ids"] = np.zeros((*counted.shape, top_k), np.int32)
        arrays["top_log_probs"] = np.zeros((*counted.shape, top_k), np.float32)
    if candidate_ids is not None:
        arrays["candidate_log_probs"] = np.zeros(candidate_ids.shape, np.float32)
    question = Question(Reduction.DISTRIBUTION, top_k or 1, temperature=float(temperature))
    for places, values in _answers(engine, requests, np.argwhere(counted), question, candidate_ids):
        for name, array in arrays.items():
            array[places] = values[name]
        advance(len(values["loss"]))
    named = {ARRAY_NAMES[name]: array for name, array in arrays.items()}
    return LogProbs(counted, **named, task=engine.task.name, notices=notices.so_far())


def _answers(
    engine: Engine, requests: Sequence[Request], places: np.ndarray, question: Question, candidates: np.ndarray | None
) -> Iterator[tuple[tuple[np.ndarray, ...], TargetValues]]:
    """A slice at a time: the rows and columns of its targets, and their values. `places` is [targets, 2].

    Rows that share a beginning share its targets too, unless each has candidates of its own.
    """
    runner, parts = engine.runner, [part for request in requests for part in request.parts()]
    places_by_part = np.split(places, np.cumsum([part.target_count for part in parts]))
    for targets_of, states in engine.run_batches(parts, runner.run_bodies):
        targets = np.concatenate(list(targets_of.values()))
        order = np.argsort(targets, kind="stable")
        targets, own_places = targets[order], np.concatenate([places_by_part[number] for number in targets_of])[order]
        for chosen in cut_into_slices(np.arange(len(states.target_ids)), runner.slice_size(question.reduction)):
            within = slice(*np.searchsorted(targets, [chosen[0], chosen[-1] + 1]))
            where = tuple(own_places[within].T)
            own = question if candidates is None else dataclasses.replace(question, candidate_ids=candidates[where])
            if candidates is None:
                values = runner.run_head(states, chosen, own)
                yield where, {name: array[targets[within] - chosen[0]] for name, array in values.items()}
            else:
                yield where, runner.run_head(states, targets[within], own)


def _check(top_k: int | None, temperature: float, vocab_size: int) -> None:
    check_count("top_k", top_k)
    if (top_k or 0) > vocab_size:
        raise OnnxLossError(f"top_k is past the model's vocabulary. Use {vocab_size:,} or less.")
    is_number = isinstance(temperature, Real) and math.isfinite(temperature)
    if not is_number or not _LOWEST_TEMPERATURE <= temperature <= _HIGHEST_TEMPERATURE:
        raise OnnxLossError(
            f"temperature must be a number from {_LOWEST_TEMPERATURE:g} to {_HIGHEST_TEMPERATURE:g}, and not "
            f"{temperature!r}. For the likeliest id, pass top_k=1."
        )


def _candidate_ids(candidates: Any, counted: np.ndarray, vocab_size: int) -> np.ndarray:
    """[batch, sequence, candidates], which may be a view that repeats one list."""
    wanted = (
        "candidates must be a list of ids, or one list for each position, of shape "
        f"[{len(counted)}, {counted.shape[1]}, candidates]"
    )
    try:
        ids = _padded(tensors.unwrapped(candidates), counted)
    except (TypeError, ValueError) as error:
        raise OnnxLossError(f"{wanted}. Its lists must all have one length.") from error
    fits = ids.ndim == 1 or ids.shape[:-1] == counted.shape or (len(counted), *ids.shape[:-1]) == (1, counted.shape[1])
    if ids.dtype.kind not in "iu" or not ids.size or not fits:
        raise OnnxLossError(f"{wanted}. It is {ids.dtype} of shape {list(ids.shape)}.")
    ids = np.broadcast_to(ids, (*counted.shape, ids.shape[-1]))
    for extreme in (ids.min(axis=-1), ids.max(axis=-1)):
        tensors.check_range("A candidate", extreme, counted, vocab_size, f"the vocabulary has {vocab_size} ids, from 0")
    return ids


def _padded(candidates: Any, counted: np.ndarray) -> np.ndarray:
    """Beside ragged rows of ids, each row of candidates is as long as its own."""
    if isinstance(candidates, np.ndarray) or not len(candidates) or np.ndim(tensors.unwrapped(candidates[0])) != 2:
        return np.asarray(candidates)
    rows = [np.asarray(tensors.unwrapped(row)) for row in candidates]
    width = counted.shape[1]
    covers = len(rows) == len(counted) and not any(
        own[len(row) :].any() for row, own in zip(rows, counted, strict=True)
    )
    return np.stack([np.pad(row, ((0, max(width - len(row), 0) if covers else 0), (0, 0))) for row in rows])
