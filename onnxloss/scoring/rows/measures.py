"""Figures of a whole row besides its loss. Each is a small function of what the head gave for the row's targets.

To add one, write its function and list it in `_BY_FIELD`. Its name also goes into `MEASURES` and `Score`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from onnxloss.options.scoring import ScoreOptions
from onnxloss.scoring.perplexity.totals import bits_per_byte
from onnxloss.scoring.text import row_notices, scored_text
from onnxloss.scoring.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from onnxloss.scoring.rows.answered import AnsweredText

_DEFAULT_SHARE = 0.2
_LEAST_VARIANCE = float(np.finfo(np.float32).tiny)  # where a model is so sure that float32 gives 0


@dataclass(frozen=True)
class _Row:
    """One with at least one target."""

    text: "AnsweredText"
    tokenizer: Tokenizer
    share: float

    def __getitem__(self, name: str) -> np.ndarray:
        """An output of the head, in float64 [targets]."""
        return self.text.values[name].astype(np.float64)

    def mean_of_lowest(self, values: np.ndarray) -> float:
        count = max(math.floor(round(len(values) * self.share, 9)), 1)  # 100 * 0.29 is just under 29
        return np.sort(values)[:count].mean()


def _min_k(row: _Row) -> float:
    """Shi et al. (2024)"""
    return row.mean_of_lowest(-row["loss"])


def _min_k_pp(row: _Row) -> float:
    """Zhang et al. (2025): each log-probability in standard deviations from the one that the model expects."""
    deviation = np.sqrt(np.maximum(row["variance"], _LEAST_VARIANCE))
    return row.mean_of_lowest((row["log_prob"] + row["entropy"]) / deviation)


def _fast_detect(row: _Row) -> float:
    """Bao et al. (2024), in the analytic form with one model."""
    return (row["log_prob"] + row["entropy"]).sum() / math.sqrt(max(row["variance"].sum(), _LEAST_VARIANCE))


def _ifd(row: _Row) -> float:
    """Li et al. (2024)"""
    alone = row["loss_alone"].sum()
    return row["loss"].sum() / alone if alone else math.nan


def _bits_per_byte(row: _Row) -> float:
    """As `perplexity` gives it for this row alone."""
    text, is_text = row.text, row.text.is_target
    if text.has_markers:
        is_text = is_text & ~np.isin(text.tokens.ids, row.tokenizer.marker_ids)
    size = scored_text.measure(row.tokenizer, text.text, text.tokens, is_text)
    return bits_per_byte(row["loss"].sum() + row_notices.charge(text.unread.notices), size.bytes)


@dataclass(frozen=True)
class _Measure:
    compute: Callable[[_Row], float]
    needs_moments: bool = False


_BY_FIELD = {
    "min_k": _Measure(_min_k),
    "min_k_pp": _Measure(_min_k_pp, needs_moments=True),
    "fast_detect": _Measure(_fast_detect, needs_moments=True),
    "ifd": _Measure(_ifd),
    "bits_per_byte": _Measure(_bits_per_byte),
}


def need_moments(options: ScoreOptions) -> bool:
    return any(_BY_FIELD[name].needs_moments for name in options.measures)


def of(tokenizer: Tokenizer, text: "AnsweredText", options: ScoreOptions) -> dict[str, float | None]:
    """Those that are asked for. One is None where the row does not define it."""
    if not text.is_target.any():
        return dict.fromkeys(options.measures)
    row = _Row(text, tokenizer, options.min_k_share or _DEFAULT_SHARE)
    figures = {name: float(_BY_FIELD[name].compute(row)) for name in options.measures}
    return {name: None if math.isnan(figure) else figure for name, figure in figures.items()}
