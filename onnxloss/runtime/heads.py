"""What passes from a body to its head, and a head that runs without its body."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxloss.errors import OnnxLossError
from onnxloss.graph.contract import Extra, Reduction
from onnxloss.runtime.question import LOG_PROBS, Question
from onnxloss.runtime.session import Session, on_the_host

TargetValues = dict[str, np.ndarray]  # for each name in a `Reduction`, an array with one entry for each target


@dataclass(frozen=True)
class HiddenStates:
    """What the body gave for one batch."""

    head_inputs: Mapping[str, Any]  # arrays, or values that are still on the GPU
    hidden_indices: np.ndarray  # [targets]: which vector of the flattened hidden states predicts each target
    target_ids: np.ndarray  # [targets]

    def compact(self) -> "HiddenStates":
        """As arrays, with only the vectors that predict something. They then make one matrix."""
        arrays = {name: on_the_host(value) for name, value in self.head_inputs.items()}
        kept, indices = np.unique(self.hidden_indices, return_inverse=True)
        arrays["hidden"] = arrays["hidden"].reshape(-1, arrays["hidden"].shape[-1])[kept]
        return HiddenStates(arrays, indices, self.target_ids)


@dataclass(frozen=True)
class Head:
    """One that gives every log-probability."""

    session: Session
    slice_size: int  # the most targets to pass at once

    def run(self, states: HiddenStates, targets: np.ndarray) -> TargetValues:
        """`targets` indexes the targets of `states`."""
        return asked_values(self.session.run(feeds(states, targets, LOG_PROBS)), Reduction.LOG_PROBS)


def feeds(states: HiddenStates, targets: np.ndarray, question: Question) -> dict[str, Any]:
    reduction = question.reduction
    positions = states.hidden_indices[targets]
    if reduction is Reduction.LOG_PROBS:  # `log_probs` has a line for each position, so give each target its own
        slice_indices = np.arange(len(positions))
    else:  # the targets of one position share its logits
        positions, slice_indices = np.unique(positions, return_inverse=True)
    kept_positions = 0 if reduction is Reduction.LOSS else len(positions)
    candidate_ids = np.zeros((len(targets), 1)) if question.candidate_ids is None else question.candidate_ids
    return {
        **states.head_inputs,
        "positions": positions,
        "slice_indices": slice_indices.astype(np.int64),
        "target_ids": states.target_ids[targets],
        "kept_positions": np.array([kept_positions], np.int64),
        "top_k": np.array([question.top_k], np.int64),
        "token_sets": question.token_sets,
        "inverse_temperature": np.array(1 / question.temperature, np.float32),
        "candidate_ids": candidate_ids.astype(np.int64),
        **{extra.switch: np.array(reduction.has(extra)) for extra in Extra},
    }


def asked_values(head_outputs: Mapping[str, np.ndarray], reduction: Reduction) -> TargetValues:
    refuse_nan(head_outputs["loss"])
    return {name: head_outputs[name] for name in reduction.value}


def refuse_nan(values: np.ndarray) -> None:
    if np.isnan(values).any():
        raise OnnxLossError(
            "The model gave NaN. In fp16 that is an overflow: export in fp32. Otherwise its "
            "weights are damaged: run `onnxloss check`."
        )
