"""What waits for the model."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Protocol

from onnxloss.runtime.question import Question
from onnxloss.runtime.runner import TargetValues
from onnxloss.scoring.engine import joined
from onnxloss.scoring.request import Request

Then = Callable[[TargetValues], Request | None]


class Query:
    """One row of tokens, with at least one target. Its answer may come in parts.

    A text that is generated has a `then`, which is shown each answer and gives the next request, if there is one.
    Those have up to `growth` more tokens than the first.
    """

    def __init__(self, request: Request, question: Question, then: Then | None = None, growth: int = 0) -> None:
        self.request, self.question, self.growth = request, question, growth
        self.answered = 0  # targets
        self.values: TargetValues = {}  # once it is over, unless it has a `then`
        self.is_over = False
        self._then = then
        self._parts: list[TargetValues] = []

    @property
    def length(self) -> int:
        """How many of its ids a causal model must read."""
        return int(self.request.positions[-1]) + 1

    def take(self, part: TargetValues) -> None:
        """The values of its next targets."""
        self._parts.append(part)
        self.answered += len(part["loss"])
        if self.answered < self.request.target_count:
            return
        values, self._parts, self.answered = joined(self._parts), [], 0
        if self._then is None:
            self.values, self.is_over = values, True
        elif (following := self._then(values)) is None:
            self.is_over = True
        else:
            self.request = following


class Ticket:
    """The queries of one HTTP request. Whoever waits for `done` may cancel it."""

    def __init__(self, queries: Sequence[Query]) -> None:
        self.waiting = list(queries)
        self.done: Future[None] = Future()


class Step(Protocol):
    """The work between two looks at the queue. Its size is counted in tokens."""

    def add(self, query: Query, allowance: int) -> tuple[int, bool] | None:
        """Take on about this much of a query. Returns how much, and whether that is all. None if it must wait."""

    def run(self) -> None:
        """Hand each query its values. After an error, other steps can try the same queries."""
