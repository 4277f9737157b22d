"""Which records to keep, by their perplexity. The perplexities are sorted on disk, so they take little memory."""

import math
import sqlite3
from typing import Any

from onnxloss import notices
from onnxloss.corpus.figures import Figures, notices_in
from onnxloss.errors import OnnxLossError
from onnxloss.options.scoring import FilterOptions
from onnxloss.scoring.perplexity.totals import exp
from onnxloss.scoring.text.row_notices import BLANK_SOURCE, CUT_CONTEXT, charge

# Whether a record lacks its context, its perplexity with its unreadable text charged for, and its number. So of equals
# the earlier comes first.
Standing = tuple[bool, float, int]

NO_CUT: Standing = (True, math.inf, 2**63)
_NOTHING: Standing = (False, -math.inf, 0)


class Filter(FilterOptions):
    def keeps(self, figures: Figures, number: int, cut: Standing = NO_CUT) -> bool:
        """`cut` is the last standing that `keep_fraction` admits."""
        if not self.is_filtering:
            return True
        standing = self.standing(figures, number)
        return standing is not None and standing <= cut

    def standing(self, figures: Figures, number: int) -> Standing | None:
        """None for a record that is not known to lie within the bounds.

        Unreadable text puts the true perplexity between the one that was measured and the one that is charged for it.
        Without its whole context, a record's perplexity is not the one that was asked for.
        """
        if figures.get("perplexity") is None:
            return None
        own = notices_in(figures)
        lacks_context = any(notice.kind in lacking_context() for notice in own)
        if lacks_context and (self.min_perplexity, self.max_perplexity) != (None, None):
            return None
        charged = exp((figures["nll"] + charge(own)) / figures["tokens"])
        is_within = self.lowest <= figures["perplexity"] and charged <= self.highest
        return (lacks_context, charged, number) if is_within else None


def lacking_context() -> set[str]:
    """The kinds of notice that a filter holds against a record."""
    return set() if CUT_CONTEXT in notices.allowed() else {CUT_CONTEXT, BLANK_SOURCE}


class Standings:
    """Every record's perplexity and standing, in a temporary database. Close it after use."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("")
        self._run("CREATE TABLE standings (perplexity REAL, lacks_context INTEGER, charged REAL, number INTEGER)")
        self._count = 0

    def add(self, perplexity: float, standing: Standing | None) -> None:
        self._run("INSERT INTO standings VALUES (?, ?, ?, ?)", perplexity, *(standing or (None, None, None)))
        self._count += 1

    def quantile(self, share: float) -> float:
        """Between two perplexities it is linear, as in NumPy, pandas and R."""
        below, weight = divmod(share * (self._count - 1), 1)
        self._run("CREATE INDEX IF NOT EXISTS in_order ON standings (perplexity)")
        found = self._run("SELECT perplexity FROM standings ORDER BY 1 LIMIT 2 OFFSET ?", int(below))
        low, high = found[0][0], found[-1][0]
        return low if not weight or low == high else low + weight * (high - low)

    def cut(self, count: int) -> tuple[Standing, float | None]:
        """The last of the `count` first standings, and the highest perplexity among them. There must be so many."""
        if not count:
            return _NOTHING, None
        standing = "lacks_context, charged, number"
        (last,) = self._run(
            f"SELECT {standing} FROM standings WHERE number NOT NULL ORDER BY 1, 2, 3 LIMIT 1 OFFSET ?", count - 1
        )
        ((highest,),) = self._run(f"SELECT max(perplexity) FROM standings WHERE ({standing}) <= (?, ?, ?)", *last)
        return last, highest

    def close(self) -> None:
        self._database.close()

    def _run(self, statement: str, *values: float | None) -> list[Any]:
        try:
            return self._database.execute(statement, values).fetchall()
        except sqlite3.OperationalError as error:
            raise OnnxLossError(
                f"Cannot sort the perplexities in the temporary folder: {error}. Free some space there, or set TMPDIR."
            ) from error
