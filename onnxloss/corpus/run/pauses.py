"""Notice when a pipe has nothing more for now, so that what has come can be answered."""

import contextvars
import queue
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

Item = TypeVar("Item")

_PAUSE_SECONDS = 0.02
_SECONDS_OF_A_TRICKLE = 0.001  # between two items, on average. Input that is merely being parsed comes faster.
_MOST_SECONDS_IN_A_TRICKLE = 0.25
_MOST_AHEAD = 16
_END = object()


def with_pauses(items: Iterable[Item]) -> Iterator[Item | None]:
    """The items, with a None wherever the next one is slow to come, and now and then in a trickle.

    A thread reads them."""
    arrived: queue.Queue[Any] = queue.Queue(_MOST_AHEAD)

    def read() -> None:
        try:
            for item in items:
                arrived.put(item)
            arrived.put(_END)
        except BaseException as error:
            arrived.put(error)

    threading.Thread(target=contextvars.copy_context().run, args=[read], daemon=True).start()
    waited, count = 0.0, 0  # since the last pause
    while True:
        started = time.monotonic()
        try:
            item = arrived.get(timeout=_PAUSE_SECONDS)
            waited, count = waited + time.monotonic() - started, count + 1
        except queue.Empty:
            yield None
            item, waited, count = arrived.get(), 0, 0
        if waited > max(_MOST_SECONDS_IN_A_TRICKLE, count * _SECONDS_OF_A_TRICKLE):
            yield None
            waited, count = 0, 0
        if item is _END:
            return
        if isinstance(item, BaseException):
            raise item
        yield item
