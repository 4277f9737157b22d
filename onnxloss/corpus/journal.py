"""What a scoring run has done so far, in an SQLite file beside its output.

It holds the figures of finished chunks, and the batches of the chunk in hand, so a kill costs one batch.
"""

import contextlib
import hashlib
import io
import json
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from filelock import Timeout

from onnxloss.corpus.chunks import Figures
from onnxloss.errors import OnnxLossError
from onnxloss.graph.names import Want
from onnxloss.runtime.batch import Batch
from onnxloss.scoring.engine import Answer, RunBatch
from onnxloss.store import staging

FORMAT = 1
_TABLES = ("facts", "chunks", "batches")


def path_for(output: Path) -> Path:
    return output.with_name(f".{output.name}.onnxloss")


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Journal:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        database.execute("PRAGMA auto_vacuum = FULL")
        for table in _TABLES:
            database.execute(f"CREATE TABLE IF NOT EXISTS {table} (key PRIMARY KEY, value)")

    def fact(self, name: str) -> Any:
        return json.loads(self._get("facts", name) or "null")

    def note(self, name: str, value: Any) -> None:
        with self._database:
            self._put("facts", name, json.dumps(value))

    def has(self, chunk: int) -> bool:
        return self._database.execute("SELECT 1 FROM chunks WHERE key = ?", (chunk,)).fetchone() is not None

    def figures(self, chunk: int) -> Figures:
        return json.loads(self._get("chunks", chunk))

    def record(self, chunk: int, figures: Figures) -> None:
        with self._database:
            self._put("chunks", chunk, json.dumps(figures))
            self._database.execute("DELETE FROM batches")

    def clear(self, *tables: str) -> None:
        with self._database:
            for table in tables or _TABLES:
                self._database.execute(f"DELETE FROM {table}")

    def replaying(self, run: RunBatch) -> RunBatch:
        """`run`, but a batch that was run before is read back."""

        def run_once(batch: Batch, want: Want) -> Answer:
            key = hashlib.sha256(b"".join(x.tobytes() + str(x.shape).encode() for x in vars(batch).values()))
            if (stored := self._get("batches", key.digest())) is not None:
                return dict(np.load(io.BytesIO(stored)))
            answer = run(batch, want)
            np.savez(buffer := io.BytesIO(), allow_pickle=False, **answer)
            with self._database:
                self._put("batches", key.digest(), buffer.getvalue())
            return answer

        return run_once

    def _get(self, table: str, key: object) -> Any:
        found = self._database.execute(f"SELECT value FROM {table} WHERE key = ?", (key,)).fetchone()
        return found and found[0]

    def _put(self, table: str, key: object, value: object) -> None:
        self._database.execute(f"INSERT OR REPLACE INTO {table} VALUES (?, ?)", (key, value))


@contextlib.contextmanager
def opened(output: Path, afresh: bool) -> Iterator[Journal]:
    path = path_for(output)
    try:
        with staging.lock(output, timeout=0):
            output.parent.mkdir(parents=True, exist_ok=True)
            if afresh:
                for file in (path, path.with_name(f"{path.name}-journal")):
                    file.unlink(missing_ok=True)
            with contextlib.closing(sqlite3.connect(path)) as database:
                journal = Journal(database)
                if (journal.fact("format") or FORMAT) > FORMAT:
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
