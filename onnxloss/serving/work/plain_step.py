"""A step without a cache, for any model. Each row is read whole."""

import dataclasses

import numpy as np

from onnxloss.runtime.heads import HiddenStates
from onnxloss.runtime.runner import Runner
from onnxloss.scoring.engine import Engine
from onnxloss.serving.metrics import Metrics
from onnxloss.serving.work.queries import Query


class PlainStep:
    def __init__(self, runner: Runner, metrics: Metrics, size: int) -> None:
        self._engine = Engine(runner)  # one of its own, so that batches which it had to shrink do not stay small
        self._metrics, self._size = metrics, size
        self._queries: list[Query] = []

    def add(self, query: Query, allowance: int) -> tuple[int, bool] | None:
        """A row that is longer than a step has one to itself, or the short ones would wait for it once more."""
        if query.request.size > self._size and self._queries:
            return None
        self._queries.append(query)
        return query.request.size, True

    def run(self) -> None:
        """The body runs once for all questions."""
        requests = [query.request for query in self._queries]
        for targets_of, states in self._engine.run_batches(requests, self._engine.runner.run_bodies):
            self._metrics.batches.inc()
            by_question: dict[object, dict[Query, np.ndarray]] = {}
            for number, targets in targets_of.items():
                query = self._queries[number]
                by_question.setdefault(query.question.key, {})[query] = targets
                self._metrics.tokens_computed.inc(query.request.size)
            for targets_by_query in by_question.values():
                self._run_head(states, targets_by_query)

    def _run_head(self, states: HiddenStates, targets_by_query: dict[Query, np.ndarray]) -> None:
        wanted = np.unique(np.concatenate(list(targets_by_query.values())))
        own = dataclasses.replace(
            states, hidden_indices=states.hidden_indices[wanted], target_ids=states.target_ids[wanted]
        )
        (values,) = self._engine.runner.run_heads([own], next(iter(targets_by_query)).question)
        self._metrics.targets_computed.inc(len(wanted))
        for query, targets in targets_by_query.items():
            query.take({name: array[np.searchsorted(wanted, targets)] for name, array in values.items()})
