"""The documents behind the file names that a user gave."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from onnxloss.corpus.read import sources, wikitext
from onnxloss.corpus.read.read_options import ReadOptions
from onnxloss.corpus.read.reader import Reader
from onnxloss.errors import OnnxLossError
from onnxloss.scoring.arguments import as_documents
from onnxloss.scoring.perplexity import protocols
from onnxloss.scoring.perplexity.documents import AnyDocument
from onnxloss.scoring.perplexity.windowed_corpus import PerplexityOptions
from onnxloss.scoring.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class _FromFiles:
    first: Sequence[AnyDocument]
    reader: Reader

    def __iter__(self) -> Iterator[AnyDocument]:
        yield from self.first
        yield from self.reader.documents()


def documents(
    names: Sequence[str],
    reading: ReadOptions,
    protocol: protocols.Protocol = protocols.SLIDING,
    texts: Sequence[str] = (),
) -> Iterable[AnyDocument]:
    """`texts`, then the files' documents. A name that matches nothing fails at once, before a model is loaded."""
    first = list(as_documents(texts, reading.chat))
    if reading.context_field is not None and (texts or wikitext.is_chosen(names)):
        raise OnnxLossError("--context-field names a field, and this input has none. Give a file of rows.")
    if not names:
        reading.warn_if_unused("no file is read")
    if not wikitext.is_chosen(names):
        return _FromFiles(first, Reader(sources.expand(names), reading))
    if reading.chat:
        raise OnnxLossError(f"{wikitext.NAME} holds no conversations. Leave out --chat.")
    reading.warn_if_unused(f"{wikitext.NAME} comes in the form that the protocol wants")
    return [*first, *wikitext.documents(protocol.wikitext_form)]


def try_conversations(given: Iterable[object], tokenizer: Tokenizer, turns: str | None) -> None:
    """If they come from files, one that the chat template refuses is named by its line, and can be skipped."""
    if turns is not None and isinstance(given, _FromFiles):
        given.reader.try_conversations_on(tokenizer, turns)


def try_pairs(given: Iterable[object], tokenizer: Tokenizer, options: PerplexityOptions) -> None:
    """The same for a source or a target that is too long."""
    if options.has_sources and isinstance(given, _FromFiles):
        given.reader.try_pairs_on(tokenizer, options.window)


def files_behind(given: Iterable[object]) -> list[Path | None]:
    return [file.path for file in given.reader.inputs] if isinstance(given, _FromFiles) else []


def options_for(names: Sequence[str], options: PerplexityOptions) -> PerplexityOptions:
    """`options`, with WikiText's spacing undone if the input is that data set and the protocol's own tool does so."""
    if wikitext.is_chosen(names) and options.protocol.detokenizes_wikitext:
        return dataclasses.replace(options, wikitext=True)
    return options
