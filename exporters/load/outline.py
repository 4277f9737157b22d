"""What a checkpoint's config tells, before a weight is downloaded: its kind, and its size."""

import dataclasses
import re
from dataclasses import dataclass
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import MergeModulelist

from onnxloss.exporters.load import inspection, kinds
from onnxloss.exporters.load.inspection import OTHER_MODALITIES

_STATEFUL_KINDS = {"linear_attention", "conv", "hybrid", "hybrid_sliding", "rwkv", "xlstm"}  # of layer, or of model


@dataclass(frozen=True)
class Outline:
    """Sizes count the parameters of the text model, each tied weight once."""

    task: str
    parameter_count: int
    embedding_count: int  # those in tables that are looked up
    is_tied: bool  # the output projection is the embedding table
    largest_matrix: int
    stored_bytes: int  # of all the weights, in the checkpoint's own type
    rearranged_bytes: int  # of those that loading must copy: experts that it stacks, and codes that it unpacks
    has_other_state: bool  # it carries more than keys and values from token to token, as Mamba does
    quantised_as: str | None = None  # the name of its format

    @classmethod
    def of(cls, model: Any, stored_type: torch.dtype | None = None) -> "Outline":
        """`model` may be on the meta device."""
        weights = [weight for name, weight in model.named_parameters() if not re.search(OTHER_MODALITIES, name)]
        tables = {id(module.weight) for module in model.modules() if isinstance(module, torch.nn.Embedding)}
        projections = {id(module.weight) for module in model.modules() if isinstance(module, torch.nn.Linear)}
        return cls(
            task=kinds.task_of_model(model),
            parameter_count=sum(weight.numel() for weight in weights),
            embedding_count=sum(weight.numel() for weight in weights if id(weight) in tables),
            is_tied=bool(tables & projections),
            largest_matrix=max((weight.shape[-2:].numel() for weight in weights), default=0),
            stored_bytes=sum(weight.numel() * (stored_type or weight.dtype).itemsize for weight in model.parameters()),
            rearranged_bytes=_stacked_count(model) * stored_type.itemsize if stored_type else 0,
            has_other_state=_has_other_state(model),
        )

    def quantised(self, name: str) -> "Outline":
        """The sizes are estimates: a config does not say which matrices were left alone."""
        count = self.parameter_count
        return dataclasses.replace(self, quantised_as=name, stored_bytes=count // 2, rearranged_bytes=5 * count // 4)


def _stacked_count(model: Any) -> int:
    transforms = get_model_conversion_mapping(model)
    steps = [step for transform in transforms for step in getattr(transform, "operations", None) or []]
    if not any(isinstance(step, MergeModulelist) for step in steps):
        return 0
    return sum(weight.numel() for name, weight in model.named_parameters() if weight.ndim == 3 and "experts" in name)


def _has_other_state(model: Any) -> bool:
    config = inspection.text_config(model)
    names = [getattr(config, "model_type", None), *(getattr(config, "layer_types", None) or [])]
    return not _STATEFUL_KINDS.isdisjoint(names)
