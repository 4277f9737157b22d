"""One optimizer step at a time, and checkpoints that survive a kill."""

import json
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onnxloss.errors import OnnxLossError, first_line
from onnxloss.runtime import installation
from onnxloss.scoring.tensors import Tensors
from onnxloss.store import staging
from onnxloss.training import artifacts

LAST = "last.checkpoint"
_NOTES = "onnxloss"


class Trainer:
    """Over the files of `artifacts.write(shared=True)` in `folder`. It starts from the last checkpoint there."""

    def __init__(self, folder: Path, threads: int | None) -> None:
        from onnxruntime.training import api

        self._api, self.checkpoint = api, folder / LAST
        options = installation.runtime().SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, threads or 0
        start = self.checkpoint if self.checkpoint.exists() else folder / artifacts.CHECKPOINT
        try:
            self._state = api.CheckpointState.load_checkpoint(start)
            graphs = (folder / artifacts.TRAINING, self._state, folder / artifacts.EVALUATION)
            self._module = api.Module(*graphs, session_options=options)
            self._optimizer = api.Optimizer(folder / artifacts.OPTIMIZER, self._module)
        except Exception as error:  # ONNX Runtime's exceptions share no base class
            raise OnnxLossError(
                f"Cannot train from {start}: {first_line(error)} Remove {folder} to start again."
            ) from error

    @property
    def notes(self) -> dict[str, Any] | None:
        """What was saved with the checkpoint that this started from."""
        properties = self._state.properties
        return json.loads(properties[_NOTES]) if _NOTES in properties else None

    def backward(self, batches: Sequence[Tensors]) -> float:
        """Set the gradients to those of the mean loss over all the batches' targets, and return that loss."""
        self._module.train()
        self._module.lazy_reset_grad()
        return self._loss(batches)

    def step(self, rate: float) -> None:
        self._optimizer.set_learning_rate(rate)
        self._optimizer.step()

    def evaluate(self, batches: Sequence[Tensors]) -> float:
        self._module.eval()
        return self._loss(batches)

    def parameters(self) -> dict[str, Any]:
        """By PyTorch name, each with `.data` and `.grad`."""
        return {name: parameter for name, parameter in self._state.parameters if parameter.requires_grad}

    def save(self, notes: dict[str, Any]) -> None:
        self._state.properties[_NOTES] = json.dumps(notes)
        with staging.staged_file(self.checkpoint, exclusive=True) as path:
            try:
                self._api.CheckpointState.save_checkpoint(self._state, path, include_optimizer_state=True)
            except Exception as error:
                raise OSError(first_line(error)) from error

    def _loss(self, batches: Sequence[Tensors]) -> float:
        counts = [int(batch.counted.sum()) for batch in batches]
        try:
            return math.fsum(
                float(
                    self._module(
                        *map(np.ascontiguousarray, (b.ids, b.mask, b.labels)), np.array(n / sum(counts), np.float32)
                    )
                )
                for b, n in zip(batches, counts, strict=True)
            )
        except RuntimeError as error:
            raise OnnxLossError(f"onnxruntime-training could not run the model: {first_line(error)}") from error


def schedule(peak: float, steps: int | None, warmup: int, decay: bool) -> Callable[[int], float]:
    """The rate for each step from 0: up to `peak` over the warm-up, then level, or down towards 0."""

    def rate(step: int) -> float:
        if step < warmup:
            return peak * (step + 1) / warmup
        return peak * (steps - step) / (steps - warmup) if decay and steps else peak

    return rate
