"""Keep other libraries' chatter off the terminal, unless the `onnxloss` logger asks for detail."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator

import transformers

from onnxloss.errors import OnnxLossWarning
from onnxloss.progress import is_verbose


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    if is_verbose():
        yield
        return
    disabled_level = logging.root.manager.disable
    had_progress_bars = transformers.logging.is_progress_bar_enabled()
    logging.disable(logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(record=True) as caught, contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.disable(disabled_level)
        if had_progress_bars:
            transformers.logging.enable_progress_bar()
    for warning in caught:  # our own warnings still reach the user
        if issubclass(warning.category, OnnxLossWarning):
            warnings.warn(warning.message, stacklevel=3)
