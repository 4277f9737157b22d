"""Somebody else's graph as the truth for its attached form, as PyTorch is for an export."""

import bisect
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxloss.errors import MachineError, OnnxLossError
from onnxloss.graph import cleanup, foreign
from onnxloss.graph.contract import IGNORE
from onnxloss.graph.ops import FLOAT, Ops
from onnxloss.notices import refuse_unless_allowed
from onnxloss.options.models import RunOptions
from onnxloss.row_answer import RowAnswer
from onnxloss.runtime import lowered
from onnxloss.runtime.session import Session
from onnxloss.store.manifest import ModelFacts

# Two rows that agree in their first two ids.
_PROBE = [3, 4, 5, 6, 7]
_OTHER_ENDING = [3, 4, 7, 2, 6]
_SHARED_LENGTH = 2
_DEFAULT_WINDOW = 2048
_SHORTEST_CONTEXT = 16
_ROUNDING_PROBE_LENGTH = 48
_TIMES_ROUNDING_ERROR = 32  # the self-check has far more tokens than the probe, so its worst is several times larger
_STEPS_OF_A_LOGIT = 2  # by how many of fp32's steps another order of a sum may move it


class OriginalGraph:
    """Runs a core on unpadded rows. `file` is where it came from."""

    def __init__(self, core: ir.Model, file: Path, options: RunOptions) -> None:
        self._core, self._file, self._options = core, file, options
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

    def refuse_seeing_ahead(self, allowed_change: float, scales_by_batch: bool, has_fixed_batch: bool) -> None:
        """Two rows must be rounded alike. Where activation scales follow the batch, that takes one batch for both."""
        if scales_by_batch and not has_fixed_batch:
            logits = self._logits([_PROBE, _OTHER_ENDING])
        else:
            graph = self._with_fixed_scales() if scales_by_batch else self
            if graph is None:
                refuse_unless_allowed(
                    "unproved-causality",
                    f"{self._file} quantises activations with one scale for the whole row, which hides whether it is "
                    "causal.",
                    "Export it with a dynamic batch size, or give it as the quantiser wrote it, before any optimiser.",
                )
                return
            logits = np.concatenate([graph._logits([_PROBE]), graph._logits([_OTHER_ENDING])])
        first, other = logits[:, :_SHARED_LENGTH].astype(np.float64)
        # As a share of the logits' spread. DistilBERT's move by 0.05 of it, and RoBERTa's by 0.35.
        if np.abs(first - other).mean() > allowed_change * first.std():
            raise OnnxLossError(
                f"{self._file} sees ahead: a later token changes an earlier prediction, as in an encoder. "
                "Its loss would be no perplexity. Give a causal language model."
            )

    def longest_row(self) -> int | None:
        """Of a graph with a table of positions or of masks. None if it runs on the default window."""
        length = _DEFAULT_WINDOW
        while length > _SHORTEST_CONTEXT and not self._runs_on(length):
            length //= 2
        if length == _DEFAULT_WINDOW:
            return None
        if not self._runs_on(length + 1):  # the usual case
            return length
        return length + bisect.bisect(range(length + 1, 2 * length), False, key=lambda n: not self._runs_on(n))

    def fp32_tolerance(self, facts: ModelFacts) -> float:
        """From what rounding does to a loss: a logit's last digits, or a row's being run at another length."""
        length = min(filter(None, (_ROUNDING_PROBE_LENGTH, facts.context_length, facts.length_switch)))
        ids = np.random.default_rng(0).integers(facts.vocab_size // 2, size=length)
        start = ids[: max(2, length * 3 // 4 - 1)]
        moves = self.answer_row(ids, ids).losses[: len(start)] - self.answer_row(start, start).losses
        step = np.spacing(np.abs(self._logits([ids])).max().astype(np.float32))
        return _TIMES_ROUNDING_ERROR * float(max(np.abs(moves).max(), _STEPS_OF_A_LOGIT * step))

    def _with_fixed_scales(self) -> "OriginalGraph | None":
        """The graph, with each activation's scale held at what it is for the probe. None if some are out of reach."""
        core = self._core.clone()
        quantisers = [node for node in core.graph if node.op_type == "DynamicQuantizeLinear"]
        op = Ops(core.graph)
        for index, node in enumerate(quantisers):
            op.output(node.outputs[1], f"scale {index}", FLOAT)
            op.output(node.outputs[2], f"zero {index}", ir.DataType.UINT8)
        found = OriginalGraph(core, self._file, self._options)._run([_PROBE])
        for index, node in enumerate(quantisers):
            scale, zero = op.constant(found[f"scale {index}"]), op.constant(found[f"zero {index}"])
            fixed = [op.QuantizeLinear(node.inputs[0], scale, zero), scale, zero]
            ir.convenience.replace_all_uses_with(node.outputs, fixed, replace_graph_outputs=True)
        core = cleanup.finish(core)
        return None if foreign.scales_by_batch(core) else OriginalGraph(core, self._file, self._options)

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
        return self._run(rows)["logits"]

    def _run(self, rows: Any) -> dict[str, np.ndarray]:
        ids = np.array(rows, np.int64)
        position_ids = np.tile(np.arange(ids.shape[1], dtype=np.int64), (len(ids), 1))
        return self._session.run({"input_ids": ids, "position_ids": position_ids})
