"""Cut a corpus into chunks: the records that are packed together, saved together, and sent to one worker.

Chunks depend only on the input, so a resumed or distributed run makes the very same batches. Unfinished runs store
results by a chunk's index, so a change to these sizes needs a new format of the journal.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from onnxloss.corpus.fields import size_in_memory
from onnxloss.corpus.reader import Record
from onnxloss.scoring.texts import ContextAndText

_FIRST_CHUNK_CHARACTERS = 2**12  # chunks start small, so that the first results come out soon
_GROWTH = 4
_MOST_CHARACTERS = 2**17
_MOST_RECORDS = 4096
_MOST_BYTES = 2**24  # of all the fields, those that are not scored included


@dataclass(frozen=True)
class Chunk:
    index: int
    records: list[Record]

    @property
    def texts(self) -> list[ContextAndText]:
        return [(record.context, record.text) for record in self.records]


def split(records: Iterable[Record], limit_bytes: bool = True) -> Iterator[Chunk]:
    """The chunks in a journal of format 1 were cut without `limit_bytes`."""
    chunk = Chunk(0, [])
    characters = size = 0
    enough_characters = _FIRST_CHUNK_CHARACTERS
    for record in records:
        chunk.records.append(record)
        characters += len(record.text) + len(record.context or "")
        size += size_in_memory(record.fields) if limit_bytes else 0
        if characters >= enough_characters or len(chunk.records) == _MOST_RECORDS or size >= _MOST_BYTES:
            yield chunk
            chunk = Chunk(chunk.index + 1, [])
            characters = size = 0
            enough_characters = min(_GROWTH * enough_characters, _MOST_CHARACTERS)
    if chunk.records:
        yield chunk
