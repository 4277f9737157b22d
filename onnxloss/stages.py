"""Say what a long job is doing, and how long it has run so far, on standard error.

Each stage gets a plain line as it begins, such as `[0:12] Tracing the model`. A terminal also gets a running clock.
"""

import contextlib
import sys
import time
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TextIO

_Shown = tuple[TextIO, float]  # where the lines go, and when the job began
_shown: ContextVar[_Shown | None] = ContextVar("shown", default=None)


def begin(title: str) -> None:
    """The stage before it has ended. This does nothing outside `shown`."""
    if (current := _shown.get()) is not None:
        stream, started = current
        erase_clock = "\r\x1b[K" if stream.isatty() else ""
        print(f"{erase_clock}{_clock(started)} {title}", file=stream, flush=True)


@contextlib.contextmanager
def shown(enabled: bool = True) -> Iterator[None]:
    """A job inside another, such as an export for `check`, goes on with the outer one's clock."""
    if not enabled or _shown.get() is not None:
        yield
        return
    stream, started = sys.stderr, time.monotonic()  # kept, since a trace redirects standard error
    token = _shown.set((stream, started))
    try:
        with _running_clock(stream, started) if stream.isatty() else contextlib.nullcontext():
            yield
        begin("Done")
    finally:
        _shown.reset(token)


def _running_clock(stream: TextIO, started: float) -> contextlib.AbstractContextManager:
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    return Live(
        get_renderable=lambda: Text(f"{_clock(started)} ..."),
        console=Console(file=stream),
        transient=True,
        redirect_stdout=False,
    )


def _clock(started: float) -> str:
    minutes, seconds = divmod(int(time.monotonic() - started), 60)
    return f"[{minutes}:{seconds:02}]"
