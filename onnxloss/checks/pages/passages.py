"""What a page will show of one model's losses, kept as they go by. Its size is bounded, however long the corpus."""

import heapq
import math
from dataclasses import dataclass, field

import numpy as np

from onnxloss.checks.compare.side_by_side import PairedTargets
from onnxloss.scoring.request import Request

SHOWN_TOKENS = 20_000
KL_BIN_EDGES = np.logspace(-8, 2, 41)
_PASSAGE_TOKENS = 32
_LEAD_IN_TOKENS = 8  # shown in grey before a passage
_WORST_PASSAGES = 8
_POSITION_BINS = 64
_HIGHEST_CHARTED_LOSS = 100


@dataclass(order=True)
class Passage:
    """Consecutive targets. Passages sort by how bad they are."""

    badness: float
    first_token: int  # how many targets of the corpus come before it
    ids: np.ndarray = field(compare=False)  # some unscored ids that lead in, then the targets
    figures: np.ndarray = field(compare=False)  # [targets, 1]: the loss; or [targets, 3]: it, the other's, and KL


class Passages:
    """Call `add`, or `add_pair`, for every request in order."""

    def __init__(self) -> None:
        self.token_count = 0
        self.beginning: list[Passage] = []  # the first SHOWN_TOKENS
        self.kl_counts = np.zeros(len(KL_BIN_EDGES) - 1, np.int64)
        self._shown_up_to = 0  # among the tokens of the last request's text
        self._worst: list[Passage] = []  # a heap, with the least bad on top
        self._count_by_position = np.zeros(0)
        self._loss_sums_by_position = np.zeros((0, 2))  # for the model, and for the other if there is one

    def add(self, request: Request, losses: np.ndarray) -> None:
        for run, own in request.runs():
            self._add(run, losses[own, None])

    def add_pair(self, request: Request, paired: PairedTargets) -> None:
        for run, own in request.runs():
            self._add(run, np.stack([paired.base_loss, paired.other_loss, paired.kl], axis=1)[own])
        within_chart = np.clip(paired.kl.astype(np.float64), KL_BIN_EDGES[0], KL_BIN_EDGES[-1])
        self.kl_counts += np.histogram(within_chart, KL_BIN_EDGES)[0]

    @property
    def worst(self) -> list[Passage]:
        """The worst first."""
        return sorted(self._worst, reverse=True)

    def mean_loss_by_position(self, side: int = 0) -> np.ndarray:
        """[2, bins]: the first position of each bin that has a target, and the mean loss there. Side 1 is the other."""
        position_count = len(self._count_by_position)
        bin_starts = np.arange(0, position_count, math.ceil(position_count / _POSITION_BINS))
        counts = np.add.reduceat(self._count_by_position, bin_starts)
        sums = np.add.reduceat(self._loss_sums_by_position[:, side], bin_starts)
        used = counts > 0
        return np.stack([bin_starts[used], np.minimum(sums[used] / counts[used], _HIGHEST_CHARTED_LOSS)])

    def _add(self, request: Request, figures: np.ndarray) -> None:
        ids = np.concatenate([request.lead_in, request.targets])
        first_target = len(request.lead_in)
        # A longer lead-in is left out, and so is one token that the window before has shown as its last target.
        shows_lead_in = first_target == 1 and not 0 < request.start < self._shown_up_to
        self._shown_up_to = request.target_range[1]
        self._keep_beginning(ids, first_target, figures, shows_lead_in)
        self._keep_worst(ids, first_target, figures)
        self._sum_by_position(request.positions + 1, losses=figures[:, :2])
        self.token_count += len(figures)

    def _keep_beginning(self, ids: np.ndarray, first_target: int, figures: np.ndarray, shows_lead_in: bool) -> None:
        room = SHOWN_TOKENS - self.token_count
        if room > 0:
            start = 0 if shows_lead_in else first_target
            shown_ids = ids[start : first_target + room].copy()
            self.beginning.append(Passage(0, self.token_count, shown_ids, figures[:room]))

    def _keep_worst(self, ids: np.ndarray, first_target: int, figures: np.ndarray) -> None:
        """Passages are ranked by the mean of their last figure: the loss, or in a comparison the KL divergence."""
        for offset in range(0, len(figures), _PASSAGE_TOKENS):
            own_figures = figures[offset : offset + _PASSAGE_TOKENS].copy()
            start = first_target + offset
            own_ids = ids[max(start - _LEAD_IN_TOKENS, 0) : start + _PASSAGE_TOKENS].copy()
            length = max(len(own_figures), _PASSAGE_TOKENS / 4)  # so that one stray token does not make a passage
            badness = float(own_figures[:, -1].sum() / length)
            heapq.heappush(self._worst, Passage(badness, self.token_count + offset, own_ids, own_figures))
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
