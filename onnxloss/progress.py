"""Progress and notices on standard error: a bar on a terminal, an occasional line in a log."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TextIO

Advance = Callable[[int], None]  # takes the amount of work just done
status = logging.getLogger("onnxloss.status")  # notices, which the commands print on standard error
_SECONDS_BETWEEN_LINES = 15
_stream: ContextVar[TextIO | None] = ContextVar("stream", default=None)


def is_verbose() -> bool:
    """Whether other libraries' messages are wanted."""
    return logging.getLogger("onnxloss").isEnabledFor(logging.INFO)


def ignore(_: int) -> None:
    """The `Advance` of a job that shows no progress."""


@contextmanager
def to_current_stderr() -> Iterator[None]:
    """Keep showing progress while standard error is redirected to silence another library."""
    token = _stream.set(sys.stderr)
    try:
        yield
    finally:
        _stream.reset(token)


@contextmanager
def bar(title: str, total: int | None, enabled: bool = True) -> Iterator[Advance]:
    """Yield a function that takes the amount of work just done."""
    stream = _stream.get() or sys.stderr
    if not enabled:
        yield ignore
    elif not stream.isatty():
        yield _log_lines(title, total, stream)
    else:
        from rich import progress
        from rich.console import Console

        with progress.Progress(
            *progress.Progress.get_default_columns(),
            progress.MofNCompleteColumn(),
            console=Console(file=stream),
            transient=True,
            redirect_stdout=False,
        ) as display:
            task = display.add_task(title, total=total)
            yield lambda amount: display.advance(task, amount)


def _log_lines(title: str, total: int | None, stream: TextIO) -> Advance:
    done = 0
    last_printed = time.monotonic()

    def advance(amount: int) -> None:
        nonlocal done, last_printed
        done += amount
        if time.monotonic() - last_printed > _SECONDS_BETWEEN_LINES:
            last_printed = time.monotonic()
            print(f"{title}: {done:,}" + (f" of {total:,}" if total else ""), file=stream, flush=True)

    return advance
