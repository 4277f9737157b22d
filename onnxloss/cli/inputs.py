"""The documents and the model that a command was given."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from typer import Context

from onnxloss.cli.terminal import status
from onnxloss.corpus import files, wikitext
from onnxloss.corpus.reader import Reader, ReadOptions
from onnxloss.errors import OnnxLossError

_LOADING = ("provider", "threads", "batch_tokens", "tf32", "precision", "tokenizer", "trust_remote_code")


def loading(context: Context) -> dict[str, Any]:
    """The command's flags that say how to load a model, as keywords."""
    return {name: context.params[name] for name in _LOADING if name in context.params}


def reading(context: Context) -> ReadOptions:
    """The command's flags that say how to read its files."""
    names = [field.name for field in dataclasses.fields(ReadOptions)]
    return ReadOptions(**{name: context.params[name] for name in names if name in context.params})


def documents(names: Sequence[str], options: ReadOptions, protocol: str = "sliding") -> Iterator[str]:
    """A name that matches nothing fails here, before a model is loaded."""
    if wikitext.is_chosen(names):
        return iter(wikitext.documents(protocol))
    return _read(Reader(files.expand(names), options))


def _read(reader: Reader) -> Iterator[str]:
    yield from reader.texts()
    if reader.report:
        status.warning(reader.report)


def refuse_clashes(names: Sequence[str | Path | None], outputs: Sequence[Path | None]) -> None:
    """No output may land on one of the inputs `names`, or on another output."""
    taken = {Path(name).resolve(): "an input" for name in names if name}
    for output in filter(None, outputs):
        if (what := taken.get(output.resolve())) is not None:
            raise OnnxLossError(f"{output} is also {what}, and is never overwritten. Choose another name.")
        if output.is_file() or not output.exists():  # a terminal or a pipe can take several
            taken[output.resolve()] = "another output"
