"""Run the planned nodes of a prefix tree through a body with past state.

A batch is one row. Its nodes lie depth first, so all that follow one node are neighbours, also where that node is in
the past. Texts with different pasts therefore share a row, with no padding, and a shared past is given once.

A node's `states` are its hidden states, [1, tokens, width], and then its keys and values: one array
[heads of all layers, tokens, size] for each size of head that the model has.
"""

import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from onnxloss.graph.contract import PAST_PLACES, PastTensor
from onnxloss.runtime import heads
from onnxloss.runtime.batch import BatchWithPast
from onnxloss.runtime.heads import HiddenStates
from onnxloss.runtime.runner import Runner
from onnxloss.runtime.session import on_the_host
from onnxloss.serving.work.prefix_tree import Node

_SMALLEST_BATCH = 96  # tokens. Each batch reads all the weights, so fewer are better off in one.


def run(runner: Runner, planned: Iterable[Node]) -> int:
    """Fill in their states, or after an error none. Returns the number of batches."""
    rows = _rows(sorted(planned, key=lambda node: [int(own.ids[0]) for own in node.path()]), runner.batches_at_once)
    by_size: dict[int, list[PastTensor]] = {}
    for tensor in runner.signature.past:
        by_size.setdefault(tensor.size, []).append(tensor)
    groups = list(by_size.values())
    all_states = [_states(own, groups) for own in runner.run_bodies([_batch(nodes, groups) for nodes in rows])]
    for nodes, states in zip(rows, all_states, strict=True):
        bounds = itertools.pairwise(itertools.accumulate((len(node.ids) for node in nodes), initial=0))
        for node, (start, stop) in zip(nodes, bounds, strict=True):
            node.states = [np.concatenate([own[:, start:stop] for own in arrays]) for arrays in states]
    return len(rows)


def _rows(depth_first: Sequence[Node], most: int) -> list[list[Node]]:
    """Of about equal width, the widest first. A node stays with a parent that has not run."""
    total = _width(depth_first)
    count = max(min(most, total // _SMALLEST_BATCH), 1)
    rows: list[list[Node]] = [[] for _ in range(count)]
    row, column = 0, 0
    for node in depth_first:
        if node.parent is not None and (node.parent.states or node.parent.parent is None):
            row = column * count // total
        rows[row].append(node)
        column += len(node.ids)
    return sorted(filter(None, rows), key=_width, reverse=True)


def _batch(nodes: Sequence[Node], groups: Sequence[Sequence[PastTensor]]) -> BatchWithPast:
    starts: dict[Node, int] = {}  # the columns that see each node
    ends: dict[Node, int] = {}
    column = 0
    for node in nodes:
        for ancestor in node.path():
            starts.setdefault(ancestor, column)
            ends[ancestor] = column + len(node.ids)
        column += len(node.ids)

    def for_each_token(numbers: dict[Node, int], some: Sequence[Node]) -> np.ndarray:
        return np.repeat(np.array([numbers[node] for node in some], np.int64), [len(node.ids) for node in some])

    earlier = [node for node in starts if node.states]  # without any, the past is one token that nobody sees
    places = np.stack([for_each_token(starts, earlier), for_each_token(ends, earlier), _depths(earlier)])
    past = {PAST_PLACES: places[:, None] if earlier else np.zeros((3, 1, 1), np.int64)}
    for index, group in enumerate(groups, start=1):
        unseen = np.zeros((sum(tensor.heads for tensor in group), 1, group[0].size), np.float32)
        stacked = np.concatenate([node.states[index] for node in earlier] or [unseen], axis=1)
        stops = itertools.accumulate(tensor.heads for tensor in group)
        past |= {own.input_name: stacked[None, stop - own.heads : stop] for own, stop in zip(group, stops, strict=True)}

    input_ids, depths = np.concatenate([node.ids for node in nodes])[None], _depths(nodes)[None]
    columns = np.arange(column)
    return BatchWithPast(
        input_ids, depths, depths, for_each_token(ends, nodes)[None], columns, columns, np.zeros_like(columns), past
    )


def _states(given: HiddenStates, groups: Sequence[Sequence[PastTensor]]) -> list[list[np.ndarray]]:
    """For each of a node's `states`, the arrays [any, columns, size] that it is made of."""
    hidden = on_the_host(given.head_inputs["hidden"])
    heads.refuse_nan(hidden)  # or the cache would keep it, and it would reach other texts
    keys_and_values = [[on_the_host(given.head_inputs[own.output_name])[0] for own in group] for group in groups]
    return [[hidden.reshape(1, -1, hidden.shape[-1])], *keys_and_values]


def _depths(nodes: Sequence[Node]) -> np.ndarray:
    return np.concatenate([np.arange(0), *(np.arange(node.start, node.stop) for node in nodes)])


def _width(nodes: Sequence[Node]) -> int:
    return sum(len(node.ids) for node in nodes)
