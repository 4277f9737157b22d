"""Run batches through a folder's tuned graph."""

import threading
import weakref
from pathlib import Path

import numpy as np

from onnxloss.errors import OnnxLossError
from onnxloss.graph.names import SLOTS, Span, Table, Want
from onnxloss.runtime import installation, lowered
from onnxloss.runtime.batch import Batch, blocks, take
from onnxloss.runtime.session import Graph, RunOptions, Session
from onnxloss.store.manifest import MANIFEST, WEIGHTS, Manifest, damaged, read

_IDENTITY = ("source", "options", "model", "capabilities")


class Runner:
    """Safe to share between threads. Each `Want` has its own session, opened when first needed."""

    def __init__(self, folder: Path, manifest: Manifest, options: RunOptions, lowering: str | None = None):
        """`lowering` picks another provider's graph, which lets a CPU test the CUDA one."""
        self.folder, self.manifest, self.options = folder, manifest, options
        self.lowering = lowering or ("portable" if installation.is_old() else options.kind)
        self._sessions: dict[Want, Session] = {}
        self._lock = threading.Lock()
        # Refuses a damaged folder at once. Not kept: its offsets hold only for the weights that are there now.
        self._lower(Want.LOSS)

    def ensure_current(self) -> None:
        """Parts of the folder are read when first needed, and must be of the model that was loaded."""
        if not (self.folder / MANIFEST).exists():  # it is still being written
            return
        now = read(self.folder)
        if any(getattr(now, part) != getattr(self.manifest, part) for part in _IDENTITY):
            raise OnnxLossError(f"{self.folder} holds another model than when it was loaded. Load it again.")

    def _lower(self, want: Want) -> Graph:
        return lowered.runner_graph(self.folder, self.manifest, self.lowering, want)

    def session(self, want: Want) -> Session:
        with self._lock:
            if want not in self._sessions:
                self.ensure_current()
                self._sessions[want] = Session(self._lower(want), self.options)
                if SLOTS in self._sessions[want].inputs and len(self._sessions) == 1:
                    # Held open, so that exporting over the folder cannot change it under the session.
                    self._weights = (self.folder / WEIGHTS).open("rb", buffering=0)
                    weakref.finalize(self, self._weights.close)
            return self._sessions[want]

    def run(self, batch: Batch, want: Want) -> dict[str, np.ndarray]:
        """One value for each of the batch's pairs, under the names in `want`."""
        session = self.session(want)
        feeds: dict[str, object] = {**vars(batch), "input_ids": batch.ids, "position_ids": batch.positions}
        for span in {Span.from_input_name(name) for name in session.inputs if name.startswith("span/")}:
            feeds.update({span.input_name(part): value for part, value in blocks(batch, span).items()})
        if SLOTS in session.inputs:
            feeds.update(self._embeddings(np.unique(batch.ids), session))
        results = session.run(feeds)
        if want is Want.LOG_PROBS:
            results["log_probs"] = take(results["log_probs"], batch.pairs[:, 0])
        return results

    def _embeddings(self, ids: np.ndarray, session: Session) -> dict[str, np.ndarray]:
        feeds = {SLOTS: np.zeros(ids[-1] + 1, np.int64)}
        feeds[SLOTS][ids] = np.arange(len(ids))
        for table in (Table.from_input_name(name) for name in session.inputs if name.startswith("table/")):
            feeds[table.input_name] = rows = np.empty((len(ids), table.width), table.dtype)
            with self._lock:
                for row, index in zip(rows, ids.tolist(), strict=True):
                    self._weights.seek(table.offset + index * row.nbytes)
                    if self._weights.readinto(row.data) != row.nbytes:
                        raise damaged(self.folder / WEIGHTS, "it was cut short while in use")
        return feeds
