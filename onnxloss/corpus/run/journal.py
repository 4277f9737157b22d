"""What a scoring run has done so far, in an SQLite file beside its output. A kill costs the batches in hand.

Each of the three tables maps keys to values:

    facts     a name                     JSON; corpus/run/resume.py lists them
    chunks    a finished chunk's index   JSON: the figures of its records
    batches   a digest of a batch        NumPy's .npz: its values; only for the chunk in hand

Earlier formats have the same tables. corpus/run/journal_upgrades.py takes them up.
"""

import bisect
import contextlib
import hashlib
import io
import itertools
import json
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from filelock import Timeout

from onnxloss.corpus.figures import Figures, dumps, loads
from onnxloss.corpus.write.outputs import Destination
from onnxloss.errors import OnnxLossError, is_closed_pipe
from onnxloss.runtime.batch import AnyBatch
from onnxloss.runtime.question import Question
from onnxloss.runtime.runner import TargetValues
from onnxloss.scoring.engine import RunBatches
from onnxloss.store import staging

FORMAT_VERSION = 4  # raise it whenever a release changes what a row holds, so that stored rows are scored again
_TABLES = ("facts", "chunks", "batches")


class Journal:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self._chunk_starts = [0]  # the number of the first record of each chunk, as far as they have been read
        self._parsed: dict[int, list[Figures]] = {}  # the chunk that was read last, which many small shards may share

    def create_tables(self) -> None:
        self._database.execute("PRAGMA auto_vacuum = FULL")  # the file shrinks when it is cleared
        for table in _TABLES:
            self._database.execute(f"CREATE TABLE IF NOT EXISTS {table} (key PRIMARY KEY, value)")

    def fact(self, name: str) -> Any:
        """None if it was never saved."""
        return json.loads(self._get("facts", name) or "null")

    def save_facts(self, facts: Mapping[str, Any]) -> None:
        """All of them, or none."""
        with self._database:
            for name, value in facts.items():
                self._put("facts", name, json.dumps(value))

    def has_chunk(self, index: int) -> bool:
        return self._database.execute("SELECT 1 FROM chunks WHERE key = ?", (index,)).fetchone() is not None

    def figures(self, start: int = 0) -> Iterator[Figures]:
        """Those of each record in order, from the record with this number on."""
        starts = self._chunk_starts
        for index in itertools.takewhile(self.has_chunk, itertools.count(bisect.bisect_right(starts, start) - 1)):
            if index not in self._parsed:
                self._parsed = {index: loads(self._get("chunks", index))}
            results = self._parsed[index]
            if index + 1 == len(starts):
                starts.append(starts[index] + len(results))
            yield from map(dict, results[max(start - starts[index], 0) :])  # copies, which the caller may change

    def save_chunk(self, index: int, figures: list[Figures]) -> None:
        with self._database:
            self._put("chunks", index, dumps(figures))
            self._database.execute("DELETE FROM batches")

    def copy_chunks_from(self, path: Path, identity: Any) -> bool:
        """If that is the journal of a finished run with this identity. Returns whether they were copied."""
        # A journal that is damaged or in use only means that the rows are scored.
        with contextlib.suppress(sqlite3.Error, ValueError), contextlib.ExitStack() as stack:
            other = Journal(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True))
            stack.callback(other._database.close)
            other._database.execute("BEGIN")  # so that no other run changes it between these reads
            fits = other.fact("format") == FORMAT_VERSION and other.fact("identity") == identity
            if fits and other.fact("finished") and other.has_chunk(0):
                with self._database:
                    chunks = other._database.execute("SELECT key, value FROM chunks")
                    self._database.executemany("INSERT OR REPLACE INTO chunks VALUES (?, ?)", chunks)
                return True
        return False

    def clear(self, keep_facts: bool = False) -> None:
        self._chunk_starts, self._parsed = [0], {}
        with self._database:
            for table in _TABLES:
                if table != "facts" or not keep_facts:
                    self._database.execute(f"DELETE FROM {table}")

    def remembering(self, run_batches: RunBatches) -> RunBatches:
        """Like `run_batches`, but each result is saved, and a batch that was run before is read back."""

        def run_once(batches: Sequence[AnyBatch], question: Question) -> list[TargetValues]:
            keys = [_digest(batch, question) for batch in batches]
            new = {key: batch for key, batch in zip(keys, batches, strict=True) if self._get("batches", key) is None}
            results = run_batches(list(new.values()), question) if new else []
            with self._database:
                for key, values in zip(new, results, strict=True):
                    buffer = io.BytesIO()
                    np.savez(buffer, allow_pickle=False, **values)
                    self._put("batches", key, buffer.getvalue())
            return [dict(np.load(io.BytesIO(self._get("batches", key)))) for key in keys]

        return run_once

    def _get(self, table: str, key: object) -> Any:
        found = self._database.execute(f"SELECT value FROM {table} WHERE key = ?", (key,)).fetchone()
        return None if found is None else found[0]

    def _put(self, table: str, key: object, value: object) -> None:
        self._database.execute(f"INSERT OR REPLACE INTO {table} VALUES (?, ?)", (key, value))


def _digest(batch: AnyBatch, question: Question) -> bytes:
    """The arrays and their order are part of the format."""
    targets = np.stack([batch.scored_indices, batch.target_ids], axis=1)
    digest = hashlib.sha256(" ".join(question.outputs).encode())
    for array in (*batch.inputs.values(), targets):
        digest.update(array.tobytes())
        digest.update(str(array.shape).encode())
    return digest.digest()


@contextlib.contextmanager
def opened(destination: Destination, start_again: bool) -> Iterator[Journal]:
    """Its journal, locked against other runs."""
    output, path = destination.path, destination.journal
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with staging.lock(path if destination.is_folder else output, timeout=0):  # a folder's parent may be read-only
            if start_again:
                path.unlink(missing_ok=True)
                path.with_name(f"{path.name}-journal").unlink(missing_ok=True)  # SQLite's own, left by a kill
            with contextlib.closing(sqlite3.connect(path)) as database:
                journal = Journal(database)
                journal.create_tables()
                if (journal.fact("format") or FORMAT_VERSION) > FORMAT_VERSION:
                    raise OnnxLossError(f"{path} was written by a newer onnxloss. Upgrade, or pass --overwrite.")
                yield journal
    except Timeout:
        raise OnnxLossError(f"Another run is writing {output}. Wait for it, or choose another -o.") from None
    except (sqlite3.OperationalError, OSError) as error:
        if is_closed_pipe(error):
            raise
        raise staging.cannot_write(output, error) from error
    except (sqlite3.DataError, OverflowError) as error:
        raise OnnxLossError(
            "The figures of one row take more than 1 GB, which is too much to store. Split the longest rows, or ask "
            "for a smaller --top-k."
        ) from error
    except sqlite3.DatabaseError as error:
        raise OnnxLossError(f"{path} is damaged ({error}). Pass --overwrite to start again.") from error
