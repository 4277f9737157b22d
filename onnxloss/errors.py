"""The errors and warnings that users see."""

import contextlib
import errno
import importlib.util
import operator
import re
import sys
from collections.abc import Callable, Collection, Iterator
from typing import SupportsIndex

# As ONNX Runtime, CUDA's libraries, PyTorch and the system say it.
_OUT_OF_MEMORY = re.compile(
    "out of memory|(failed to|can't|cannot) allocate memory|not enough memory|smaller than requested bytes"
    "|ALLOC(ATION)?_FAILED|bad_alloc",
    re.IGNORECASE,
)


class OnnxLossError(Exception):
    """Bad input or set-up. The message names the cause and the fix."""


class BadRowError(OnnxLossError):
    """One row cannot be scored, though others may be. A reader can name it, and skip it."""


class MachineError(OnnxLossError):
    """This machine cannot do the work. That says nothing about the model, so no check may count it as a failure."""


class OutOfMemoryError(MachineError):
    """The memory of the machine, or of its GPU, ran out."""


class InUseError(MachineError):
    """A file is open, and Windows will not replace or remove it until it is closed."""


class OnnxLossWarning(UserWarning):
    """A notice, as it is given. The result holds it too: see notices.py."""


@contextlib.contextmanager
def reworded(reword: Callable[[OnnxLossError], Exception]) -> Iterator[None]:
    """For errors that are the model's fault. The machine's go on as they are."""
    try:
        yield
    except MachineError:
        raise
    except OnnxLossError as error:
        raise reword(error) from error


def first_line(error: BaseException) -> str:
    """The gist of another library's error, short enough to quote."""
    lines = str(error).strip().splitlines()
    return lines[0][:400] if lines else type(error).__name__


def raise_if_out_of_memory(error: BaseException, message: str) -> None:
    """For a handler of another library's errors, before it blames the model."""
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, MemoryError) or _OUT_OF_MEMORY.search(str(cause)):
            raise OutOfMemoryError(message) from error
        cause = cause.__cause__


def is_closed_pipe(error: BaseException) -> bool:
    """On Windows, to write to a pipe that nobody reads is an "Invalid argument", with no file's name."""
    is_invalid = isinstance(error, OSError) and error.errno == errno.EINVAL and error.filename is None
    return isinstance(error, BrokenPipeError) or (is_invalid and sys.platform == "win32")


def install_command(extra: str) -> str:
    return f'pip install ".[{extra}]" (in a clone of onnxloss)'


def require(extra: str, purpose: str, *modules: str) -> None:
    """Stop with the install command unless every module is there."""
    missing = [name for name in modules if importlib.util.find_spec(name) is None]
    if missing:
        raise OnnxLossError(f"{purpose} needs {', '.join(missing)}. Run: {install_command(extra)}")


def require_torch(purpose: str) -> None:
    require("cpu", purpose, "torch", "transformers", "onnxscript", "gguf")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise OnnxLossError(f"Unknown {name} {value!r}. Choose one of: {', '.join(choices)}.")


def check_count(name: str, value: object, least: int = 1) -> None:
    """Accept None, or a whole number of at least `least`."""
    if value is None:
        return
    if isinstance(value, bool) or not isinstance(value, SupportsIndex) or operator.index(value) < least:
        raise OnnxLossError(f"{name} must be a whole number of at least {least}, not {value!r}.")
