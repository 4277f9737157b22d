"""One self-contained HTML page, with no script. Its size is bounded, however long the corpus.

`Page` keeps what the page will show as the losses go by, and page.html.jinja lays that out.
"""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from onnxloss.checks.side_by_side import PairedTargets
from onnxloss.scoring.request import Request
from onnxloss.scoring.tokenizer import Tokenizer
from onnxloss.store import staging

SHOWN_TOKENS = 20_000
SHADE_COUNT = 8
_DARKEST_LOSS = 12.0  # nats
_PASSAGE_TOKENS = 32
_LEAD_IN_TOKENS = 8  # shown in grey before a passage
_WORST_PASSAGES = 8
_POSITION_BINS = 64
_HIGHEST_CHARTED_LOSS = 100
_KL_BIN_EDGES = np.logspace(-8, 2, 41)
_SIGNATURE = '<meta name="generator" content="onnxloss">'  # the template's second line


def shade(loss: float) -> int:
    """From 0 for a sure token to SHADE_COUNT - 1 for a very surprising one."""
    return int(min(loss / _DARKEST_LOSS, 1) * (SHADE_COUNT - 1) + 0.5)


def refuse_overwrite(path: Path | None) -> None:
    if path is not None:
        staging.refuse_overwrite(path, _SIGNATURE, "an onnxloss page")


@dataclass(order=True)
class _Passage:
    """Consecutive targets. Passages sort by how bad they are."""

    badness: float
    first_token: int  # how many targets of the corpus come before it
    ids: np.ndarray = field(compare=False)  # some unscored ids that lead in, then the targets
    figures: np.ndarray = field(compare=False)  # [targets, 1]: the loss; or [targets, 3]: it, the other's, and KL


@dataclass(frozen=True)
class _ShownToken:
    spelling: str
    shade: int
    hint: str


@dataclass(frozen=True)
class _ShownPassage:
    first_token: int
    mean: float  # of the figure that passages are ranked by
    lead_in: str | None  # None where there is none; the first bytes of a character give ""
    tokens: list[_ShownToken]


class Page:
    """Call `add`, or `add_pair`, for every request in order. Then call `write`."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._token_count = 0
        self._shown_up_to = 0  # among the tokens of the last request's text
        self._beginning: list[_Passage] = []  # the first SHOWN_TOKENS
        self._worst: list[_Passage] = []  # a heap, with the least bad on top
        self._count_by_position = np.zeros(0)
        self._loss_sums_by_position = np.zeros((0, 2))  # for the model, and for the other if there is one
        self._kl_counts = np.zeros(len(_KL_BIN_EDGES) - 1, np.int64)

    def add(self, request: Request, losses: np.ndarray) -> None:
        self._add(request, losses[:, None])

    def add_pair(self, request: Request, paired: PairedTargets) -> None:
        self._add(request, np.stack([paired.base_loss, paired.other_loss, paired.kl], axis=1))
        within_chart = np.clip(paired.kl.astype(np.float64), _KL_BIN_EDGES[0], _KL_BIN_EDGES[-1])
        self._kl_counts += np.histogram(within_chart, _KL_BIN_EDGES)[0]

    def write(self, path: Path, title: str, table: Sequence[Sequence[str]], notes: Sequence[str] = ()) -> None:
        import jinja2

        from onnxloss.checks import charts

        is_comparison = bool(self._kl_counts.any())
        environment = jinja2.Environment(
            loader=jinja2.PackageLoader("onnxloss.checks", ""),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            keep_trailing_newline=True,
        )
        html = environment.get_template("page.html.jinja").render(
            title=title,
            table=table,
            notes=notes,
            shade_count=SHADE_COUNT,
            token_count=self._token_count,
            shown_count=min(self._token_count, SHOWN_TOKENS),
            is_comparison=is_comparison,
            position_chart=charts.lines(*self._mean_loss_by_position(is_comparison), "tokens of context"),
            kl_chart=charts.histogram(self._kl_counts, _KL_BIN_EDGES, "KL, nats") if is_comparison else None,
            worst=[self._show(passage) for passage in sorted(self._worst, reverse=True)],
            beginning=[self._show(passage) for passage in self._beginning],
        )
        staging.write_text(path, html)

    def _add(self, request: Request, figures: np.ndarray) -> None:
        ids = np.concatenate([request.lead_in, request.targets])
        first_target = len(request.lead_in)
        # A longer lead-in is left out, and so is one token that the window before has shown as its last target.
        shows_lead_in = first_target == 1 and not 0 < request.start < self._shown_up_to
        self._shown_up_to = request.target_range[1]
        self._keep_beginning(ids, first_target, figures, shows_lead_in)
        self._keep_worst(ids, first_target, figures)
        self._sum_by_position(request.positions + 1, losses=figures[:, :2])
        self._token_count += len(figures)

    def _keep_beginning(self, ids: np.ndarray, first_target: int, figures: np.ndarray, shows_lead_in: bool) -> None:
        room = SHOWN_TOKENS - self._token_count
        if room > 0:
            start = 0 if shows_lead_in else first_target
            shown_ids = ids[start : first_target + room].copy()
            self._beginning.append(_Passage(0, self._token_count, shown_ids, figures[:room]))

    def _keep_worst(self, ids: np.ndarray, first_target: int, figures: np.ndarray) -> None:
        """Passages are ranked by the mean of their last figure: the loss, or in a comparison the KL divergence."""
        for offset in range(0, len(figures), _PASSAGE_TOKENS):
            own_figures = figures[offset : offset + _PASSAGE_TOKENS].copy()
            start = first_target + offset
            own_ids = ids[max(start - _LEAD_IN_TOKENS, 0) : start + _PASSAGE_TOKENS].copy()
            length = max(len(own_figures), _PASSAGE_TOKENS / 4)  # so that one stray token does not make a passage
            badness = float(own_figures[:, -1].sum() / length)
            heapq.heappush(self._worst, _Passage(badness, self._token_count + offset, own_ids, own_figures))
            if len(self._worst) > _WORST_PASSAGES:
                heapq.heappop(self._worst)

    def _sum_by_position(self, positions: np.ndarray, losses: np.ndarray) -> None:
        """`positions` [targets] counts the tokens before each target, and `losses` is [targets, models]."""
        missing = positions[-1] + 1 - len(self._count_by_position)
        if missing > 0:
            self._count_by_position = np.pad(self._count_by_position, (0, missing))
            self._loss_sums_by_position = np.pad(self._loss_sums_by_position, ((0, missing), (0, 0)))
        self._count_by_position[positions] += 1
        self._loss_sums_by_position[positions, : losses.shape[1]] += losses

    def _mean_loss_by_position(self, is_comparison: bool) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """The first position of each bin that has a target, and each model's mean loss there."""
        position_count = len(self._count_by_position)
        bin_starts = np.arange(0, position_count, math.ceil(position_count / _POSITION_BINS))
        counts = np.add.reduceat(self._count_by_position, bin_starts)
        sums = np.add.reduceat(self._loss_sums_by_position, bin_starts)
        used = counts > 0
        means = np.minimum(sums[used] / counts[used, None], _HIGHEST_CHARTED_LOSS)
        series = {"base": means[:, 0], "other": means[:, 1]} if is_comparison else {"loss": means[:, 0]}
        return bin_starts[used], series

    def _show(self, passage: _Passage) -> _ShownPassage:
        spellings = self._tokenizer.spellings(passage.ids)
        first_target = len(spellings) - len(passage.figures)
        tokens = []
        for spelling, (loss, *compared) in zip(spellings[first_target:], passage.figures.tolist(), strict=True):
            hint = f"loss {loss:.2f}, p {math.exp(-loss):.2g}"
            if compared:
                other_loss, kl = compared
                hint += f"; other {other_loss:.2f}; KL {kl:.2g}"
            tokens.append(_ShownToken(spelling, shade(loss), hint))
        mean = float(passage.figures[:, -1].mean())
        lead_in = "".join(spellings[:first_target]) if first_target else None
        return _ShownPassage(passage.first_token, mean, lead_in, tokens)
