"""The training loop."""

import itertools
import math
import time
from dataclasses import dataclass, field

from onnxloss import progress
from onnxloss.errors import OnnxLossError
from onnxloss.options.training import TrainSettings
from onnxloss.scoring.tensors import Tensors
from onnxloss.training.trainer import Trainer
from onnxloss.training.training_data import StepBatches

_SECONDS_TO_FIRST_SAVE = 5
_SECONDS_BETWEEN_SAVES = 30
_MOST_TIME_SPENT_SAVING = 0.1  # as a share


@dataclass
class History:
    """What a run has done so far. Each checkpoint stores it, under these names."""

    losses: list[float] = field(default_factory=list)  # one for each step
    digest: str = ""  # of the batches that gave them
    held_out_before: float | None = None


def run(trainer: Trainer, data: StepBatches, settings: TrainSettings, history: History, show_progress: bool) -> None:
    """Train from where `history` stands to the end, adding to it."""
    first_step = len(history.losses)
    _skip_trained_batches(data, history, trainer)
    saver = _Saver(trainer, settings.save_every)
    last_batches: list[Tensors] = []
    with progress.bar("Training steps", settings.steps, show_progress) as advance:
        advance(first_step)
        for step in itertools.count(first_step) if settings.steps is None else range(first_step, settings.steps):
            batches = data.next_step()
            if not batches:
                break
            loss = trainer.compute_gradients(batches)
            _stop_unless_finite(loss, trainer, step + 1)
            # The weights of the step before are saved only now, once they have given a finite loss.
            if step > first_step:
                saver.save_if_due(step, history)
            trainer.update_weights(settings.learning_rate(step))
            history.losses.append(loss)
            history.digest = data.digest
            last_batches = batches
            advance(1)
    if not history.losses:
        raise OnnxLossError(
            f"No batch has a target to learn from ({data.skipped_count} were skipped). Check the labels."
        )
    if last_batches:
        _stop_unless_finite(trainer.evaluate(last_batches), trainer, len(history.losses))
        trainer.save(vars(history))


class _Saver:
    """Saves every so many steps, or else by the clock."""

    def __init__(self, trainer: Trainer, every_steps: int | None) -> None:
        self._trainer, self._every_steps = trainer, every_steps
        self._due_at = time.monotonic() + _SECONDS_TO_FIRST_SAVE

    def save_if_due(self, step: int, history: History) -> None:
        is_due = step % self._every_steps == 0 if self._every_steps else time.monotonic() > self._due_at
        if not is_due:
            return
        started = time.monotonic()
        self._trainer.save(vars(history))
        finished = time.monotonic()
        self._due_at = finished + max(_SECONDS_BETWEEN_SAVES, (finished - started) / _MOST_TIME_SPENT_SAVING)


def _skip_trained_batches(data: StepBatches, history: History, trainer: Trainer) -> None:
    for _ in history.losses:
        data.next_step()
    if history.losses and data.digest != history.digest:
        raise OnnxLossError(f"The data changed since {trainer.last_checkpoint}. Remove its folder to start again.")


def _stop_unless_finite(loss: float, trainer: Trainer, step: int) -> None:
    if not math.isfinite(loss):
        raise OnnxLossError(
            f"The loss is not finite ({loss}) at step {step}, so training stopped. The last good checkpoint is "
            f"{trainer.last_checkpoint}. Remove its folder, and lower --lr."
        )
