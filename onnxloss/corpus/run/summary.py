"""The figures of a whole scoring run."""

import math
import time
from dataclasses import dataclass, field
from typing import Any

from onnxloss.corpus.figures import Figures, notices_in
from onnxloss.corpus.run.selection import NO_CUT, Filter, Standing, Standings, lacking_context
from onnxloss.notices import Notice, so_far, tell
from onnxloss.scoring import tasks
from onnxloss.scoring.rows.results import LABEL_COUNTS, LabelCounts
from onnxloss.scoring.text.row_notices import CUT_CONTEXT, RowCounts
from onnxloss.scoring.text.unread import Unread
from onnxloss.store.manifest import CAUSAL

_QUANTILES = (0.0, 0.05, 0.25, 0.5, 0.75, 0.95, 1.0)


@dataclass
class Summary:
    """What `score --json` prints. Its counts are of the input's rows."""

    rows: int = 0
    written: int = 0
    filtered: int = 0  # outside the bounds, or past the share to keep
    null_rows: int = 0  # with nothing to score
    bad_rows: int = 0  # skipped, since they could not be read
    tokens: int = 0
    nll: float = 0.0
    labels: int = 0  # these three are a classifier's
    loss: float | None = None  # the mean over all labels
    accuracy: float | None = None  # the share of the labelled rows, or words, that it has right
    already_done: bool = False
    unknown_tokens: int = 0  # these two are as in `Unread`
    dropped_characters: int = 0
    perplexity_quantiles: dict[str, float] | None = None  # of all rows, kept or not; keys such as "0.25"
    highest_kept_perplexity: float | None = None  # with --keep-fraction
    last_kept: float | None = None  # with that, the figure of --keep-by at which the share was full
    reused_tokens: int = 0  # those of `tokens` whose scores an earlier run had stored
    seconds: float | None = None  # of this run alone, once the model was found
    tokens_per_second: float | None = None  # of the tokens that were not reused; None if there are none
    task: str = CAUSAL  # for "masked", the perplexities are pseudo ones
    kernels: str | None = None  # as on a `Model`; None too if this process scored nothing itself
    notices: list[Notice] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        """With the fields that its task has."""
        lacks = tasks.named(self.task).results.summary_lacks
        return {name: value for name, value in vars(self).items() if name not in lacks}


def count_tokens(figures: Figures) -> int:
    if LABEL_COUNTS in figures:
        return figures[LABEL_COUNTS]["tokens"]
    return sum(figures["choice_tokens"]) if "best" in figures else figures["tokens"]


class Tally:
    """Call `add` for every record in order, then `finish_and_cut`, and at last `close`."""

    def __init__(self, keeping: Filter) -> None:
        self.summary = Summary()
        self.new_tokens = 0  # that this run has scored
        self._keeping = keeping
        self._standings = Standings()
        self._row_counts = RowCounts()
        self._label_counts = LabelCounts()
        self._has_unbounded_rows = False
        self._started = time.perf_counter()

    def add(self, figures: Figures, unread: Unread) -> None:
        summary = self.summary
        summary.unknown_tokens += unread.unknown_tokens
        summary.dropped_characters += unread.dropped_characters
        summary.tokens += count_tokens(figures)
        self._row_counts.add(notices_in(figures))
        self._has_unbounded_rows |= self._keeping.cannot_bound(notices_in(figures))
        if "best" in figures:
            summary.nll += sum(filter(None, figures["choice_nll"]))
            summary.null_rows += figures["best"] is None
        elif LABEL_COUNTS in figures:
            self._label_counts.add(LabelCounts(**figures[LABEL_COUNTS]))
            summary.null_rows += figures["prediction"] is None
            self._standings.add(None, self._keeping.standing(figures, summary.rows))
        elif figures["tokens"]:
            summary.nll += figures["nll"]
            self._standings.add(figures["perplexity"], self._keeping.standing(figures, summary.rows))
        else:
            summary.null_rows += 1
        summary.written += self._keeping.keeps(figures, summary.rows)
        summary.rows += 1

    @property
    def has_notices(self) -> bool:
        """Whether some record so far has any."""
        return bool(self._row_counts.rows)

    def finish_and_cut(self, has_perplexities: bool) -> Standing:
        """Returns the last standing that --keep-fraction admits."""
        summary, cut, counts = self.summary, NO_CUT, self._label_counts
        summary.labels, summary.loss, summary.accuracy = counts.labels, counts.mean_loss, counts.accuracy
        if has_perplexities:
            summary.perplexity_quantiles = {f"{share:g}": self._standings.quantile(share) for share in _QUANTILES}
        if self._keeping.keep_fraction is not None:
            summary.written = min(summary.written, math.floor(self._keeping.keep_fraction * summary.rows + 0.5))
            cut, summary.highest_kept_perplexity = self._standings.cut(summary.written)
            if summary.written:
                summary.last_kept = -cut[1] if self._keeping.keep_highest else cut[1]
        self._row_counts.tell("row")
        if self._keeping.is_filtering:
            summary.filtered = summary.rows - summary.null_rows - summary.written
            if lacking_context() & self._row_counts.rows.keys():
                tell(
                    "filter",
                    "A row that lacks some of its context passes no bound, and ranks after all others. To judge it by "
                    f"its figure, pass --allow {CUT_CONTEXT}.",
                )
            if self._has_unbounded_rows:
                tell(
                    "filter",
                    f"A row with unreadable text has no sure {self._keeping.ranked_field}, so it passes no bound on "
                    "that, and ranks after all others.",
                )
        return cut

    def stop_the_clock(self) -> Summary:
        self.summary.seconds = time.perf_counter() - self._started
        self.summary.reused_tokens = self.summary.tokens - self.new_tokens
        self.summary.tokens_per_second = self.new_tokens / self.summary.seconds or None
        self.summary.notices = so_far()
        return self.summary

    def close(self) -> None:
        self._standings.close()
