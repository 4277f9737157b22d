"""What a scoring run has done so far, in an SQLite file beside its output. A kill costs the batches in hand.

Each of the three tables maps keys to values:

    facts     a name                     JSON; corpus/resume.py lists them
    chunks    a finished chunk's index   JSON: the figures of its records
    batches   a digest of a batch        NumPy's .npz: its values; only for the chunk in hand

Format 1 has the same tables. Its chunks are not bounded by bytes, and its identity has fewer parts.
"""

import contextlib
import hashlib
import io
import itertools
import json
import sqlite3
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from filelock import Timeout

from onnxloss.corpus.figures import Figures
from onnxloss.errors import OnnxLossError
from onnxloss.graph.contract import Reduction
from onnxloss.runtime.batch import Batch
from onnxloss.runtime.runner import TargetValues
from onnxloss.scoring.engine import RunBatches
from onnxloss.store import staging

FORMAT_VERSION = 2
_TABLES = ("facts", "chunks", "batches")


def path_for(output: Path) -> Path:
    return output.with_name(f".{output.name}.onnxloss")


class Journal:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        database.execute("PRAGMA auto_vacuum = FULL")  # the file shrinks once the output is written
        for table in _TABLES:
            database.execute(f"CREATE TABLE IF NOT EXISTS {table} (key PRIMARY KEY, value)")

    def fact(self, name: str) -> Any:
        """None if it was never saved."""
        return json.loads(self._get("facts", name) or "null")

    def save_fact(self, name: str, value: Any) -> None:
        with self._database:
            self._put("facts", name, json.dumps(value))

    def has_chunk(self, index: int) -> bool:
        return self._database.execute("SELECT 1 FROM chunks WHERE key = ?", (index,)).fetchone() is not None

    def figures(self) -> Iterator[Figures]:
        """Those of each record, in order."""
        for index in itertools.takewhile(self.has_chunk, itertools.count()):
            yield from json.loads(self._get("chunks", index))

    def save_chunk(self, index: int, figures: list[Figures]) -> None:
        with self._database:
            self._put("chunks", index, json.dumps(figures))
            self._database.execute("DELETE FROM batches")

    def clear(self, keep_facts: bool = False) -> None:
        with self._database:
            for table in _TABLES:
                if table != "facts" or not keep_facts:
                    self._database.execute(f"DELETE FROM {table}")

    def remembering(self, run_batches: RunBatches) -> RunBatches:
        """Like `run_batches`, but each result is saved, and a batch that was run before is read back."""

        def run_once(batches: Sequence[Batch], reduction: Reduction) -> list[TargetValues]:
            keys = [_digest(batch) for batch in batches]
            new = {key: batch for key, batch in zip(keys, batches, strict=True) if self._get("batches", key) is None}
            results = run_batches(list(new.values()), reduction) if new else []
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


def _digest(batch: Batch) -> bytes:
    """The arrays and their order are part of the format."""
    targets = np.stack([batch.scored_indices, batch.target_ids], axis=1)
    digest = hashlib.sha256()
    for array in (batch.input_ids, batch.position_ids, batch.depths, batch.subtree_ends, batch.scored, targets):
        digest.update(array.tobytes())
        digest.update(str(array.shape).encode())
    return digest.digest()


@contextlib.contextmanager
def opened(output: Path, start_again: bool) -> Iterator[Journal]:
    """The journal of `output`, locked against other runs."""
    path = path_for(output)
    try:
        with staging.lock(output, timeout=0):
            output.parent.mkdir(parents=True, exist_ok=True)
            if start_again:
                path.unlink(missing_ok=True)
                path.with_name(f"{path.name}-journal").unlink(missing_ok=True)  # SQLite's own, left by a kill
            with contextlib.closing(sqlite3.connect(path)) as database:
                journal = Journal(database)
                if (journal.fact("format") or FORMAT_VERSION) > FORMAT_VERSION:
                    raise OnnxLossError(f"{path} was written by a newer onnxloss. Upgrade, or pass --overwrite.")
                yield journal
    except Timeout:
        raise OnnxLossError(f"Another run is writing {output}. Wait for it, or choose another -o.") from None
    except BrokenPipeError:
        raise
    except (sqlite3.OperationalError, OSError) as error:
        raise staging.cannot_write(output, error) from error
    except sqlite3.DatabaseError as error:
        raise OnnxLossError(f"{path} is damaged ({error}). Pass --overwrite to start again.") from error
