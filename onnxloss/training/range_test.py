"""Raise the learning rate step by step, and suggest a tenth of the rate with the lowest loss."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from onnxloss import progress
from onnxloss.errors import OnnxLossError
from onnxloss.store import staging
from onnxloss.training.data import Steps
from onnxloss.training.trainer import Trainer

STEPS = 30
_LOWEST, _HIGHEST = 1e-7, 1.0
_DIVERGED = 2.0  # times the first loss


@dataclass(frozen=True)
class RangeTest:
    suggested_lr: float
    rates: list[float]
    losses: list[float]
    plot: str | None


def run(trainer: Trainer, source: Steps, steps: int, plot: Path | None, show: bool) -> RangeTest:
    """Each loss is of the same first batch, which is not trained on, so the curve is free of batch noise."""
    probe = source.take()
    start = trainer.evaluate(probe) if probe else math.nan
    rates, losses = [], []
    with progress.bar("Trying rates", steps, show) as advance:
        for rate in np.geomspace(_LOWEST, _HIGHEST, steps).tolist():
            if not (batches := source.take()):
                break
            trainer.backward(batches)
            trainer.step(rate)
            if not math.isfinite(loss := trainer.evaluate(probe)):
                break
            rates.append(rate)
            losses.append(loss)
            advance(1)
            if loss > _DIVERGED * start:
                break
    if len(losses) < 3:
        raise OnnxLossError("The range test ended within three steps. Give more batches, or more --steps.")
    suggested = rates[int(np.argmin(losses))] / 10
    if plot is not None:
        _draw(rates, losses, suggested, plot)
    return RangeTest(suggested, rates, losses, str(plot) if plot else None)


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
