"""What the head has answered about the tokens of one node of the prefix tree."""

import numpy as np

from onnxloss.runtime.runner import TargetValues

_IDS = 2**32  # a target's *code* is its position in the node times this, plus its id
_MOST_QUESTIONS = 4
_SPARE_TARGETS = 64  # a position has one target for each text that parts from the others there
_WIDEST_KEPT = 2**14  # bytes for a target; every log-probability takes far more


def codes_of(positions: np.ndarray, target_ids: np.ndarray) -> np.ndarray:
    return positions.astype(np.int64) * _IDS + target_ids


def positions_and_ids(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.divmod(codes, _IDS)


def as_table(codes: np.ndarray, values: TargetValues) -> np.ndarray:
    """A record for each target."""
    columns = {"code": codes, **values}
    table = np.empty(len(codes), [(name, own.dtype, own.shape[1:]) for name, own in columns.items()])
    for name, own in columns.items():
        table[name] = own
    return table


class KnownValues:
    """A table for each `Question.key`, sorted by code."""

    def __init__(self) -> None:
        self._tables: dict[object, np.ndarray | None] = {}

    @property
    def bytes(self) -> int:
        return sum(table.nbytes for table in self._tables.values() if table is not None)

    def is_asked(self, key: object) -> bool:
        return key in self._tables

    def ask(self, key: object) -> None:
        """Note that a step will answer this question."""
        self._tables.setdefault(key, None)

    def lacking(self, key: object, codes: np.ndarray) -> np.ndarray:
        table = self._tables.get(key)
        if table is None:
            return codes
        return codes[table["code"].take(np.searchsorted(table["code"], codes), mode="clip") != codes]

    def add(self, key: object, new: np.ndarray) -> None:
        old = self._tables.pop(key, None)
        table = new if old is None else np.concatenate([old, new])
        self._tables[key] = table[np.argsort(table["code"])]

    def get(self, key: object, codes: np.ndarray) -> np.ndarray:
        table = self._tables[key]
        assert table is not None
        return table[np.searchsorted(table["code"], codes)]

    def prune(self, token_count: int) -> None:
        """Every text passes through the first nodes, so those are never dropped, and must not grow for ever."""
        self._tables = {
            key: table
            for key, table in list(self._tables.items())[-_MOST_QUESTIONS:]
            if table is not None and len(table) <= 2 * token_count + _SPARE_TARGETS and table.itemsize <= _WIDEST_KEPT
        }

    def split(self, length: int) -> tuple["KnownValues", "KnownValues"]:
        """Those of the first `length` positions, and those of the rest."""
        first, rest = KnownValues(), KnownValues()
        for key, table in self._tables.items():
            if table is None:
                first.ask(key)
                rest.ask(key)
                continue
            is_first = table["code"] < length * _IDS
            later = table[~is_first]
            later["code"] -= length * _IDS
            for half, own in ((first, table[is_first]), (rest, later)):
                if len(own):
                    half.add(key, own)
        return first, rest
