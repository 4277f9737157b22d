"""How a causal model is examined and traced."""

from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from onnxloss.exporters.load import behaviour, inspection
from onnxloss.exporters.load.behaviour import Behaviour
from onnxloss.exporters.recipes.recipe import Recipe, Shortcut
from onnxloss.exporters.reference import torch_losses
from onnxloss.exporters.trace.wrapper import Wrapper
from onnxloss.graph.ops import BATCH_SEQUENCE
from onnxloss.scoring.tasks import causal


def _auto_class(config: Any, with_other_modalities: bool) -> Any:
    """The one that loads this config's text model, alone if it can."""
    is_multimodal = config.model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    has_text_class = config.model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    if is_multimodal and (with_other_modalities or not has_text_class):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def _example(ids: torch.Tensor, observed: Behaviour) -> dict[str, Any]:
    positions = torch.arange(ids.shape[1]).repeat(len(ids), 1)
    return {"input_ids": ids, "position_ids": positions} if observed.takes_position_ids else {"input_ids": ids}


RECIPE = Recipe(
    task=causal.TASK,
    auto_class=_auto_class,
    observe=behaviour.observe,
    context_length=inspection.context_length,
    prepare_tokenizer=lambda found, *_: (found, {}),
    wrapper=Wrapper,
    example=_example,
    axes=[BATCH_SEQUENCE],
    marks_attention=True,
    shortcut=Shortcut({"packed": False}, "Not packed"),
    answer_row=torch_losses.answer_row,
)
