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
from onnxloss.scoring.arguments import as_documents, refuse_table
from onnxloss.scoring.perplexity import protocols
from onnxloss.scoring.perplexity.documents import AnyDocument, Pair
from onnxloss.scoring.perplexity.windowed_corpus import Method
from onnxloss.scoring.rows.examples import Example
from onnxloss.scoring.tasks.task import LABELS, WORDS, Task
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


def reading_for(task: Task, reading: ReadOptions) -> ReadOptions:
    return dataclasses.replace(reading, as_examples=LABELS in task.takes, takes_words=WORDS in task.takes)


def of_rows(rows: Iterable[Any], reading: ReadOptions) -> Iterable[AnyDocument]:
    """Dicts, read as the rows of a file are."""
    refuse_table(rows, advice='Pass its rows, as table.to_dict("records") or list(dataset)')
    return _FromFiles([], [InputFile("the input", None, rows=list(rows))], reading)


def examples(given: Iterable[Any], takes_words: bool) -> Iterable[Any]:
    """Documents as a classifier takes them. Each line of a text file is one."""
    if isinstance(given, _FromFiles):
        reading = dataclasses.replace(given.reading, for_score=True, as_examples=True, takes_words=takes_words)
        return dataclasses.replace(given, reading=reading)
    return [Example(own.target, own.source) if isinstance(own, Pair) else Example(own) for own in given]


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
