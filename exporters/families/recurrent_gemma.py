"""RecurrentGemma's gated recurrence, which PyTorch computes in a loop over the tokens."""

from typing import Any

from torch import Tensor

from onnxloss.exporters.trace.mark_recurrence import decayed_sum


def adapt(module: Any) -> None:
    module._rnn_scan = _scan


def _scan(hidden_states: Tensor, recurrent_gate: Tensor, reset: Tensor, **_: Any) -> tuple[Tensor, None]:
    """No final state is given."""
    return decayed_sum(recurrent_gate * ~reset, hidden_states), None
