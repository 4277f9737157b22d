"""How a classifier of tokens is examined and traced. Its core is a masked or a causal model's, with classes for ids."""

import torch
import transformers

from onnxloss.exporters.load import behaviour
from onnxloss.exporters.recipes import classifiers
from onnxloss.exporters.recipes.recipe import Recipe
from onnxloss.exporters.trace.wrapper import Wrapper
from onnxloss.scoring.tasks.token_classification import TASK

_AUTO_CLASS = transformers.AutoModelForTokenClassification


def _other_for(model: torch.nn.Module) -> Recipe | None:
    wrapper = Wrapper(model)
    if behaviour.sees_ahead(behaviour.probe(wrapper), wrapper):
        return None
    return classifiers.for_causal_bodies(TASK, _AUTO_CLASS, Wrapper, skipped_id=lambda model: None)


RECIPE = classifiers.for_encoders(TASK, _AUTO_CLASS, other_for=_other_for)
