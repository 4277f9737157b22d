"""One thread runs the model for all clients.

Each step is shared out evenly between the tickets that wait, and those that were served go to the back of the queue.
So a short request waits for a step or two, however long the others are. Nothing waits for a step to fill up: what
arrives during one step makes up the next.
"""

import contextlib
import threading
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import InvalidStateError

from onnxloss.errors import OutOfMemoryError
from onnxloss.serving.work.queries import Step, Ticket

_SMALLEST_TURN = 32  # tokens


class Scheduler:
    def __init__(self, new_step: Callable[[int], Step], step_tokens: int) -> None:
        """`new_step` takes the size that the step should have."""
        self._new_step, self._step_tokens = new_step, step_tokens
        self._arrivals: list[Ticket] = []
        self._is_closed = False
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._work, name="onnxloss-scheduler")
        self._thread.start()

    def submit(self, ticket: Ticket) -> None:
        with self._changed:
            if self._is_closed:
                ticket.done.cancel()
            self._arrivals.append(ticket)
            self._changed.notify()

    def close(self) -> None:
        """Cancels what still waits."""
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        self._thread.join()

    def _work(self) -> None:
        queue: list[Ticket] = []
        while True:
            with self._changed:
                self._changed.wait_for(lambda: queue or self._arrivals or self._is_closed)  # noqa: B023
                queue, self._arrivals = queue + self._arrivals, []
                if self._is_closed:
                    break
            queue = self._after_a_step(queue)
        for ticket in queue:
            ticket.done.cancel()

    def _after_a_step(self, queue: Sequence[Ticket]) -> list[Ticket]:
        waiting = [ticket for ticket in queue if _goes_on(ticket)]
        served = self._serve(waiting, self._step_tokens)
        return sorted(filter(_goes_on, waiting), key=lambda ticket: ticket in served)

    def _serve(self, tickets: Sequence[Ticket], size: int) -> set[Ticket]:
        """Returns those that had a share. If their step fails, each is tried alone, so that only the cause fails."""
        served: set[Ticket] = set()
        try:
            step = self._new_step(size)
            _share_out(step, size, tickets, served)
            step.run()
            return served
        except BaseException as error:  # a panic in a Rust library is no Exception, and this thread must go on
            failure = error
            traceback.clear_frames(error.__traceback__)  # which hold its arrays
        suspects = [ticket for ticket in tickets if ticket in served or not served]
        if len(suspects) > 1:
            for ticket in filter(_goes_on, suspects):
                self._serve([ticket], size)
        elif isinstance(failure, OutOfMemoryError | MemoryError) and size > _SMALLEST_TURN:
            self._serve(list(filter(_goes_on, suspects)), size // 2)
        elif suspects:
            with contextlib.suppress(InvalidStateError):  # it was cancelled meanwhile
                suspects[0].done.set_exception(failure)
        return served


def _share_out(step: Step, size: int, tickets: Sequence[Ticket], served: set[Ticket]) -> None:
    """In rounds, so that what one ticket does not need goes to the others."""
    unplanned = {ticket: deque(ticket.waiting) for ticket in tickets}
    while unplanned and size > 0:
        turn = max(size // len(unplanned), _SMALLEST_TURN)
        for ticket, queries in unplanned.items():
            allowance = min(turn, size)
            while queries and allowance > 0:
                if (added := step.add(queries[0], allowance)) is None:
                    queries.clear()
                    break
                served.add(ticket)
                cost, is_whole = added
                allowance, size = allowance - cost, size - cost
                if is_whole:
                    queries.popleft()
        unplanned = {ticket: queries for ticket, queries in unplanned.items() if queries}


def _goes_on(ticket: Ticket) -> bool:
    """If it does not, it is done with, and so are its queries."""
    if ticket.done.done():
        for query in ticket.waiting:
            query.is_over = True
    ticket.waiting = [query for query in ticket.waiting if not query.is_over]
    if not ticket.waiting:
        with contextlib.suppress(InvalidStateError):  # it failed, or was cancelled
            ticket.done.set_result(None)
    return bool(ticket.waiting)
