"""What can be learnt about a model by calling it a few times."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import torch
import transformers

from onnxloss.errors import OnnxLossError, first_line
from onnxloss.exporters import memory
from onnxloss.exporters.load import kinds
from onnxloss.exporters.load.inspection import valid_ids
from onnxloss.exporters.trace.wrapper import Wrapper

# Two rows that agree in their first three ids.
_PROBE = [[3, 4, 5, 6, 7, 2]]
_OTHER_ENDING = [[3, 4, 5, 7, 2, 4]]
_SHARED_LENGTH = 3


class PositionIds(Enum):
    UNUSED = "the model takes none, or they change nothing"
    FROM_ZERO = "they count, and without them the model uses 0, 1, 2, ..."
    OFFSET = "they count, but the model's own are others, as in RoBERTa"


@dataclass(frozen=True)
class Behaviour:
    vocab_size: int  # the number of logits at each position
    input_vocab_size: int  # how many of those ids have an embedding
    position_ids: PositionIds = PositionIds.UNUSED
    task_facts: Mapping[str, Any] = field(default_factory=dict)  # the fields of `ModelFacts` that only its task has

    @property
    def takes_position_ids(self) -> bool:
        """Whether the core gets them as an input."""
        return self.position_ids is PositionIds.FROM_ZERO


def observe(model: torch.nn.Module, wrapper_type: type[Wrapper] = Wrapper) -> Behaviour:
    """Refuses a model that gives no logits, or that sees ahead."""
    wrapper = wrapper_type(model)
    logits = probe(wrapper)
    sizes = vocab_sizes(model, logits)
    if sees_ahead(logits, wrapper):
        raise kinds.sees_ahead_error(type(model).__name__)
    return Behaviour(*sizes, _observe_position_ids(wrapper, valid_ids(model, _PROBE), logits))


def vocab_sizes(model: Any, logits: torch.Tensor) -> tuple[int, int]:
    """The first two fields of `Behaviour`, from what `probe` gave."""
    if logits.isnan().any():
        raise OnnxLossError(
            f"{type(model).__name__} gives NaN in PyTorch, so its weights are damaged. Use an earlier checkpoint."
        )
    vocab_size = logits.shape[-1]
    embeddings = model.get_input_embeddings() if isinstance(model, transformers.PreTrainedModel) else None
    return vocab_size, min(vocab_size, getattr(embeddings, "num_embeddings", vocab_size))


def sees_ahead(probed: torch.Tensor, wrapper: Wrapper) -> bool:
    """Whether a later id changes an earlier position's logits. `probed` is what `probe` gave."""
    with_other_ending = wrapper.logits(valid_ids(wrapper.model, _OTHER_ENDING))
    return not _same_predictions(probed[:, :_SHARED_LENGTH], with_other_ending[:, :_SHARED_LENGTH])


def probe_digest(model: torch.nn.Module) -> str:
    """Of its logits for a few ids. A hook or a replaced method shows only in what the model computes."""
    with torch.no_grad():
        return hashlib.sha256(probe(Wrapper(model), for_each_token=False).half().numpy().tobytes()).hexdigest()[:16]


def probe(wrapper: Wrapper, for_each_token: bool = True) -> torch.Tensor:
    """The logits of one short row. Refuses a model that gives none."""
    class_name, ids = type(wrapper.model).__name__, valid_ids(wrapper.model, _PROBE)
    try:
        logits = wrapper.logits(ids)
    except Exception as error:  # the model's own code
        memory.raise_if_it_ran_out(error, "ran the model")
        raise OnnxLossError(f"{class_name} does not run on token ids alone: {first_line(error)}") from error
    if not isinstance(logits, torch.Tensor) or (for_each_token and logits.shape[:-1] != ids.shape):
        raise OnnxLossError(f"{class_name} must return logits of shape [batch, sequence, vocabulary].")
    return logits


def _observe_position_ids(wrapper: Wrapper, ids: torch.Tensor, logits_without: torch.Tensor) -> PositionIds:
    passes_keywords_on = wrapper.from_transformers and "kwargs" in wrapper.keywords
    if "position_ids" not in wrapper.keywords and not passes_keywords_on:
        return PositionIds.UNUSED
    in_order = torch.arange(ids.shape[1])[None]
    try:
        logits_in_order = wrapper(ids, in_order)
    except TypeError:  # its **kwargs lead to a module that has positions of its own
        return PositionIds.UNUSED
    scrambled = in_order.flip(1) // 2  # other distances too, since rotary embeddings see only those
    if torch.equal(logits_in_order, wrapper(ids, scrambled)):
        return PositionIds.UNUSED
    return PositionIds.FROM_ZERO if _same_predictions(logits_without, logits_in_order) else PositionIds.OFFSET


def _same_predictions(logits: torch.Tensor, other_logits: torch.Tensor) -> bool:
    """Equal but for rounding, which in a mixture of experts changes when other tokens do."""
    if logits.shape[-1] == 1:  # alone, a logit would have the probability 1
        logits, other_logits = (torch.nn.functional.pad(x, (0, 1)) for x in (logits, other_logits))
    log_probs, other_log_probs = (x.log_softmax(-1).clamp(min=-1e3) for x in (logits, other_logits))
    return bool((log_probs - other_log_probs).abs().mean() <= 1e-4 * log_probs.std())
