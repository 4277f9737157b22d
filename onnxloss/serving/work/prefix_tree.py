"""The prefix cache: the texts that were seen last, as a tree in which equal beginnings are one.

A node is a stretch of tokens. It holds their keys and values, so that a text can go on from them; their last hidden
states, so that any question about them needs only the head; and the head's answers so far.
"""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

import numpy as np

from onnxloss.scoring.batching import shared_length
from onnxloss.serving.work.known_values import KnownValues

_BYTES_OF_AN_EMPTY_NODE = 2048


class Node:
    def __init__(self, parent: "Node | None", ids: np.ndarray) -> None:
        self.parent, self.ids = parent, ids
        self.start: int = 0 if parent is None else parent.stop  # the depth of its first token
        self.children: dict[int, Node] = {}  # by their first id
        self.states: list[np.ndarray] = []  # each is [any, tokens, size]; see tree_batch.py. Empty until it has run.
        self.known = KnownValues()

    @property
    def stop(self) -> int:
        return self.start + len(self.ids)

    @property
    def bytes(self) -> int:
        return _BYTES_OF_AN_EMPTY_NODE + self.ids.nbytes + sum(own.nbytes for own in self.states) + self.known.bytes

    def path(self) -> list["Node"]:
        """From the top down to itself, without the root."""
        nodes, node = [], self
        while node.parent is not None:
            nodes.append(node)
            node = node.parent
        return nodes[::-1]


class PrefixTree:
    def __init__(self, most_bytes: int) -> None:
        self.most_bytes = most_bytes
        self.bytes = 0
        self.planned: dict[Node, None] = {}  # those that have not run yet
        self._root = Node(None, np.zeros(0, np.int64))
        # The bytes of each node, in the order of their last use. A parent follows its children, so the first is a leaf.
        self._weights: OrderedDict[Node, int] = OrderedDict()

    def find(self, ids: np.ndarray) -> tuple[list[Node], int]:
        """The nodes that hold the longest beginning of `ids`, and its length. That may end inside the last node."""
        path: list[Node] = []
        node, length = self._root, 0
        while length == node.stop and length < len(ids) and (child := node.children.get(int(ids[length]))):
            node = child
            path.append(node)
            length += shared_length(node.ids, ids[length:])
        return path, length

    def plan(self, ids: np.ndarray) -> list[Node]:
        """Add what is lacking of `ids`. Returns their path."""
        path, length = self.find(ids)
        if length < len(ids):
            new_ids = ids[length:].astype(np.int64)
            if path and length < path[-1].stop:
                path[-1] = self._split(path[-1], length - path[-1].start)
            last = path[-1] if path else self._root
            if last in self.planned and not last.children:
                last.ids = np.concatenate([last.ids, new_ids])
            else:
                path.append(self._attach(Node(last, new_ids)))
                self.planned[path[-1]] = None
        self._use(path)
        return path

    def weigh(self, node: Node) -> None:
        """After it has changed."""
        weight = node.bytes
        self.bytes += weight - self._weights.get(node, 0)
        self._weights[node] = weight

    def forget_planned(self) -> None:
        for node in self.planned:
            self._remove(node)
        self.planned = {}

    def trim(self, kept_texts: Iterable[np.ndarray]) -> None:
        """Drop what was used longest ago, until the rest fits or belongs to one of these texts."""
        if self.bytes <= self.most_bytes:
            return
        kept: set[Node] = set()
        for ids in kept_texts:
            path, _ = self.find(ids)
            self._use(path)
            kept.update(path)
        while self.bytes > self.most_bytes and (oldest := next(iter(self._weights))) not in kept:
            self._remove(oldest)

    def _use(self, path: Sequence[Node]) -> None:
        for node in reversed(path):
            self._weights.move_to_end(node)

    def _attach(self, node: Node) -> Node:
        assert node.parent is not None
        node.parent.children[int(node.ids[0])] = node
        self.weigh(node)
        return node

    def _remove(self, node: Node) -> None:
        assert node.parent is not None
        del node.parent.children[int(node.ids[0])]
        self.bytes -= self._weights.pop(node)

    def _split(self, node: Node, length: int) -> Node:
        """Returns a new parent for it, which has taken its first tokens. Copies let either be freed alone."""
        upper = Node(node.parent, node.ids[:length].copy())
        upper.states, rest = ([own[:, part].copy() for own in node.states] for part in np.s_[:length, length:])
        upper.known, node.known = node.known.split(length)
        node.parent, node.start, node.ids, node.states = upper, upper.stop, node.ids[length:].copy(), rest
        if node in self.planned:
            self.planned[upper] = None
        self._attach(node)
        return self._attach(upper)
