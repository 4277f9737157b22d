"""A step with the prefix cache. The body runs for the tokens that are not there, and the head for the values."""

from collections.abc import Iterator, Sequence

import numpy as np

from onnxloss.graph.contract import Reduction
from onnxloss.runtime.heads import HiddenStates
from onnxloss.runtime.question import Question
from onnxloss.runtime.runner import Runner
from onnxloss.serving.metrics import Metrics
from onnxloss.serving.work import known_values, tree_batch
from onnxloss.serving.work.bookings import Bookings
from onnxloss.serving.work.prefix_tree import Node, PrefixTree
from onnxloss.serving.work.queries import Query

_NEVER_CUT = 64  # tokens
_COST_OF_EVERY_LOG_PROB = 8  # in tokens; such an answer is as wide as the vocabulary
_MOST_PAST_BYTES = 2**27  # a step copies its texts' pasts together. One text's may be larger.
_FLOAT_BYTES = np.dtype(np.float32).itemsize


class Cache:
    """What lasts from step to step."""

    def __init__(self, runner: Runner, metrics: Metrics, most_bytes: int, step_tokens: int) -> None:
        """`runner` is one `with_past`."""
        self.runner, self.metrics = runner, metrics
        self.bytes_per_token = sum(tensor.heads * tensor.size for tensor in runner.signature.past) * _FLOAT_BYTES
        self.tree = PrefixTree(most_bytes)
        self.bookings = Bookings(most_bytes // self.bytes_per_token, step_tokens)
        metrics.cache_bytes.set_function(lambda: self.tree.bytes)

    def new_step(self, size: int) -> "CachedStep":
        self.tidy()  # some queries may have been given up since the last
        return CachedStep(self, size)

    def tidy(self, has_failed: bool = False) -> None:
        self.tree.forget_planned()
        self.bookings.end_step(has_failed)
        self.tree.trim(query.request.ids for query in self.bookings.queries)


class CachedStep:
    def __init__(self, cache: Cache, size: int) -> None:
        self._cache, self._tree, self._size = cache, cache.tree, size
        self._stops: dict[Query, int] = {}  # how many of each one's ids will have been dealt with
        self._past: set[Node] = set()
        self._past_tokens = self._new_tokens = 0

    def add(self, query: Query, allowance: int) -> tuple[int, bool] | None:
        """The cost is one for each token that the cache lacks, and for each target that needs only the head."""
        ids, key = query.request.ids[: query.length], query.question.key
        path, length = self._tree.find(ids)
        unasked = [(node, count) for node, count in self._counts(query, path, length) if not node.known.is_asked(key)]
        whole_cost = sum(count for _, count in unasked) + len(ids) - length
        if (share := self._share(query, whole_cost, allowance)) is None:
            return None

        cost, stop = 0, length
        for node, count in unasked:
            if cost >= share:
                stop = node.start
                break
            cost += count
        if (wanted := min(share - cost, len(ids) - length)) > 0:
            new_tokens = self._room_for(wanted, path)
            if not new_tokens:
                return None
            if new_tokens < wanted:  # if that is refused, it may have to start again
                self._cache.bookings.book(query, whole_cost)
            cost, stop = cost + new_tokens, length + new_tokens

        for node, _ in self._counts(query, self._tree.plan(ids[:stop]), stop):
            node.known.ask(key)
        self._stops[query] = stop
        least_cost = _COST_OF_EVERY_LOG_PROB if query.question.reduction is Reduction.LOG_PROBS else 1
        return max(cost, least_cost), stop == len(ids)

    def run(self) -> None:
        try:
            self._run_body()
            self._run_heads()
        except BaseException:
            self._cache.tidy(has_failed=True)
            raise
        self._cache.tidy()

    def _share(self, query: Query, whole_cost: int, allowance: int) -> int | None:
        """How much of a query's work to take on. To leave some for later, it must have booked room in the cache."""
        fits = whole_cost <= max(allowance, min(_NEVER_CUT, self._size))
        if fits and not query.growth:
            return whole_cost
        if self._cache.bookings.book(query, whole_cost):
            return whole_cost if fits else allowance
        return whole_cost if whole_cost <= self._size else None

    def _room_for(self, wanted: int, path: Sequence[Node]) -> int:
        """How many of these new tokens the step takes, after this path. It takes some of the first that it is given."""
        runner = self._cache.runner
        added = [node for node in path if node.states and node not in self._past]
        past_tokens = self._past_tokens + sum(len(node.ids) for node in added)
        if added and self._past and past_tokens * self._cache.bytes_per_token > _MOST_PAST_BYTES:
            return 0
        if heads := runner.signature.heads_on_past:  # without our kernel, it holds the scores of all tokens at once
            most = runner.backend.buffer_bytes // (_FLOAT_BYTES * heads * (past_tokens + self._new_tokens + wanted))
            wanted = min(wanted, max(most - self._new_tokens, 0 if self._new_tokens else 1))
        if wanted:
            self._past.update(added)
            self._past_tokens, self._new_tokens = past_tokens, self._new_tokens + wanted
        return wanted

    def _run_body(self) -> None:
        if not self._tree.planned:
            return
        self._cache.metrics.batches.inc(tree_batch.run(self._cache.runner, self._tree.planned))
        for node in self._tree.planned:
            self._tree.weigh(node)
            self._cache.metrics.tokens_computed.inc(len(node.ids))
        self._tree.planned = {}

    def _run_heads(self) -> None:
        codes_by_query = {query: dict(self._codes(query, stop)) for query, stop in self._stops.items()}
        by_question: dict[object, list[Query]] = {}
        for query in (query for query, codes in codes_by_query.items() if codes):
            by_question.setdefault(query.question.key, []).append(query)
        for key, queries in by_question.items():
            wanted: dict[Node, list[np.ndarray]] = {}
            for node, codes in (item for query in queries for item in codes_by_query[query].items()):
                wanted.setdefault(node, []).append(node.known.lacking(key, codes))
            lacking = {node: np.unique(np.concatenate(codes)) for node, codes in wanted.items() if any(map(len, codes))}
            try:
                self._run_head(queries[0].question, lacking)
                for query in queries:
                    table = np.concatenate(
                        [node.known.get(key, codes) for node, codes in codes_by_query[query].items()]
                    )
                    query.take({name: table[name] for name in query.question.outputs})
            finally:
                for node in wanted:
                    node.known.prune(len(node.ids))
                    self._tree.weigh(node)

    def _run_head(self, question: Question, codes_by_node: dict[Node, np.ndarray]) -> None:
        if not codes_by_node:
            return
        nodes, counts = list(codes_by_node), list(map(len, codes_by_node.values()))
        codes = np.concatenate(list(codes_by_node.values()))
        positions, target_ids = known_values.positions_and_ids(codes)
        first_positions = np.cumsum([0, *(len(node.ids) for node in nodes[:-1])])
        hidden = np.concatenate([node.states[0][0] for node in nodes])
        states = HiddenStates({"hidden": hidden}, positions + np.repeat(first_positions, counts), target_ids)
        (values,) = self._cache.runner.run_heads([states], question)
        self._cache.metrics.targets_computed.inc(len(codes))
        tables = np.split(known_values.as_table(codes, values), np.cumsum(counts)[:-1])
        for node, table in zip(nodes, tables, strict=True):
            node.known.add(question.key, table)

    def _codes(self, query: Query, stop: int) -> Iterator[tuple[Node, np.ndarray]]:
        """Those of its open targets before `stop`, by node."""
        request, first = query.request, query.answered
        path, _ = self._tree.find(request.ids[:stop])
        for node, count in self._counts(query, path, stop):
            own = slice(first, first + count)
            yield node, known_values.codes_of(request.positions[own] - node.start, request.targets[own])
            first += count

    @staticmethod
    def _counts(query: Query, path: Sequence[Node], stop: int) -> list[tuple[Node, int]]:
        """The nodes that predict some of its open targets before `stop`, and how many."""
        bounds = np.searchsorted(query.request.positions[query.answered :], [0, *(min(n.stop, stop) for n in path)])
        return [(node, count) for node, count in zip(path, np.diff(bounds).tolist(), strict=True) if count]
