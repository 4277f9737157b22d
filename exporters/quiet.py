"""Keep other libraries' chatter off the terminal, unless the `onnxloss` logger asks for detail."""

import contextlib
import io
import logging
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import transformers

from onnxloss import patching
from onnxloss.errors import OnnxLossWarning
from onnxloss.progress import is_verbose

# Held while a setting of the whole process is changed. Two threads would each restore the other's change.
one_at_a_time = threading.RLock()


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    if is_verbose():
        yield
        return
    with one_at_a_time, _only_our_warnings(), contextlib.redirect_stdout(io.StringIO()):
        disabled_level = logging.root.manager.disable
        had_progress_bars = transformers.logging.is_progress_bar_enabled()
        logging.disable(logging.CRITICAL)
        transformers.logging.disable_progress_bar()
        try:
            yield
        finally:
            logging.disable(disabled_level)
            if had_progress_bars:
                transformers.logging.enable_progress_bar()


def _only_our_warnings() -> contextlib.AbstractContextManager:
    """Of this thread. Other threads' are all shown."""
    show, thread = warnings.showwarning, threading.get_ident()

    def show_some(message: Warning | str, category: type[Warning], *place: Any) -> None:
        if issubclass(category, OnnxLossWarning) or threading.get_ident() != thread:
            show(message, category, *place)

    return patching.replaced(warnings, "showwarning", show_some)
