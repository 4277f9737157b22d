"""Compare two models' predictions for the same requests, target by target.

Each model has batched the requests in its own way, and run its body. Here both heads give the log-probabilities of
the same slice of targets, which are reduced at once. So memory follows the slice, and not the window.
"""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from onnxloss.runtime.heads import Head, HiddenStates, TargetValues
from onnxloss.runtime.runner import cut_into_slices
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
class States:
    """One model's hidden states for some requests. Their targets are numbered through, request after request."""

    batches: list[HiddenStates]
    batch_of_target: np.ndarray
    index_in_batch: np.ndarray

    @classmethod
    def of(cls, engine: Engine, requests: Sequence[Request]) -> "States":
        """All are held, so pass few requests at a time."""
        parts = [part for request in requests for part in request.parts()]
        states, ranges = cls([], *np.empty((2, count_targets(parts)), np.int64)), _target_ranges(parts)
        for targets_of, batch in engine.run_batches(parts, engine.runner.run_bodies):
            for number, indices_in_batch in targets_of.items():
                states.batch_of_target[ranges[number]] = len(states.batches)
                states.index_in_batch[ranges[number]] = indices_in_batch
            states.batches.append(batch)
        return states


@dataclass
class Side:
    states: States
    head: Head
    seconds: float = 0  # that its head has run

    def run_head(self, targets: np.ndarray) -> TargetValues:
        """The losses and log-probabilities of some targets of one batch."""
        states, started = self.states, time.perf_counter()
        values = self.head.run(states.batches[states.batch_of_target[targets[0]]], states.index_in_batch[targets])
        self.seconds += time.perf_counter() - started
        return values


def run(base: Side, other: Side, requests: Sequence[Request]) -> list[PairedTargets]:
    """One for each request."""
    count = count_targets(requests)
    paired = PairedTargets(*np.empty((4, count), np.float32), same_top1=np.empty(count, bool))  # type: ignore[misc]
    for targets in _slices(base, other):
        _compare_slice(base.run_head(targets), other.run_head(targets), targets, into=paired)
    return [paired[own] for own in _target_ranges(requests)]


def _target_ranges(requests: Sequence[Request]) -> list[slice]:
    stops = np.cumsum([request.target_count for request in requests]).tolist()
    return list(map(slice, [0, *stops], stops))


def _slices(*sides: Side) -> Iterator[np.ndarray]:
    """Slices that cover the targets. Each lies within one batch of every model."""
    slice_size = min(side.head.slice_size for side in sides)
    batches_of_target = np.stack([side.states.batch_of_target for side in sides], axis=1)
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
