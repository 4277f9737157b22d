"""Which task a model has, which is told from its class and its config. No weight is read here."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from onnxloss.errors import OnnxLossError
from onnxloss.notices import refuse_unless_allowed
from onnxloss.scoring import tasks
from onnxloss.store.location import Location
from onnxloss.store.manifest import CAUSAL

MASKED, SEQ2SEQ = tasks.masked.TASK.name, tasks.seq2seq.TASK.name
CLASSIFICATION, TOKEN_CLASSIFICATION = tasks.classification.TASK.name, tasks.token_classification.TASK.name
CLASSIFIER_ENDINGS = {"ForSequenceClassification": CLASSIFICATION, "ForTokenClassification": TOKEN_CLASSIFICATION}
# What else a class may be, by the table of transformers' that lists it.
_OTHER_KINDS = {
    "SPEECH_SEQ_2_SEQ": "a model that turns speech into text",
    "CTC": "a model that turns speech into text",
    "AUDIO_CLASSIFICATION": "a classifier of sounds",
    "IMAGE_CLASSIFICATION": "a classifier of images",
    "QUESTION_ANSWERING": "a model that finds an answer's place in a text",
    "MULTIPLE_CHOICE": "a model that chooses among several texts",
    "SEQUENCE_CLASSIFICATION": "a classifier with both an encoder and a decoder",
}
_CAUSAL_CLASSES = set(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values())
_MASKED_CLASSES = modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES  # both by model type
_SEQ2SEQ_CLASSES = modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
_CAUSAL_ENDINGS = ("CausalLM", "LMHeadModel", "DoubleHeadsModel", "ConditionalGeneration", "Decoder")
_MASKED_ENDINGS = ("ForMaskedLM", "ForPreTraining")
_SEQ2SEQ_ENDINGS = ("ConditionalGeneration", "LMHeadModel", "ForSeq2SeqLM")
_NEVER_CAUSAL = ("cpmant", "prophetnet")
# Settings that let a token see later ones. exporters/load/behaviour.py catches any other way, by running the model.
_SEES_AHEAD: dict[str, list[object]] = {
    "is_causal": [False],
    "attn_type": ["bi"],
    "use_bidirectional_attention": [True, "all"],
}


def task_of_checkpoint(config: Any, wanted: str | None) -> str:
    """Refuses one with no head that we know. `wanted` is the user's --task."""
    classes = config.architectures or []
    if not classes:
        return _chosen(config, config.model_type, _tasks_of_config(config), wanted)
    # Some checkpoints that hold a head list only the bare model. The loader refuses one that lacks weights.
    if _is_bare(config) and (possible := [task for task in _tasks_of_config(config) if task != CAUSAL]):
        if wanted not in possible:
            raise _no_head(classes[0], config, f" If its files do hold a trained head, pass --task {possible[0]}.")
        return _chosen(config, classes[0], possible, wanted)
    return _chosen(config, classes[0], _tasks_of_classes(config, classes), wanted)


def refuse_doubtful_head(location: Location, config: Any, model: Any) -> None:
    """A head that is just the embedding table loads from any checkpoint, even from one that never predicted text."""
    in_body = {id(weight) for weight in model.base_model.parameters()}
    head = getattr(model.get_output_embeddings(), "weight", None)
    if any(id(weight) not in in_body for weight in model.parameters()):
        return
    is_embedder = "modules.json" in location.files
    if (_is_bare(config) or is_embedder) and head is model.get_input_embeddings().weight:
        saved = "by sentence-transformers" if is_embedder else f"as {config.architectures[0]}"
        refuse_unless_allowed(
            "untrained-head",
            f"{location} was saved {saved}, with no head, so its embeddings stand in for one that may be untrained.",
            "Use the language model that it was made from.",
        )


def check_live_model(model: torch.nn.Module, wanted: str | None) -> None:
    """The same refusals for a model in memory. A module from outside transformers must be causal."""
    if isinstance(model, transformers.PreTrainedModel):
        _chosen(model.config, type(model).__name__, _tasks_of_model(model), wanted)
    elif wanted not in (None, CAUSAL):
        raise OnnxLossError(f"The {wanted} task needs a transformers model, and this is {type(model).__name__}.")


def task_of_model(model: torch.nn.Module) -> str:
    """Of one that has passed either check. A repository's own causal class may have any name."""
    possible = _tasks_of_model(model) if isinstance(model, transformers.PreTrainedModel) else []
    return possible[0] if possible else CAUSAL


def sees_ahead_error(title: str) -> OnnxLossError:
    return OnnxLossError(
        f"{title} sees ahead: a later token changes an earlier prediction, as in an encoder. Its loss would "
        "be no perplexity. Use a causal model (for BERT and its kin, one trained with is_decoder=True). If it is "
        "a masked model's checkpoint, pass --task masked."
    )


def _is_bare(config: Any) -> bool:
    return (config.architectures or [])[:1] == [modeling_auto.MODEL_MAPPING_NAMES.get(config.model_type)]


def _chosen(config: Any, title: str, possible: Sequence[str], wanted: str | None) -> str:
    """`possible` has the likeliest task first."""
    if not possible:
        raise _no_head(title, config)
    task = wanted or possible[0]
    if task in CLASSIFIER_ENDINGS.values() and tasks.named(possible[0]).predicts_text:
        raise OnnxLossError(
            f"{title} is {tasks.named(possible[0]).title}, with no head that was trained for {task}. To train one, use "
            "`onnxloss train` with --label-field."
        )
    if task not in possible:
        raise tasks.named(possible[0]).is_not(task, title)
    if task == CAUSAL and _sees_ahead(config):
        raise sees_ahead_error(title)
    return task


def _no_head(title: str, config: Any, advice: str = "") -> OnnxLossError:
    """`title` is the model's class, or else its type."""
    kind = "a base model with no head" if _is_bare(config) or title.endswith("Model") else "a model with another head"
    for table, words in reversed(_OTHER_KINDS.items()):
        listed = getattr(modeling_auto, f"MODEL_FOR_{table}_MAPPING_NAMES").get(config.model_type, ())
        if listed and (title == config.model_type or title in ([listed] if isinstance(listed, str) else listed)):
            kind = words
    return OnnxLossError(
        f"This is {title}, {kind}. onnxloss exports models that predict or classify text from token ids.{advice} If "
        "another tool exports its logits, `onnxloss export-loss --no-shift` writes a graph that turns them and labels "
        "into a loss. For logits of shape [batch, classes], pass that --task classification."
    )


def _tasks_of_config(config: Any) -> list[str]:
    """Those that a model with this config could have, the likeliest first."""
    own_code = getattr(config, "auto_map", None) or {}
    if getattr(config, "is_encoder_decoder", False):
        return [SEQ2SEQ] if config.model_type in _SEQ2SEQ_CLASSES or "AutoModelForSeq2SeqLM" in own_code else []
    if config.model_type not in _MASKED_CLASSES and "AutoModelForMaskedLM" not in own_code:
        return [CAUSAL]
    is_decoder = getattr(config, "causal", False) or getattr(config, "is_decoder", False)
    return [CAUSAL, MASKED] if is_decoder or "AutoModelForCausalLM" in own_code else [MASKED, CAUSAL]


def _tasks_of_model(model: Any) -> list[str]:
    return _tasks_of_classes(model.config, [kind.__name__ for kind in type(model).__mro__])


def _tasks_of_classes(config: Any, classes: Sequence[str]) -> list[str]:
    """As `_tasks_of_config`, given the model's class and its bases by name, or its config's architectures."""

    def has_class(known: str | None, endings: tuple[str, ...]) -> bool:
        return any(name == known or name.endswith(endings) for name in classes)

    for ending, task in CLASSIFIER_ENDINGS.items():
        if has_class(None, (ending,)):
            # T5's classifier of tokens has only the encoder, whatever its config says.
            return [] if task == CLASSIFICATION and getattr(config, "is_encoder_decoder", False) else [task]
    by_config, is_known_causal = _tasks_of_config(config), not _CAUSAL_CLASSES.isdisjoint(classes)
    if getattr(config, "is_encoder_decoder", False) and not is_known_causal:
        return by_config if has_class(_SEQ2SEQ_CLASSES.get(config.model_type), _SEQ2SEQ_ENDINGS) else []
    if MASKED in by_config and has_class(_MASKED_CLASSES.get(config.model_type), _MASKED_ENDINGS):
        return by_config if is_known_causal else [MASKED]  # XLM has one class for both
    if not is_known_causal and not has_class(None, _CAUSAL_ENDINGS):
        return []
    return [CAUSAL, MASKED] if by_config[:1] == [MASKED] else [CAUSAL]  # BERT's two heads have the same weights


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
