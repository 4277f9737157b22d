"""The training loop."""

import itertools
import math
import time
from dataclasses import dataclass, field
from typing import Any

from onnxloss import progress
from onnxloss.errors import OnnxLossError, check_choice, check_count
from onnxloss.training.artifacts import CHECKPOINT
from onnxloss.training.data import Steps
from onnxloss.training.trainer import Trainer, schedule

_SECONDS_BETWEEN_SAVES = 30
_SAVING_SHARE = 0.1  # of the time, at most


@dataclass(frozen=True)
class Settings:
    steps: int | None = None
    lr: float = 5e-5
    batch_size: int = 2
    block: int | None = None
    accumulate: int = 1
    warmup: int | None = None
    schedule: str = "linear"
    weight_decay: float = 0.0
    clip: float = 1.0
    trainable: Any = None
    held_out: float = 0.05
    save_every: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        for name, least in {
            "steps": 1,
            "batch_size": 1,
            "block": 2,
            "accumulate": 1,
            "warmup": 0,
            "save_every": 1,
            "seed": 0,
        }.items():
            check_count(name, getattr(self, name), least)
        check_choice("schedule", self.schedule, ("linear", "constant"))
        for name, limit in {"lr": math.inf, "weight_decay": math.inf, "clip": math.inf, "held_out": 1}.items():
            if not 0 <= getattr(self, name) < limit:
                raise OnnxLossError(f"{name} must be at least 0 and below {limit}, not {getattr(self, name)}.")


@dataclass
class Progress:
    """Saved with each checkpoint."""

    losses: list[float] = field(default_factory=list)
    digest: str = ""  # of the batches that gave them
    held_out_before: float | None = None


def run(trainer: Trainer, source: Steps, settings: Settings, done: Progress, show: bool) -> None:
    """Train from where `done` stands to the end, adding to it."""
    steps = settings.steps
    warmup = math.ceil(0.05 * (steps or 0)) if settings.warmup is None else settings.warmup
    rate = schedule(settings.lr, steps, warmup, settings.schedule == "linear")
    start = len(done.losses)
    for _ in range(start):
        source.take()
    if start and source.digest != done.digest:
        raise OnnxLossError(f"The data changed since {trainer.checkpoint}. Remove its folder to start again.")
    due = time.monotonic() + _SECONDS_BETWEEN_SAVES / 6
    last: list[Any] = []
    with progress.bar("Training steps", steps, show) as advance:
        advance(start)
        for step in itertools.islice(itertools.count(start), None if steps is None else steps - start):
            if not (batches := source.take()):
                break
            loss = _finite(trainer.backward(last := batches), trainer, step + 1)
            # Weights are saved only now, once they have given a finite loss.
            wanted = step % settings.save_every == 0 if settings.save_every else time.monotonic() > due
            if wanted and step > start:
                began = time.monotonic()
                trainer.save(vars(done))
                due = time.monotonic() + max(_SECONDS_BETWEEN_SAVES, (time.monotonic() - began) / _SAVING_SHARE)
            trainer.step(rate(step))
            done.losses.append(loss)
            done.digest = source.digest
            advance(1)
    if not done.losses:
        raise OnnxLossError(f"No batch has a target to learn from ({source.skipped} were skipped). Check the labels.")
    if last:
        _finite(trainer.evaluate(last), trainer, len(done.losses))
        trainer.save(vars(done))


def _finite(loss: float, trainer: Trainer, step: int) -> float:
    if not math.isfinite(loss):
        kept = trainer.checkpoint if trainer.checkpoint.exists() else trainer.checkpoint.with_name(CHECKPOINT)
        raise OnnxLossError(
            f"The loss is not finite ({loss}) at step {step}, so training stopped. The last good checkpoint is "
            f"{kept}. Remove its folder, and lower --lr."
        )
    return loss
