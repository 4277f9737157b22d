"""Somebody else's graph as the truth for its attached form, as PyTorch is for an export."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxloss.errors import MachineError, OnnxLossError
from onnxloss.graph.contract import IGNORE
from onnxloss.notices import warn
from onnxloss.row_answer import RowAnswer
from onnxloss.runtime import lowered
from onnxloss.runtime.providers import RunOptions
from onnxloss.runtime.session import Session

# Two rows that agree in their first two ids.
_PROBE = [3, 4, 5, 6, 7]
_OTHER_ENDING = [3, 4, 7, 2, 6]
_SHARED_LENGTH = 2
_DEFAULT_WINDOW = 2048
_SHORTEST_CONTEXT = 16


class OriginalGraph:
    """Runs a core on unpadded rows. `file` is where it came from."""

    def __init__(self, core: ir.Model, file: Path, options: RunOptions) -> None:
        self._file = file
        self._session = Session(lowered.serialise(core.clone(), file.parent), options)

    def answer_row(self, ids: np.ndarray, labels: np.ndarray) -> RowAnswer:
        """Each loss is log(sum(exp(logits))) - logits[label], in float64."""
        logits = self._logits([ids])[0]
        losses = np.zeros(len(ids))
        for column in np.flatnonzero(labels[1:] != IGNORE) + 1:
            prediction = logits[column - 1].astype(np.float64)
            prediction -= prediction.max()
            losses[column] = np.log(np.exp(prediction).sum()) - prediction[labels[column]]
        return RowAnswer(losses)

    def vocab_size(self, tokenizer_size: int) -> int:
        """Also refuses a graph whose output is not the logits of every position."""
        logits = self._logits([_PROBE])
        if logits.ndim != 3 or logits.shape[1] != len(_PROBE):
            raise OnnxLossError(
                f"{self._file} does not give full logits: for {len(_PROBE)} tokens its output is "
                f"{list(logits.shape)}. Export it with the logits of every position, not only the last."
            )
        if logits.shape[2] < tokenizer_size // 2:
            raise OnnxLossError(
                f"{self._file} gives {logits.shape[2]} values a token, and the tokenizer has {tokenizer_size:,} "
                "ids. Either those are hidden states, not logits, or the tokenizer is another model's."
            )
        return logits.shape[2]

    def refuse_seeing_ahead(self, precision: str, in_one_batch: bool) -> None:
        """Where activation scales follow the batch, only rows that run `in_one_batch` are rounded alike."""
        if in_one_batch:
            logits = self._logits([_PROBE, _OTHER_ENDING])
        else:
            logits = np.concatenate([self._logits([_PROBE]), self._logits([_OTHER_ENDING])])
        first, other = logits[:, :_SHARED_LENGTH].astype(np.float64)
        # As a share of the logits' spread. DistilBERT's move by 0.05 of it, and RoBERTa's by 0.35.
        allowed_change = 1e-3 if precision == "fp32" else 1e-2
        if np.abs(first - other).mean() > allowed_change * first.std():
            raise OnnxLossError(
                f"{self._file} sees ahead: a later token changes an earlier prediction, as in an encoder. "
                "Its loss would be no perplexity. Give a causal language model."
            )

    def estimate_context_length(self) -> int | None:
        """The largest power of two that runs, with a warning. None if the default window does."""
        length = _DEFAULT_WINDOW
        while length > _SHORTEST_CONTEXT and not self._runs_on(length):
            length //= 2
        if length == _DEFAULT_WINDOW:
            return None
        warn(
            f"No config.json beside {self._file} gives its context. It runs on {length:,} tokens and not on "
            f"{2 * length:,}, so that is taken. To say otherwise, put the model's config.json there."
        )
        return length

    def _runs_on(self, length: int) -> bool:
        try:
            self._logits([[_PROBE[0]] * length])
        except MachineError:
            raise
        except OnnxLossError:
            return False
        return True

    def _logits(self, rows: Any) -> np.ndarray:
        """[batch, sequence] to [batch, sequence, vocabulary]."""
        ids = np.array(rows, np.int64)
        position_ids = np.tile(np.arange(ids.shape[1], dtype=np.int64), (len(ids), 1))
        return self._session.run({"input_ids": ids, "position_ids": position_ids})["logits"]
