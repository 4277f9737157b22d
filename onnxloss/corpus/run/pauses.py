"""Notice when a pipe has nothing more for now, so that what has come can be answered."""

import contextvars
import queue
import threading
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

Item = TypeVar("Item")

_PAUSE_SECONDS = 0.02
_MOST_AHEAD = 16
_END = object()


def with_pauses(items: Iterable[Item]) -> Iterator[Item | None]:
    """The items, with a None wherever the next one is slow to come. A thread reads them."""
    arrived: queue.Queue[Any] = queue.Queue(_MOST_AHEAD)

    def read() -> None:
        try:
            for item in items:
                arrived.put(item)
            arrived.put(_END)
        except BaseException as error:
            arrived.put(error)

    threading.Thread(target=contextvars.copy_context().run, args=[read], daemon=True).start()
    while True:
        try:
            item = arrived.get(timeout=_PAUSE_SECONDS)
        except queue.Empty:
            yield None
            item = arrived.get()
        if item is _END:
            return
        if isinstance(item, BaseException):
            raise item
        yield item
