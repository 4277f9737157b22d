"""The `onnxloss` command: its subcommands, its exit statuses, and what it lets other libraries print."""

import functools
import gc
import inspect
import io
import logging
import os
import signal
import sys
import warnings
from collections.abc import Callable
from typing import Annotated, Any

import typer

from onnxloss.cli import (
    attach,
    cache,
    check,
    compare,
    doctor,
    evaluate,
    export,
    export_loss,
    flags,
    perplexity,
    score,
    serve,
    train,
)
from onnxloss.cli.command_classes import Command, Group
from onnxloss.cli.harness_spellings import with_hyphens
from onnxloss.cli.terminal import as_text
from onnxloss.errors import OnnxLossError, OnnxLossWarning, is_closed_pipe
from onnxloss.progress import print_line, status
from onnxloss.version import VERSION

# Exit statuses. 1 is kept for a check that failed.
_BAD_INPUT = 2
_OWN_FAULT = 70  # EX_SOFTWARE
_INTERRUPTED, _CLOSED_PIPE = 130, 141  # what a shell gives for those signals
_Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Show other libraries' messages, and tracebacks.")]
_COMMANDS = {
    "export": export,
    "perplexity": perplexity,
    "score": score,
    "check": check,
    "compare": compare,
    "attach": attach,
    "export-loss": export_loss,
    "eval": evaluate,
    "serve": serve,
    "train": train,
    "cache": cache,
    "doctor": doctor,
}

app = typer.Typer(cls=Group, add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"onnxloss {VERSION}")
        raise typer.Exit


@app.callback(context_settings={"help_option_names": ["-h", "--help"], "token_normalize_func": with_hyphens})
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Export language models to ONNX with their loss, score text, and prove parity with PyTorch.

    Example: onnxloss perplexity gpt2 --text "Some text to score."
    """


def _guarded(command: Callable[..., None]) -> Callable[..., None]:
    """Turn whatever stops a command into its exit status. Only a fault of our own shows a traceback unasked."""

    @functools.wraps(command)
    def run(verbose: bool, **arguments: Any) -> None:
        try:
            with warnings.catch_warnings():
                _set_up_messages(verbose)
                try:
                    command(**arguments)
                finally:  # also when a verdict sets the exit status
                    _flush()
        except KeyboardInterrupt:
            status.error("Interrupted.")
            raise typer.Exit(_INTERRUPTED) from None
        except (OnnxLossError, OSError) as error:
            if is_closed_pipe(error):
                raise typer.Exit(_CLOSED_PIPE) from None
            status.error("Error: %s", error, exc_info=verbose)
            raise typer.Exit(_BAD_INPUT) from None
        except MemoryError:
            status.error("Error: Out of memory. Use a smaller --window or --batch-tokens.", exc_info=verbose)
            raise typer.Exit(_BAD_INPUT) from None
        except (typer.Exit, SystemExit):
            raise
        except BaseException:  # a panic in a Rust library is no Exception
            status.exception("This is a fault in onnxloss %s, and not in your input. Please report it:", VERSION)
            raise typer.Exit(_OWN_FAULT) from None

    verbose = inspect.Parameter("verbose", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=_Verbose)
    run.__signature__ = inspect.Signature([*inspect.signature(command).parameters.values(), verbose])  # type: ignore[attr-defined]
    return run


def _flush() -> None:
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python would try again as it exits
        raise


class _AsText(logging.Formatter):
    """Messages quote file names, column names and other text of the user's."""

    def format(self, record: logging.LogRecord) -> str:
        return as_text(super().format(record))


def _set_up_messages(verbose: bool) -> None:
    """Our notices and warnings go to standard error, each warning once. Other libraries' do only if `verbose`."""
    status.handlers = [logging.StreamHandler(sys.stderr)]
    status.handlers[0].setFormatter(_AsText())
    status.propagate = False
    status.setLevel(logging.INFO)
    logging.getLogger("onnxloss").setLevel(logging.INFO if verbose else logging.WARNING)
    if verbose:
        logging.basicConfig(format="%(message)s")
    else:
        warnings.simplefilter("ignore")
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    warnings.simplefilter("always", OnnxLossWarning)
    shown: set[str] = set()
    stream = sys.stderr  # `eval` redirects it later, to silence the harness

    def show(message: Warning | str, *_: Any, **__: Any) -> None:
        if str(message) not in shown:
            shown.add(str(message))
            print_line(as_text(f"Warning: {message}"), stream)

    warnings.showwarning = show


for _name, _module in _COMMANDS.items():
    app.command(_name, cls=Command)(_guarded(flags.expanded(_module.command)))


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up as on Ctrl-C
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal that lacks a character is no reason to fail
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="onnxloss", windows_expand_args=False)  # or --text "Who?" could become a file's name
    finally:
        gc.freeze()  # or Python would look through all of PyTorch's objects on its way out, for seconds
