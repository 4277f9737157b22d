"""Raise the learning rate step by step, and suggest a tenth of the rate with the lowest loss."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from onnxloss import notices, progress
from onnxloss.errors import OnnxLossError
from onnxloss.store import staging
from onnxloss.training.trainer import Trainer
from onnxloss.training.training_data import StepBatches

DEFAULT_STEPS = 30
_LOWEST_RATE, _HIGHEST_RATE = 1e-7, 1.0
_DIVERGED = 2.0  # times the first loss
_FEWEST_POINTS = 3


@dataclass(frozen=True)
class RangeTest:
    suggested_lr: float
    rates: list[float]
    losses: list[float]  # after a step at each rate
    plot: str | None
    notices: list[notices.Notice]


def run(trainer: Trainer, data: StepBatches, steps: int, plot: Path | None, show_progress: bool) -> RangeTest:
    """Each loss is of the same first batch, which is not trained on, so the curve is free of batch noise."""
    held_back = data.next_step()
    first_loss = trainer.evaluate(held_back) if held_back else math.nan
    rates, losses = [], []
    with progress.bar("Trying rates", steps, show_progress) as advance:
        for rate in np.geomspace(_LOWEST_RATE, _HIGHEST_RATE, steps).tolist():
            batches = data.next_step()
            if not batches:
                break
            trainer.compute_gradients(batches)
            trainer.update_weights(rate)
            loss = trainer.evaluate(held_back)
            if not math.isfinite(loss):
                break
            rates.append(rate)
            losses.append(loss)
            advance(1)
            if loss > _DIVERGED * first_loss:
                break
    if len(losses) < _FEWEST_POINTS:
        raise OnnxLossError("The range test ended within three steps. Give more batches, or more --steps.")
    suggested = rates[int(np.argmin(losses))] / 10
    if plot is not None:
        _draw(rates, losses, suggested, plot)
    return RangeTest(suggested, rates, losses, str(plot) if plot else None, notices.so_far())


def _draw(rates: list[float], losses: list[float], suggested: float, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    axes.semilogx(rates, losses, marker=".")
    axes.axvline(suggested, color="tab:orange", label=f"suggested {suggested:.1e}")
    axes.set(xlabel="learning rate", ylabel="loss of a held-back batch")
    axes.legend()
    with staging.staged_file(path) as staged:
        figure.savefig(staged, format="png")
