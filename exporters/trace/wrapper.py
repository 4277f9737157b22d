"""The general wrapper: any causal model as a function from ids to logits."""

import inspect
from typing import Any

import torch
import transformers

from onnxloss.exporters.load import kinds
from onnxloss.scoring import tasks


class Wrapper(torch.nn.Module):
    """ids [batch, sequence] -> logits [batch, sequence, vocabulary], for rows padded only on the right."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model
        self.keywords = set(inspect.signature(model.forward).parameters)
        self.from_transformers = isinstance(model, transformers.PreTrainedModel)
        self.needs_labels = tasks.named(kinds.task_of_model(model)).needs_contexts

    def forward(self, input_ids: torch.Tensor, position_ids: torch.Tensor | None = None) -> torch.Tensor:
        """What is traced. It passes a mask of ones, since without one transformers looks for packed rows."""
        if "attention_mask" in self.keywords:
            return self.logits(input_ids, position_ids, attention_mask=torch.ones_like(input_ids))
        return self.logits(input_ids, position_ids)

    def logits(
        self, input_ids: torch.Tensor, position_ids: torch.Tensor | None = None, **keywords: Any
    ) -> torch.Tensor:
        """Call the model with just what is given, and find the logits in whatever it returns."""
        if position_ids is not None:
            keywords["position_ids"] = position_ids
        if self.needs_labels:  # where only one row of ids is at hand, it is both the source and the target
            keywords["labels"] = input_ids
        if self.from_transformers:
            keywords.setdefault("use_cache", False)
            output = self.model(input_ids=input_ids, **keywords)
        else:
            output = self.model(input_ids, **keywords)
        if isinstance(output, dict):
            return output["logits"]
        if isinstance(output, tuple | list):
            return output[0]
        return getattr(output, "logits", output)


def assume_same_sizes(shape: torch.Size, other_shape: torch.Size) -> None:
    """Tell a trace that two inputs share their axes, so that it has one name for each."""
    for size, other_size in zip(shape, other_shape, strict=True):
        torch._check(size == other_size)
