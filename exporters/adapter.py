"""The one adapter: any causal model as a function from ids to logits, and what can be learnt by calling it."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from onnxloss.errors import OnnxLossError, first_line


class Adapter(torch.nn.Module):
    """ids [batch, sequence] -> logits [batch, sequence, vocabulary], for rows padded only on the right."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model
        self.accepted = set(inspect.signature(model.forward).parameters)
        self.from_transformers = isinstance(model, transformers.PreTrainedModel)

    def forward(self, input_ids: torch.Tensor, position_ids: torch.Tensor | None = None) -> torch.Tensor:
        # Given no mask, transformers looks for packed rows in the positions.
        mask = {"attention_mask": torch.ones_like(input_ids)} if "attention_mask" in self.accepted else {}
        return self.call(input_ids, position_ids, **mask)

    def call(self, input_ids: torch.Tensor, position_ids: torch.Tensor | None = None, **more: Any) -> torch.Tensor:
        if position_ids is not None:
            more["position_ids"] = position_ids
        if self.from_transformers:
            output = self.model(input_ids=input_ids, **{"use_cache": False, **more})
        else:
            output = self.model(input_ids, **more)
        if isinstance(output, dict):
            return output["logits"]
        return output[0] if isinstance(output, tuple | list) else getattr(output, "logits", output)


@dataclass(frozen=True)
class Behaviour:
    vocab_size: int
    input_size: int
    positions: bool  # position ids count, and 0, 1, 2, ... is what the model uses without them
    offset_positions: bool  # they count, but the model's own are others


def sample_ids(rows: int, length: int, vocab_size: int) -> torch.Tensor:
    return torch.randint(0, vocab_size, (rows, length), generator=torch.Generator().manual_seed(0))


def observe(model: torch.nn.Module) -> Behaviour:
    """Call the model a few times. Refuses one that gives no logits, or that sees ahead."""
    adapter, kind = Adapter(model), type(model).__name__
    ids = torch.tensor([[3, 4, 5, 6, 7, 2]])
    try:
        logits = adapter.call(ids)
    except Exception as error:  # the model's own code
        raise OnnxLossError(f"{kind} does not run on token ids alone: {first_line(error)}") from error
    if not isinstance(logits, torch.Tensor) or logits.ndim != 3 or logits.shape[:2] != ids.shape:
        raise OnnxLossError(f"{kind} must return logits of shape [batch, sequence, vocabulary].")
    if not _same(logits[:, :3], adapter.call(torch.tensor([[3, 4, 5, 7, 2, 4]]))[:, :3]):
        raise OnnxLossError(
            f"{kind} sees ahead: a later token changes an earlier prediction, as in an encoder. Its loss would "
            "be no perplexity. Use a causal model (for BERT and its kin, one trained with is_decoder=True)."
        )
    table = model.get_input_embeddings() if adapter.from_transformers else None  # type: ignore[operator]
    sizes = logits.shape[2], min(logits.shape[2], getattr(table, "num_embeddings", logits.shape[2]))
    if "position_ids" not in adapter.accepted and not (adapter.from_transformers and "kwargs" in adapter.accepted):
        return Behaviour(*sizes, False, False)
    steps = torch.arange(6)[None]
    try:
        counted = adapter(ids, steps)
    except TypeError:  # its **kwargs lead to a module that has positions of its own
        return Behaviour(*sizes, False, False)
    matter = not torch.equal(counted, adapter(ids, steps.flip(1) // 2))
    own = _same(logits, counted)
    return Behaviour(*sizes, matter and own, matter and not own)


def _same(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Equal but for rounding, which a mixture of experts redraws when other tokens change."""
    a, b = a.log_softmax(-1).clamp(min=-1e3), b.log_softmax(-1).clamp(min=-1e3)
    return bool((a - b).abs().mean() <= 1e-4 * a.std())
