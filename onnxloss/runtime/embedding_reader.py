"""Read a batch's embeddings from the weights file. graph/lowering/embeddings.py says why they stay there."""

import threading
import weakref
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from onnxloss.graph.contract import EMBEDDING_INDEX, EmbeddingTable
from onnxloss.store.manifest import damaged


class EmbeddingReader:
    def __init__(self, path: Path, tables: Sequence[EmbeddingTable]) -> None:
        self._path, self._tables = path, tables
        self._lock = threading.Lock()
        # Held open, so that exporting over the folder cannot change the file under a running model.
        self._file = path.open("rb", buffering=0)
        weakref.finalize(self, self._file.close)

    def body_inputs(self, input_ids: np.ndarray) -> dict[str, np.ndarray]:
        distinct_ids = np.unique(input_ids)
        index = np.zeros(distinct_ids[-1] + 1, np.int64)
        index[distinct_ids] = np.arange(len(distinct_ids))
        embeddings = {table.input_name: self._read(table, distinct_ids) for table in self._tables}
        return {EMBEDDING_INDEX: index, **embeddings}

    def _read(self, table: EmbeddingTable, ids: np.ndarray) -> np.ndarray:
        is_bf16 = table.dtype == "bfloat16"  # which NumPy lacks. It is the upper half of a float32.
        embeddings = np.empty((len(ids), table.width), np.uint16 if is_bf16 else table.dtype)
        with self._lock:
            for embedding, token_id in zip(embeddings, ids.tolist(), strict=True):
                self._file.seek(table.offset + token_id * embedding.nbytes)
                if self._file.readinto(embedding.data) != embedding.nbytes:
                    raise damaged(self._path, "it was cut short while in use")
        return (embeddings.astype(np.uint32) << 16).view(np.float32) if is_bf16 else embeddings
