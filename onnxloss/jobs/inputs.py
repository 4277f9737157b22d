"""The documents behind the file names that a user gave."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxloss.corpus.read import sources, wikitext
from onnxloss.corpus.read.reader import Reader, Validator
from onnxloss.corpus.read.sources import InputFile
from onnxloss.errors import OnnxLossError
from onnxloss.options.reading import ReadOptions
from onnxloss.options.scoring import WindowOptions
from onnxloss.scoring.arguments import as_documents
from onnxloss.scoring.perplexity import protocols
from onnxloss.scoring.perplexity.documents import AnyDocument
from onnxloss.scoring.perplexity.windowed_corpus import Method
from onnxloss.scoring.tasks.task import Task
from onnxloss.scoring.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class _FromFiles:
    first: Sequence[AnyDocument]
    files: Sequence[InputFile]
    reading: ReadOptions
    validate: Validator | None = None

    def __iter__(self) -> Iterator[AnyDocument]:
        yield from self.first
        yield from Reader(self.files, self.reading, self.validate).documents()


def documents(
    names: Sequence[str],
    reading: ReadOptions,
    protocol: protocols.Protocol = protocols.SLIDING,
    texts: Sequence[str] = (),
) -> Iterable[AnyDocument]:
    """`texts`, then the files' documents. A name that matches nothing fails at once, before a model is loaded."""
    first = list(as_documents(texts, reading.chat, reading.ids))
    if reading.context_field is not None and (texts or wikitext.is_chosen(names)):
        raise OnnxLossError("--context-field names a field, and this input has none. Give a file of rows.")
    if not names:
        reading.warn_if_unused("no file is read")
    if not wikitext.is_chosen(names):
        return _FromFiles(first, sources.expand(names), reading)
    if reading.chat or reading.ids:
        raise OnnxLossError(f"{wikitext.NAME} holds no conversations and no ids. Leave out --chat and --ids.")
    reading.warn_if_unused(f"{wikitext.NAME} comes in the form that the protocol wants")
    return [*first, *wikitext.documents(protocol.wikitext_form)]


def validator(task: Task, tokenizer: Tokenizer, options: WindowOptions) -> Validator | None:
    return task.refuse_bad_row and functools.partial(task.refuse_bad_row, tokenizer, options)


def validated(given: Iterable[Any], validate: Validator | None) -> Iterable[Any]:
    """If they come from files, one that the model cannot take is then named by its line, and can be skipped."""
    return dataclasses.replace(given, validate=validate) if isinstance(given, _FromFiles) else given


def files_behind(given: Iterable[object]) -> list[Path | None]:
    return [file.path for file in given.files] if isinstance(given, _FromFiles) else []


def method_for(names: Sequence[str], method: Method) -> Method:
    """With WikiText's spacing undone, if the input is that data set and the protocol's own tool does so."""
    if wikitext.is_chosen(names) and method.protocol.detokenizes_wikitext:
        return dataclasses.replace(method, wikitext=True)
    return method
