"""Which records to keep, by their perplexity. The perplexities are sorted on disk, so they take little memory."""

import math
import sqlite3
from dataclasses import dataclass
from numbers import Real

from onnxloss.errors import OnnxLossError

Rank = tuple[float, int]  # a perplexity and its record's number, so that of equals the earlier comes first

NO_CUT: Rank = (math.inf, 2**63)
_NOTHING: Rank = (-math.inf, 0)


@dataclass(frozen=True)
class Filter:
    """Each field is a flag. Finished runs store them by name."""

    min_perplexity: float | None = None
    max_perplexity: float | None = None
    keep_fraction: float | None = None

    def __post_init__(self) -> None:
        if not self.lowest <= self.highest:  # NaN fails this too
            raise OnnxLossError("No perplexity lies between --min-perplexity and --max-perplexity.")
        fraction = self.keep_fraction
        if fraction is not None and not (isinstance(fraction, Real) and 0 < float(fraction) <= 1):
            raise OnnxLossError(f"--keep-fraction must be above 0 and at most 1, such as 0.3, and not {fraction!r}.")

    @property
    def is_active(self) -> bool:
        return self != Filter()

    @property
    def lowest(self) -> float:
        return self.min_perplexity or 0

    @property
    def highest(self) -> float:
        return math.inf if self.max_perplexity is None else self.max_perplexity

    def keeps(self, perplexity: float | None, number: int, cut: Rank = NO_CUT) -> bool:
        """`cut` is the last rank that `keep_fraction` admits. Any filter drops a record that has no perplexity."""
        if perplexity is None:
            return not self.is_active
        return self.lowest <= perplexity <= self.highest and (perplexity, number) <= cut


class Ranking:
    """Every record's perplexity, in a temporary database. Close it after use."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("")
        self._database.execute("CREATE TABLE ranks (number INTEGER PRIMARY KEY, perplexity REAL)")
        self._count = 0

    def add(self, number: int, perplexity: float) -> None:
        self._run("INSERT INTO ranks VALUES (?, ?)", number, perplexity)
        self._count += 1

    def quantile(self, share: float) -> float:
        """Between two perplexities it is linear, as in NumPy, pandas and R."""
        below, weight = divmod(share * (self._count - 1), 1)
        low, *rest = (value for value, _ in self._in_order(Filter(), offset=int(below), count=2))
        return low if not weight or low == rest[0] else low + weight * (rest[0] - low)

    def cut(self, bounds: Filter, count: int) -> Rank:
        """The rank of the last of the `count` lowest perplexities within the bounds. There must be so many."""
        return self._in_order(bounds, offset=count - 1, count=1)[0] if count else _NOTHING

    def close(self) -> None:
        self._database.close()

    def _in_order(self, bounds: Filter, offset: int, count: int) -> list[Rank]:
        self._run("CREATE INDEX IF NOT EXISTS in_order ON ranks (perplexity)")
        query = "SELECT perplexity, number FROM ranks WHERE perplexity BETWEEN ? AND ? ORDER BY 1, 2 LIMIT ? OFFSET ?"
        return self._run(query, bounds.lowest, bounds.highest, count, offset)

    def _run(self, statement: str, *values: float) -> list[Rank]:
        try:
            return self._database.execute(statement, values).fetchall()
        except sqlite3.OperationalError as error:
            raise OnnxLossError(
                f"Cannot sort the perplexities in the temporary folder: {error}. Free some space there, or set TMPDIR."
            ) from error
