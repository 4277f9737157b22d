"""The ways in which a check runs model.onnx. Each gives `token_loss` [batch, sequence], aligned with the labels."""

from dataclasses import dataclass

import numpy as np

from onnxloss.errors import OnnxLossError
from onnxloss.graph.contract import IGNORE
from onnxloss.runtime import bare
from onnxloss.runtime.session import Session
from onnxloss.scoring.tensors import Tensors

_RELATIVE_ERROR_OF_SUMS = 1e-5


@dataclass(frozen=True)
class ModelOnnx:
    session: Session
    shifts: bool  # if not, its caller must move each label to the column that predicts it

    def in_one_call(self, batch: Tensors) -> np.ndarray:
        outputs = bare.run(self.session, batch.ids, batch.mask, self._labels(batch), token_types=batch.token_types)
        _check_other_outputs(outputs, batch)
        return self._aligned(outputs["token_loss"])

    def row_by_row(self, batch: Tensors) -> np.ndarray:
        losses = []
        for row in range(len(batch.ids)):
            alone = slice(row, row + 1)
            losses.append(self.in_one_call(Tensors(batch.ids[alone], batch.mask[alone], batch.labels[alone])))
        return np.concatenate(losses)

    def in_two_calls(self, batch: Tensors) -> np.ndarray:
        """The second half of the columns follows the past state of the first."""
        half, labels = batch.ids.shape[1] // 2, self._labels(batch)
        first = bare.run(self.session, batch.ids[:, :half], batch.mask[:, :half], labels[:, :half])
        second = bare.run(self.session, batch.ids[:, half:], batch.mask, labels[:, half:], previous_outputs=first)
        return self._aligned(np.concatenate([first["token_loss"], second["token_loss"]], axis=1))

    def _labels(self, batch: Tensors) -> np.ndarray:
        """Padding keeps a label either way, which the graph must ignore."""
        if self.shifts:
            return batch.labels
        next_labels = np.roll(np.where(batch.counted, batch.labels, IGNORE), -1, axis=1)
        return np.where(batch.is_real, next_labels, batch.labels)

    def _aligned(self, token_loss: np.ndarray) -> np.ndarray:
        return token_loss if self.shifts else np.roll(token_loss, 1, axis=1)


def _check_other_outputs(outputs: dict[str, np.ndarray], batch: Tensors) -> None:
    """The four means and counts must follow from `token_loss`, which is then compared with PyTorch."""
    row_counts = batch.counted.sum(axis=1)
    row_sums = outputs["token_loss"].sum(axis=1, dtype=np.float64)
    implied = {
        "token_count": row_counts.sum(),
        "sequence_count": row_counts,
        "loss": row_sums.sum() / max(row_counts.sum(), 1),
        "sequence_loss": row_sums / np.maximum(row_counts, 1),
    }
    for name, value in implied.items():
        if name not in outputs or not np.allclose(outputs[name], value, rtol=_RELATIVE_ERROR_OF_SUMS, equal_nan=True):
            raise OnnxLossError(f"{name} is {outputs.get(name)}, and should be {value}.")
