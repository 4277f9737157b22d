"""For each task, how its models are examined and traced, and how PyTorch is asked for their losses."""

import torch

from onnxloss.exporters.load import kinds
from onnxloss.exporters.recipes import causal, classification, masked, seq2seq, token_classification
from onnxloss.exporters.recipes.recipe import Recipe

_MODULES = (causal, masked, seq2seq, classification, token_classification)
BY_TASK: dict[str, Recipe] = {module.RECIPE.task.name: module.RECIPE for module in _MODULES}


def of(model: torch.nn.Module) -> Recipe:
    usual = BY_TASK[kinds.task_of_model(model)]
    return usual.other_for(model) or usual
