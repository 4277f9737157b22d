"""Which records to keep, by their perplexity or another figure. Those are sorted on disk, to take little memory."""

import math
import sqlite3
from collections.abc import Sequence
from typing import Any

from onnxloss import notices
from onnxloss.corpus.figures import Figures, notices_in
from onnxloss.errors import OnnxLossError
from onnxloss.options.scoring import PROBABILITY_PREFIX, TOTALS, FilterOptions
from onnxloss.scoring.perplexity.totals import exp
from onnxloss.scoring.text.row_notices import BLANK_SOURCE, CUT_CONTEXT, RowNotice, charge

# Whether a record's figure is in doubt, that figure, and the record's number. So of equals the earlier comes first.
# With --keep-highest the figure is negated.
Standing = tuple[bool, float, int]

NO_CUT: Standing = (True, math.inf, 2**63)
_NOTHING: Standing = (False, -math.inf, -1)


class Filter(FilterOptions):
    def keeps(self, figures: Figures, number: int, cut: Standing = NO_CUT) -> bool:
        """`cut` is the last standing that `keep_fraction` admits."""
        if not self.is_filtering:
            return True
        standing = self.standing(figures, number)
        return standing is not None and standing <= cut

    def standing(self, figures: Figures, number: int) -> Standing | None:
        """None for a record that is not known to lie within the bounds.

        Without its whole context, a record's figure is not the one that was asked for.
        """
        if self.ranked_field.startswith(PROBABILITY_PREFIX) and (by_class := figures["probabilities"]):
            figures = figures | {self.ranked_field: by_class[self.ranked_field.removeprefix(PROBABILITY_PREFIX)]}
        if figures.get("tokens") == 0 or figures.get(self.ranked_field) is None:
            return None
        own = notices_in(figures)
        lacks_context = any(notice.kind in lacking_context() for notice in own)
        is_unknown = self.cannot_bound(own)
        if (lacks_context and self.has_bounds) or (is_unknown and (self.keep_above, self.keep_below) != (None, None)):
            return None
        # A classifier's rows have no perplexity, and no bounds on one, so 0 passes.
        least_perplexity, most_perplexity = _range({"perplexity": 0} | figures, "perplexity", charge(own))
        least, most = _range(figures, self.ranked_field, charge(own))
        is_above = self.lowest <= least_perplexity and (self.keep_above is None or self.keep_above < least)
        is_below = most_perplexity <= self.highest and (self.keep_below is None or most < self.keep_below)
        figure = -least if self.keep_highest else most
        return (lacks_context or is_unknown, figure, number) if is_above and is_below else None

    def cannot_bound(self, own: Sequence[RowNotice]) -> bool:
        """Whether the record has unreadable text, and nothing says how far that moves the figure that it is kept by."""
        return charge(own) > 0 and self.ranked_field not in (*TOTALS, "bits_per_byte")


def _range(figures: Figures, name: str, charged: float) -> tuple[float, float]:
    """Unreadable text puts the true figure between the one that was measured and the one that is charged for it."""
    if not charged:
        return figures[name], figures[name]
    nll, tokens = figures["nll"] + charged, figures["tokens"]
    with_charge = {"nll": nll, "loss": nll / tokens, "perplexity": exp(nll / tokens)}
    return figures[name], (figures | with_charge)[name]


def lacking_context() -> set[str]:
    """The kinds of notice that a filter holds against a record."""
    return set() if CUT_CONTEXT in notices.allowed() else {CUT_CONTEXT, BLANK_SOURCE}


class Standings:
    """Every record's perplexity and standing, in a temporary database. Close it after use."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("")
        self._run("CREATE TABLE standings (perplexity REAL, in_doubt INTEGER, figure REAL, number INTEGER)")
        self._count = 0

    def add(self, perplexity: float | None, standing: Standing | None) -> None:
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
        standing = "in_doubt, figure, number"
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
                f"Cannot sort the rows in the temporary folder: {error}. Free some space there, or set TMPDIR."
            ) from error
