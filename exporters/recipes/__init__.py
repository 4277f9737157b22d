"""For each task, how its models are examined and traced, and how PyTorch is asked for their losses."""

from onnxloss.exporters.recipes import causal, masked, seq2seq
from onnxloss.exporters.recipes.recipe import Recipe

BY_TASK: dict[str, Recipe] = {module.RECIPE.task.name: module.RECIPE for module in (causal, masked, seq2seq)}
