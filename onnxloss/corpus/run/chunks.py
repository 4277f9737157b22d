"""Cut a corpus into chunks: the records that are packed together, saved together, and sent to one worker.

Chunks depend only on the input, so a resumed or distributed run makes the very same batches. Unfinished runs store
results by a chunk's index, so a change to these sizes needs a new format of the journal. Only a run from
a pipe to a stream, which stores nothing, also ends a chunk where its input pauses.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from onnxloss.corpus.read.fields import size_in_memory
from onnxloss.corpus.read.records import Record
from onnxloss.scoring.rows.prepared import ContextAndText

Bundle = list[ContextAndText]  # what is scored together: one text, the choices of a record, or the parts of a group

_FIRST_CHUNK_CHARACTERS = 2**12  # chunks start small, so that the first results come out soon
_GROWTH = 4
_MOST_CHARACTERS = 2**17
_MOST_RECORDS = 4096
_MOST_BYTES = 2**24  # of all the fields, those that are not scored included


@dataclass(frozen=True)
class Chunk:
    index: int
    records: list[Record]
    ends_in_a_pause: bool = False  # so the next must not be waited for. It may then have no record.

    @property
    def bundles(self) -> list[Bundle]:
        bundles: list[Bundle] = []
        for record in self.records:
            if not record.continues_group:
                bundles.append([])
            bundles[-1] += record.items
        return bundles


def split(records: Iterable[Record | None]) -> Iterator[Chunk]:
    """A group stays in one chunk. None stands for a pause in the input."""
    chunk = Chunk(0, [])
    characters = size = 0
    enough_characters = _FIRST_CHUNK_CHARACTERS

    def is_full() -> bool:
        return characters >= enough_characters or len(chunk.records) >= _MOST_RECORDS or size >= _MOST_BYTES

    for bundle in _whole_bundles(records):
        chunk.records.extend(bundle)
        characters += sum(record.characters for record in bundle)
        size += sum(size_in_memory(record.fields) for record in bundle)
        if not bundle or is_full():
            yield Chunk(chunk.index, chunk.records, ends_in_a_pause=not bundle)
            chunk = Chunk(chunk.index + 1, [])
            characters = size = 0
            enough_characters = min(_GROWTH * enough_characters, _MOST_CHARACTERS)
    if chunk.records:
        yield chunk


def _whole_bundles(records: Iterable[Record | None]) -> Iterator[list[Record]]:
    """Only the next record shows that a group has ended. A record outside any group does not wait for it.

    A pause gives an empty list.
    """
    group: list[Record] = []
    for record in records:
        if record is None:
            yield []
            continue
        if group and not record.continues_group:
            yield group
            group = []
        if record.group is None:
            yield [record]
        else:
            group.append(record)
    if group:
        yield group
