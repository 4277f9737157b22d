"""Cut a corpus into chunks: the records that are packed together, saved together, and sent to one worker.

Chunks depend only on the input, so a resumed or distributed run makes the very same batches. Unfinished runs store
results by a chunk's index, so these sizes cannot change.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from onnxloss.corpus.reader import Record
from onnxloss.scoring.texts import ContextAndText

_FIRST_CHUNK_CHARACTERS = 2**12  # chunks start small, so that the first results come out soon
_GROWTH = 4
_MOST_CHARACTERS = 2**17
_MOST_RECORDS = 4096


@dataclass(frozen=True)
class Chunk:
    index: int
    records: list[Record]

    @property
    def texts(self) -> list[ContextAndText]:
        return [(record.context, record.text) for record in self.records]


def split(records: Iterable[Record]) -> Iterator[Chunk]:
    chunk = Chunk(0, [])
    characters = 0
    enough_characters = _FIRST_CHUNK_CHARACTERS
    for record in records:
        chunk.records.append(record)
        characters += len(record.text) + len(record.context or "")
        if characters >= enough_characters or len(chunk.records) == _MOST_RECORDS:
            yield chunk
            chunk = Chunk(chunk.index + 1, [])
            characters = 0
            enough_characters = min(_GROWTH * enough_characters, _MOST_CHARACTERS)
    if chunk.records:
        yield chunk
