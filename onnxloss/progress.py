"""Progress on standard error: a bar on a terminal, an occasional line in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Advance = Callable[[int], None]
_SECONDS_BETWEEN_LINES = 15


def ignore(_: int) -> None:
    """The `Advance` of a job that shows no progress."""


@contextmanager
def bar(title: str, total: int | None, enabled: bool = True) -> Iterator[Advance]:
    """Yield a function that takes the amount of work just done."""
    if not enabled:
        yield ignore
    elif not sys.stderr.isatty():
        yield _log_lines(title, total)
    else:
        from rich import progress
        from rich.console import Console

        with progress.Progress(
            *progress.Progress.get_default_columns(),
            progress.MofNCompleteColumn(),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
        ) as display:
            task = display.add_task(title, total=total)
            yield lambda amount: display.advance(task, amount)


def _log_lines(title: str, total: int | None) -> Advance:
    done, printed = 0, time.monotonic()

    def advance(amount: int) -> None:
        nonlocal done, printed
        done += amount
        if time.monotonic() - printed > _SECONDS_BETWEEN_LINES:
            printed = time.monotonic()
            print(f"{title}: {done:,}" + (f" of {total:,}" if total else ""), file=sys.stderr, flush=True)

    return advance
