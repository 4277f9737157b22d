"""What the user should know about a result, as values.

A doubt is dealt with in one of four ways. docs/notices.md lists each case.

1. The right answer can be worked out. Work it out, and say nothing.
2. The figure would rest on a guess: `refuse_unless_allowed`.
3. Defined behaviour changed what a figure means: `tell`. scoring/text/row_notices.py does the same for single rows.
4. It cannot change a figure: `warn`.

A job runs inside `gathering`, and puts `so_far()` on its result. The state is in a context variable, so each thread
has its own.
"""

import contextlib
import warnings
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field

from onnxloss.errors import OnnxLossError, OnnxLossWarning, check_choice

# What --allow takes. Each is also the kind of the notice that stands in for its refusal.
WORDS = (
    "unused-weights",
    "untrained-head",
    "ambiguous-weights",
    "adapter-settings",
    "loading-warning",
    "untried-branches",
    "unproved-causality",
    "guessed-context",
    "guessed-language",
    "guessed-tokenizer",
    "dropped-parts",
    "unknown-role",
    "guessed-format",
    "split-groups",
    "earlier-output",
    "skipped-files",
    "generation-settings",
    "cut-context",
    "provider-mismatch",
    "weights-only",
    "unknown-metadata",
)
WARNING = "warning"  # the kind of a notice that changes no figure

Words = str | Iterable[str] | None


@dataclass(frozen=True)
class Notice:
    kind: str
    message: str


@dataclass(frozen=True)
class _Gathering:
    allowed: frozenset[str] = frozenset()
    # A dict is a set that keeps its order. The first is the job's, and the others are those of `apart`.
    lists: tuple[dict[Notice, None], ...] = field(default_factory=tuple)


_current: ContextVar[_Gathering | None] = ContextVar("gathering", default=None)


def tell(kind: str, message: str) -> None:
    """Put a notice on the result of the job that is running. It is also given as a Python warning."""
    for gathered in _gathering().lists:
        gathered[Notice(kind, message)] = None
    warnings.warn(message, OnnxLossWarning, stacklevel=3)


def warn(message: str) -> None:
    """For what cannot change a figure, such as a flag with nothing to act on."""
    tell(WARNING, message)


def repeat(earlier: Iterable[Notice]) -> None:
    """Tell again what was stored, or came from another process."""
    for notice in earlier:
        tell(notice.kind, notice.message)


def refuse_unless_allowed(word: str, cause: str, fix: str) -> None:
    """`cause` and `fix` are whole sentences. If the user allows `word`, the cause becomes a notice of that kind."""
    if word not in allowed():
        raise OnnxLossError(f"{cause} {fix} To go on regardless, pass --allow {word}.")
    tell(word, cause)


def allowed() -> frozenset[str]:
    return _gathering().allowed


def so_far() -> list[Notice]:
    """Those of the job that is running, each once."""
    lists = _gathering().lists
    return list(lists[0]) if lists else []


def add(known: Iterable[Notice]) -> None:
    """Put on the job's result what has been given as a warning already, as a model's notices are when it is loaded."""
    for gathered in _gathering().lists[:1]:
        gathered.update(dict.fromkeys(known))


def as_words(allow: Words) -> frozenset[str]:
    words = frozenset([allow] if isinstance(allow, str) else allow or ())
    for word in words:
        check_choice("word for --allow", word, WORDS)
    return words


@contextlib.contextmanager
def gathering(allow: Words = None) -> Iterator[None]:
    """A job inside another shares the outer one's notices, and has its permissions too."""
    outer = _gathering()
    with _set(_Gathering(outer.allowed | as_words(allow), outer.lists or ({},))):
        yield


@contextlib.contextmanager
def apart() -> Iterator[list[Notice]]:
    """At the end, the list gets the notices of this block alone. The job's result has them too."""
    outer, own = _gathering(), dict[Notice, None]()
    listed: list[Notice] = []
    with _set(_Gathering(outer.allowed, (*(outer.lists or ({},)), own))):
        yield listed
    listed += own


def about_figures(some: Iterable[Notice]) -> list[Notice]:
    """Without the plain warnings, which are about one run, and not worth storing."""
    return [notice for notice in some if notice.kind != WARNING]


def _gathering() -> _Gathering:
    return _current.get() or _Gathering()


@contextlib.contextmanager
def _set(state: _Gathering) -> Iterator[None]:
    token = _current.set(state)
    try:
        yield
    finally:
        _current.reset(token)
