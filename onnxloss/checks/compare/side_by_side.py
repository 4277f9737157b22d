"""Run the same requests through a base and other models, and compare their predictions target by target.

Each model batches the requests in its own way and runs its body. Then every head gives the log-probabilities of
the same slice of targets, which are reduced at once. So memory follows the slice, and not the window.
"""

import contextlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from onnxloss.graph.contract import Reduction
from onnxloss.runtime import question
from onnxloss.runtime.runner import HiddenStates, TargetValues, cut_into_slices
from onnxloss.scoring.engine import Engine
from onnxloss.scoring.request import Request, count_targets

_LOWEST_LOG_PROB = -1e30  # stands for -inf, which would make 0 * inf
_KL_BLOCK_ENTRIES = 2**18  # this many log-probabilities at a time stay in the processor's cache


@dataclass(frozen=True)
class PairedTargets:
    """Each is [targets]."""

    base_loss: np.ndarray
    other_loss: np.ndarray
    kl: np.ndarray  # KL(base || other) of the two predictions over the ids that both have, in nats
    unshared: np.ndarray  # -log of the probability that those ids have, summed over both models
    same_top1: np.ndarray  # both models have the same likeliest id

    def __getitem__(self, targets: slice) -> "PairedTargets":
        return PairedTargets(*(values[targets] for values in vars(self).values()))


@dataclass(frozen=True)
class PairedRun:
    by_request: list[list[PairedTargets]]  # each has one entry for each other model
    seconds: list[float]  # that the base ran, and then each other model


def run(base: Engine, others: Sequence[Engine], requests: Sequence[Request]) -> PairedRun:
    """The base runs once. Every model's hidden states are held for all of `requests`, so pass few at a time."""
    parts = [part for request in requests for part in request.parts()]
    base_side, *other_sides = [_Side(engine, parts) for engine in (base, *others)]
    count = count_targets(requests)
    all_paired = [
        PairedTargets(
            base_loss=np.empty(count, np.float32),
            other_loss=np.empty(count, np.float32),
            kl=np.empty(count, np.float32),
            unshared=np.empty(count, np.float32),
            same_top1=np.empty(count, bool),
        )
        for _ in others
    ]
    base_seconds = None
    for slices, members in _by_slices(base_side, other_sides):
        for targets in slices:
            base_values = base_side.run_head(targets)
            for index in members:
                _compare_slice(base_values, other_sides[index].run_head(targets), targets, into=all_paired[index])
            del base_values  # or they would be held beside the next slice's
        base_seconds = base_seconds or base_side.seconds  # its head may run again, for other slices

    by_request = [[paired[start:stop] for paired in all_paired] for start, stop in _target_ranges(requests)]
    return PairedRun(by_request, [base_seconds or 0.0, *(side.seconds for side in other_sides)])


class _Side:
    """One model's hidden states for some requests. Their targets are numbered through, request after request."""

    def __init__(self, engine: Engine, requests: Sequence[Request]) -> None:
        self._runner = engine.runner
        self.slice_size = engine.runner.slice_size(Reduction.LOG_PROBS)
        self._states: list[HiddenStates] = []  # for each batch
        self.batch_of_target = np.empty(count_targets(requests), np.int64)
        self._index_in_batch = np.empty_like(self.batch_of_target)
        self.seconds = 0.0

        ranges = _target_ranges(requests)
        with self._timed():
            for targets_of, states in engine.run_batches(requests, self._runner.run_bodies):
                for request_number, indices_in_batch in targets_of.items():
                    start, stop = ranges[request_number]
                    self.batch_of_target[start:stop] = len(self._states)
                    self._index_in_batch[start:stop] = indices_in_batch
                self._states.append(states)

    def run_head(self, targets: np.ndarray) -> TargetValues:
        """The losses and log-probabilities of some targets of one batch."""
        states = self._states[self.batch_of_target[targets[0]]]
        with self._timed():
            return self._runner.run_head(states, self._index_in_batch[targets], question.LOG_PROBS)

    @contextlib.contextmanager
    def _timed(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.seconds += time.perf_counter() - started


def _target_ranges(requests: Sequence[Request]) -> list[tuple[int, int]]:
    """The start and the stop of each request's targets."""
    stops = np.cumsum([request.target_count for request in requests]).tolist()
    return list(zip([0, *stops], stops, strict=False))


def _by_slices(base: _Side, others: Sequence[_Side]) -> list[tuple[list[np.ndarray], list[int]]]:
    """Each way to slice the targets, and the indices of the others that take it.

    A head that quantises its input does so for a whole slice. So each model gets the slices that it would get alone.
    """
    groups: dict[tuple[bytes, ...], tuple[list[np.ndarray], list[int]]] = {}
    for index, other in enumerate(others):
        slices = list(_slices(base, other))
        groups.setdefault(tuple(targets.tobytes() for targets in slices), (slices, []))[1].append(index)
    return list(groups.values())


def _slices(*sides: _Side) -> Iterator[np.ndarray]:
    """Slices that cover the targets. Each lies within one batch of every model."""
    slice_size = min(side.slice_size for side in sides)
    batches_of_target = np.stack([side.batch_of_target for side in sides], axis=1)
    for batches in np.unique(batches_of_target, axis=0):
        targets = np.flatnonzero((batches_of_target == batches).all(axis=1))
        yield from cut_into_slices(targets, slice_size)


def _compare_slice(base: TargetValues, other: TargetValues, targets: np.ndarray, into: PairedTargets) -> None:
    into.base_loss[targets] = base["loss"]
    into.other_loss[targets] = other["loss"]
    into.kl[targets], into.unshared[targets] = _kl_divergence(base["log_probs"], other["log_probs"])
    into.same_top1[targets] = base["log_probs"].argmax(axis=1) == other["log_probs"].argmax(axis=1)


def _kl_divergence(base: np.ndarray, other: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From two [targets, vocabulary] of log-probabilities, `PairedTargets.kl` and `.unshared`.

    kl = sum(p * (log p - log q)), where p and q are scaled to sum to 1 over the ids that both have.
    """
    vocab_size = min(base.shape[1], other.shape[1])
    step = max(_KL_BLOCK_ENTRIES // vocab_size, 1)
    divergences, unshared = np.empty((2, len(base)), np.float32)
    for start in range(0, len(base), step):
        block = slice(start, start + step)
        log_p, base_unshared = _on_first_ids(base[block], vocab_size)
        log_q, other_unshared = _on_first_ids(other[block], vocab_size)
        divergences[block] = (np.exp(log_p) * (log_p - log_q)).sum(axis=1, dtype=np.float64)
        unshared[block] = base_unshared + other_unshared
    return np.maximum(divergences, 0), np.maximum(unshared, 0)  # rounding can take either just below 0


def _on_first_ids(log_probs: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray | float]:
    """The log-probabilities given that the id is one of the first `count`, and -log of the probability of that."""
    kept = np.maximum(log_probs[:, :count], _LOWEST_LOG_PROB)
    if count == log_probs.shape[1]:
        return kept, 0.0
    highest = kept.max(axis=1, keepdims=True)
    log_share = highest + np.log(np.exp(kept - highest).sum(axis=1, keepdims=True))
    return kept - log_share, -log_share[:, 0]
