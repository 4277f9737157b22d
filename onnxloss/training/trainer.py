"""One optimizer step at a time, and checkpoints that survive a kill."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onnxloss.errors import OnnxLossError, first_line
from onnxloss.runtime import installation
from onnxloss.scoring.tensors import Tensors
from onnxloss.store import staging
from onnxloss.training import artifacts

SAVED_CHECKPOINT_FILE = "last.checkpoint"
_NOTES_PROPERTY = "onnxloss"
_LOG_ONLY_FATAL = 4


class Trainer:
    """Runs the files of `artifacts.write(accumulating=True)` in `folder`, from the last checkpoint there."""

    def __init__(self, folder: Path, threads: int | None) -> None:
        from onnxruntime.training import api

        self._api, self._folder = api, folder
        options = installation.runtime().SessionOptions()
        options.log_severity_level = _LOG_ONLY_FATAL
        options.intra_op_num_threads = threads or 0
        try:
            self._state = api.CheckpointState.load_checkpoint(self.last_checkpoint)
            self._module = api.Module(
                folder / artifacts.TRAINING_FILE,
                self._state,
                folder / artifacts.EVALUATION_FILE,
                session_options=options,
            )
            self._optimizer = api.Optimizer(folder / artifacts.OPTIMIZER_FILE, self._module)
        except Exception as error:  # ONNX Runtime's exceptions share no base class
            raise OnnxLossError(
                f"Cannot train from {self.last_checkpoint}: {first_line(error)} Remove {folder} to start again."
            ) from error

    @property
    def last_checkpoint(self) -> Path:
        """The one that was saved last, or else the untrained weights."""
        saved = self._folder / SAVED_CHECKPOINT_FILE
        return saved if saved.exists() else self._folder / artifacts.FIRST_CHECKPOINT_FILE

    @property
    def notes(self) -> dict[str, Any]:
        """What was saved with the checkpoint that this started from."""
        properties = self._state.properties
        return json.loads(properties[_NOTES_PROPERTY]) if _NOTES_PROPERTY in properties else {}

    def compute_gradients(self, batches: Sequence[Tensors]) -> float:
        """Set the gradients to those of the mean loss over all the batches' targets, and return that loss."""
        self._module.train()
        self._module.lazy_reset_grad()
        return self._mean_loss(batches)

    def update_weights(self, learning_rate: float) -> None:
        self._optimizer.set_learning_rate(learning_rate)
        self._optimizer.step()

    def evaluate(self, batches: Sequence[Tensors]) -> float:
        """The mean loss over all the batches' targets."""
        self._module.eval()
        return self._mean_loss(batches)

    def trained_weights(self) -> dict[str, np.ndarray]:
        """Copies, by their PyTorch names."""
        return {name: parameter.data.copy() for name, parameter in self._state.parameters if parameter.requires_grad}

    def save(self, notes: dict[str, Any]) -> None:
        self._state.properties[_NOTES_PROPERTY] = json.dumps(notes)
        with staging.staged_file(self._folder / SAVED_CHECKPOINT_FILE, exclusive=True) as path:
            try:
                self._api.CheckpointState.save_checkpoint(self._state, path, include_optimizer_state=True)
            except Exception as error:  # staged_file reports an OSError with the path and the fix
                raise OSError(first_line(error)) from error

    def _mean_loss(self, batches: Sequence[Tensors]) -> float:
        """The graph multiplies a batch's mean loss by its share of the targets, so losses and gradients just add."""
        target_counts = [int(batch.counted.sum()) for batch in batches]
        weighted_losses = []
        for batch, target_count in zip(batches, target_counts, strict=True):
            inputs = [np.ascontiguousarray(matrix) for matrix in batch.for_training()]
            share = np.array(target_count / sum(target_counts), np.float32)
            try:
                weighted_losses.append(float(self._module(*inputs, share)))
            except RuntimeError as error:
                raise OnnxLossError(f"onnxruntime-training could not run the model: {first_line(error)}") from error
        return math.fsum(weighted_losses)
