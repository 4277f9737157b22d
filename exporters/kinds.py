"""Which task a model has, and which of transformers' classes loads it. No weight is read here."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from onnxloss.errors import OnnxLossError, warn
from onnxloss.store.manifest import CAUSAL, MASKED, SEQ2SEQ, TASK_TITLES

_CAUSAL_CLASSES = set(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values())
_MASKED_CLASSES = modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES  # both by model type
_SEQ2SEQ_CLASSES = modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
_CAUSAL_ENDINGS = ("CausalLM", "LMHeadModel", "DoubleHeadsModel", "ConditionalGeneration", "Decoder")
_MASKED_ENDINGS = ("ForMaskedLM", "ForPreTraining")
_SEQ2SEQ_ENDINGS = ("ConditionalGeneration", "LMHeadModel", "ForSeq2SeqLM")
_NEVER_CAUSAL = ("cpmant", "prophetnet")
# Settings that let a token see later ones. exporters/behaviour.py catches any other way, by running the model.
_SEES_AHEAD: dict[str, list[object]] = {
    "is_causal": [False],
    "attn_type": ["bi"],
    "use_bidirectional_attention": [True, "all"],
}


def task_of_checkpoint(config: Any, wanted: str | None) -> str:
    """Refuses one with no language-model head. `wanted` is the user's --task."""
    classes = config.architectures or []
    if classes and classes[0].endswith("Model") and _task_by_class(config, classes) is None:
        # Some checkpoints that hold a head list only the bare model. The loader refuses one that lacks weights.
        possible = _task_by_class(config, [])
        if wanted == possible != CAUSAL:
            warn(f"{classes[0]} names no head. With --task {wanted}, make sure that it was trained with one.")
            classes = []
    return _checked_task(config, classes, wanted)


def task_of_model(model: torch.nn.Module, wanted: str | None = None) -> str:
    """The same for a loaded model. A module from outside transformers must be causal."""
    if isinstance(model, transformers.PreTrainedModel):
        return _checked_task(model.config, [kind.__name__ for kind in type(model).__mro__], wanted)
    if wanted not in (None, CAUSAL):
        raise OnnxLossError(f"The {wanted} task needs a transformers model, and this is {type(model).__name__}.")
    return CAUSAL


def auto_class(config: Any, task: str) -> Any:
    """The one that loads this config's text model."""
    if task != CAUSAL:
        return transformers.AutoModelForMaskedLM if task == MASKED else transformers.AutoModelForSeq2SeqLM
    is_multimodal = config.model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    if is_multimodal and config.model_type not in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def sees_ahead_error(title: str) -> OnnxLossError:
    return OnnxLossError(
        f"{title} sees ahead: a later token changes an earlier prediction, as in an encoder. Its loss would "
        "be no perplexity. Use a causal model (for BERT and its kin, one trained with is_decoder=True)."
    )


def _checked_task(config: Any, classes: Sequence[str], wanted: str | None) -> str:
    """`classes` names the model's class and its bases, or the architectures that a config lists."""
    title = classes[0] if classes else config.model_type
    task = _task_by_class(config, classes)
    if task is None:
        possible = _task_by_class(config, [])
        may_hold_a_head = title.endswith("Model") and possible not in (None, CAUSAL)
        raise OnnxLossError(
            f"This is {title}, a base or encoder model with no head that predicts text from text. Use one that "
            "AutoModelForCausalLM, AutoModelForMaskedLM or AutoModelForSeq2SeqLM saved."
            + (f" If its files do hold a trained head, name them with --task {possible}." if may_hold_a_head else "")
        )
    if wanted not in (None, task):
        raise OnnxLossError(f"{title} is {TASK_TITLES[task]}, so its task is {task}, and cannot be {wanted}.")
    if task == CAUSAL and _sees_ahead(config):
        raise sees_ahead_error(title)
    return task


def _task_by_class(config: Any, classes: Sequence[str]) -> str | None:
    """Without classes, the config decides."""

    def is_one_of(known: str | None, endings: tuple[str, ...]) -> bool:
        return any(name == known or name.endswith(endings) for name in classes)

    model_type, own_code = config.model_type, getattr(config, "auto_map", None) or {}
    if getattr(config, "is_encoder_decoder", False) and _CAUSAL_CLASSES.isdisjoint(classes):
        reads_text = model_type in _SEQ2SEQ_CLASSES or "AutoModelForSeq2SeqLM" in own_code
        has_head = not classes or is_one_of(_SEQ2SEQ_CLASSES.get(model_type), _SEQ2SEQ_ENDINGS)
        return SEQ2SEQ if reads_text and has_head else None
    if model_type in _MASKED_CLASSES or "AutoModelForMaskedLM" in own_code:
        is_decoder = getattr(config, "causal", False) or getattr(config, "is_decoder", False)
        has_masked_head = is_one_of(_MASKED_CLASSES.get(model_type), _MASKED_ENDINGS)
        may_be_causal = not classes or not _CAUSAL_CLASSES.isdisjoint(classes)  # XLM has one class for both tasks
        if (has_masked_head or not classes) and not (may_be_causal and is_decoder):
            return MASKED
    is_causal = not classes or not _CAUSAL_CLASSES.isdisjoint(classes) or is_one_of(None, _CAUSAL_ENDINGS)
    return CAUSAL if is_causal else None


def _sees_ahead(config: Any) -> bool:
    """Only transformers' own classes are judged. A repository's own code may give a setting another meaning."""
    if getattr(config, "auto_map", None):
        return False
    if config.model_type == "xlm":  # it has a masked head too, and ignores is_decoder
        return not config.causal
    has_masked_twin = config.model_type in _MASKED_CLASSES
    is_encoder = has_masked_twin and not hasattr(config, "decoder_layers") and not getattr(config, "is_decoder", True)
    text_config = config.get_text_config(decoder=True)
    is_set_to = any(getattr(text_config, name, None) in values for name, values in _SEES_AHEAD.items())
    return is_encoder or is_set_to or config.model_type in _NEVER_CAUSAL
