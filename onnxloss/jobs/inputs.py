"""The documents behind the file names that a user gave."""

import dataclasses
from collections.abc import Iterator, Sequence

from onnxloss.corpus import sources, wikitext
from onnxloss.corpus.reader import Reader, ReadOptions
from onnxloss.scoring import protocols
from onnxloss.scoring.windowed_corpus import PerplexityOptions


def documents(
    names: Sequence[str], reading: ReadOptions, protocol: protocols.Protocol = protocols.SLIDING
) -> Iterator[str]:
    """Files are read as the result is, but a name that matches nothing fails at once, before a model is loaded."""
    if not names:
        reading.warn_if_unused("no file is read")
    if wikitext.is_chosen(names):
        reading.warn_if_unused(f"{wikitext.NAME} comes in the form that the protocol wants")
        return iter(wikitext.documents(protocol.wikitext_form))
    return Reader(sources.expand(names), reading).texts()


def options_for(names: Sequence[str], options: PerplexityOptions) -> PerplexityOptions:
    """`options`, with WikiText's spacing undone if the input is that data set and the protocol's own tool does so."""
    if wikitext.is_chosen(names) and options.protocol.detokenizes_wikitext:
        return dataclasses.replace(options, wikitext=True)
    return options
