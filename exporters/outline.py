"""What a checkpoint's config tells, before a weight is downloaded: its kind, and its size."""

import re
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import MergeModulelist
from transformers.models.auto import modeling_auto

from onnxloss.errors import OnnxLossError
from onnxloss.exporters import inspection
from onnxloss.exporters.load_warnings import OTHER_MODALITIES

_CAUSAL_ENDINGS = ("CausalLM", "LMHeadModel", "DoubleHeadsModel", "ConditionalGeneration", "Decoder")
_STATEFUL_KINDS = {"linear_attention", "conv", "hybrid", "hybrid_sliding", "rwkv", "xlstm"}  # of layer, or of model
_NEVER_CAUSAL = ("cpmant", "prophetnet")
# Settings that let a token see later ones. exporters/behaviour.py catches any other way, by running the model.
_SEES_AHEAD: dict[str, list[object]] = {
    "is_causal": [False],
    "attn_type": ["bi"],
    "use_bidirectional_attention": [True, "all"],
}


@dataclass(frozen=True)
class Outline:
    """Sizes count the parameters of the text model, each tied weight once."""

    parameter_count: int
    embedding_count: int  # those in tables that are looked up
    is_tied: bool  # the output projection is the embedding table
    largest_matrix: int
    stored_bytes: int  # of all the weights, in the checkpoint's own type
    stacked_bytes: int  # of the experts that are stored one by one, and that transformers stacks as it loads them
    has_other_state: bool  # it carries more than keys and values from token to token, as Mamba does

    @classmethod
    def of(cls, model: Any, stored_type: torch.dtype | None = None) -> "Outline":
        """`model` may be on the meta device."""
        weights = [weight for name, weight in model.named_parameters() if not re.search(OTHER_MODALITIES, name)]
        tables = {id(module.weight) for module in model.modules() if isinstance(module, torch.nn.Embedding)}
        projections = {id(module.weight) for module in model.modules() if isinstance(module, torch.nn.Linear)}
        return cls(
            parameter_count=sum(weight.numel() for weight in weights),
            embedding_count=sum(weight.numel() for weight in weights if id(weight) in tables),
            is_tied=bool(tables & projections),
            largest_matrix=max((weight.shape[-2:].numel() for weight in weights), default=0),
            stored_bytes=sum(weight.numel() * (stored_type or weight.dtype).itemsize for weight in model.parameters()),
            stacked_bytes=sum(weight.numel() * stored_type.itemsize for weight in _stacked(model))
            if stored_type
            else 0,
            has_other_state=_has_other_state(model),
        )


def _stacked(model: Any) -> list[torch.Tensor]:
    transforms = get_model_conversion_mapping(model)
    steps = [step for transform in transforms for step in getattr(transform, "operations", None) or []]
    if not any(isinstance(step, MergeModulelist) for step in steps):
        return []
    return [weight for name, weight in model.named_parameters() if weight.ndim == 3 and "experts" in name]


def _has_other_state(model: Any) -> bool:
    config = inspection.text_config(model)
    kinds = [getattr(config, "model_type", None), *(getattr(config, "layer_types", None) or [])]
    return not _STATEFUL_KINDS.isdisjoint(kinds)


def auto_class(config: Any) -> Any:
    """The one that loads this config's text decoder."""
    is_multimodal = config.model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    if is_multimodal and config.model_type not in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def refuse_other_kinds(config: Any, classes: list[str]) -> None:
    """`classes` names the model's class and its bases, or the architectures that a config lists."""
    causal = set(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values())
    title = classes[0] if classes else config.model_type
    if getattr(config, "is_encoder_decoder", False) and not causal.intersection(classes):
        kind = "an encoder-decoder model"
    elif classes and not any(name in causal or name.endswith(_CAUSAL_ENDINGS) for name in classes):
        kind = "a base or encoder model with no causal head"
    elif _sees_ahead(config):
        raise sees_ahead_error(title)
    else:
        return
    raise OnnxLossError(
        f"This is {title}, {kind}, so it has no next-token loss. "
        "Use a causal language model, such as one that AutoModelForCausalLM saved."
    )


def sees_ahead_error(title: str) -> OnnxLossError:
    return OnnxLossError(
        f"{title} sees ahead: a later token changes an earlier prediction, as in an encoder. Its loss would "
        "be no perplexity. Use a causal model (for BERT and its kin, one trained with is_decoder=True)."
    )


def _sees_ahead(config: Any) -> bool:
    """Only transformers' own classes are judged. A repository's own code may give a setting another meaning."""
    if getattr(config, "auto_map", None):
        return False
    if config.model_type == "xlm":  # it has a masked head too, and ignores is_decoder
        return not config.causal
    has_masked_twin = config.model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    is_encoder = has_masked_twin and not hasattr(config, "decoder_layers") and not getattr(config, "is_decoder", True)
    text_config = config.get_text_config(decoder=True)
    is_set_to = any(getattr(text_config, name, None) in values for name, values in _SEES_AHEAD.items())
    return is_encoder or is_set_to or config.model_type in _NEVER_CAUSAL
