"""Progress on standard error: a bar or a running clock on a terminal, and plain lines in a log."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, TextIO

Advance = Callable[[int], None]  # takes the amount of work just done
status = logging.getLogger("onnxloss.status")  # notices, which the commands print on standard error
_SECONDS_BETWEEN_LINES = 15
_stream: ContextVar[TextIO | None] = ContextVar("stream", default=None)
_started: ContextVar[float | None] = ContextVar("started", default=None)  # when the job that shows its stages began


def is_verbose() -> bool:
    """Whether other libraries' messages are wanted."""
    return logging.getLogger("onnxloss").isEnabledFor(logging.INFO)


def ignore(_: int) -> None:
    """The `Advance` of a job that shows no progress."""


@contextmanager
def to_current_stderr() -> Iterator[TextIO]:
    """Keep showing progress while standard error is redirected to silence another library."""
    token = _stream.set(stream := _stream.get() or sys.stderr)
    try:
        yield stream
    finally:
        _stream.reset(token)


@contextmanager
def bar(title: str, total: int | None, enabled: bool = True) -> Iterator[Advance]:
    stream = _stream.get() or sys.stderr
    if not enabled:
        yield ignore
    elif not stream.isatty():
        yield _log_lines(title, total, stream)
    else:
        with _display(stream, title, total, counts=True) as display:
            yield lambda amount: display.advance(display.task_ids[0], amount)


@contextmanager
def stages(enabled: bool = True) -> Iterator[None]:
    """Show each `stage`. A job inside another, such as an export for `check`, goes on with the outer one's clock."""
    if not enabled or _started.get() is not None:
        yield
        return
    token = _started.set(time.monotonic())
    try:
        with to_current_stderr() as stream:
            with _display(stream, "", None, counts=False) if stream.isatty() else nullcontext():
                yield
            stage("Done")
    finally:
        _started.reset(token)


def stage(title: str) -> None:
    """Print a line such as `[0:12] Tracing the model`. This does nothing outside `stages`."""
    if (started := _started.get()) is not None and (stream := _stream.get()):
        minutes, seconds = divmod(int(time.monotonic() - started), 60)
        print_line(f"[{minutes}:{seconds:02}] {title}", stream)


def print_line(text: str, stream: TextIO) -> None:
    """On a terminal, over the bar or the clock."""
    print(f"\r\x1b[K{text}" if stream.isatty() else text, file=stream, flush=True)


def _display(stream: TextIO, title: str, total: int | None, counts: bool) -> Any:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

    columns = [*Progress.get_default_columns(), MofNCompleteColumn()] if counts else [TimeElapsedColumn()]
    display = Progress(*columns, console=Console(file=stream), transient=True, redirect_stdout=False)
    display.add_task(title, total=total)
    return display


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
