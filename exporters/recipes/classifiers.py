"""What the recipes of both kinds of classifier share. Each has one for encoders, and one for causal bodies."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from onnxloss.errors import OnnxLossError
from onnxloss.exporters.load import behaviour, inspection
from onnxloss.exporters.load.behaviour import Behaviour
from onnxloss.exporters.load.hf_tokenizer import Found
from onnxloss.exporters.recipes import causal, masked
from onnxloss.exporters.recipes.recipe import Recipe, Shortcut
from onnxloss.exporters.reference import class_losses
from onnxloss.exporters.trace.wrapper import Wrapper
from onnxloss.notices import refuse_unless_allowed
from onnxloss.scoring.tasks.task import Task

_XLNET_TOKEN_TYPES = 3  # it has no table of them, and only compares them


def for_encoders(task: Task, auto_class: Any, **own: Any) -> Recipe:
    return dataclasses.replace(
        masked.RECIPE,
        **_common(task, auto_class, is_causal=False),
        observe=_observe_encoder,
        shortcut=Shortcut({"whole_rows": True}, "Rows are never padded"),
        **own,
    )


def for_causal_bodies(
    task: Task, auto_class: Any, wrapper: type[Wrapper], skipped_id: Callable[[Any], int | None]
) -> Recipe:
    """`wrapper` gives logits for every token."""

    def observe(model: torch.nn.Module) -> Behaviour:
        observed = behaviour.observe(model, wrapper)
        facts = _facts(model, observed.vocab_size) | {"is_causal": True, "skipped_id": skipped_id(model)}
        return dataclasses.replace(observed, input_vocab_size=_embedded_ids(model), task_facts=facts)

    return dataclasses.replace(
        causal.RECIPE, **_common(task, auto_class, is_causal=True), observe=observe, wrapper=wrapper
    )


def _common(task: Task, auto_class: Any, is_causal: bool) -> dict[str, Any]:
    return {
        "task": task,
        "auto_class": lambda *_: auto_class,
        "refuse_untrained": _refuse_untrained,
        "exact_modules": lambda model: [*_head_of(model), "pooler"],
        "prepare_tokenizer": _prepare_tokenizer,
        "answer_row": functools.partial(class_losses.answer_row, is_causal=is_causal),
    }


def _prepare_tokenizer(found: Found, *_: Any) -> tuple[Found, dict[str, Any]]:
    return found, {"marks_token_types": "token_type_ids" in getattr(found.tokenizer, "model_input_names", ())}


def _observe_encoder(model: Any) -> Behaviour:
    wrapper = Wrapper(model)
    id_count, class_count = _embedded_ids(model), behaviour.probe(wrapper, for_each_token=False).shape[-1]
    facts = _facts(model, class_count) | {"token_types": _token_type_count(wrapper)}
    pad_id = getattr(inspection.text_config(model), "pad_token_id", None)
    if isinstance(pad_id, int) and 0 <= pad_id < id_count:
        facts["pad_token_id"] = pad_id
    return Behaviour(class_count, id_count, task_facts=facts)


def _token_type_count(wrapper: Wrapper) -> int:
    count = getattr(inspection.text_config(wrapper.model), "type_vocab_size", None)
    if "token_type_ids" not in wrapper.keywords or isinstance(count, int):
        return count if "token_type_ids" in wrapper.keywords and count else 0
    ids = inspection.valid_ids(wrapper.model, [list(range(3, 19))])
    try:
        alike, unlike = (wrapper.logits(ids, token_type_ids=own) for own in (ids * 0, ids % 2))
    except Exception as error:  # the model's own code
        raise OnnxLossError(f"{type(wrapper.model).__name__} does not take one token type for each token.") from error
    if not torch.allclose(alike, wrapper.logits(ids), atol=1e-5):
        raise OnnxLossError(
            f"{type(wrapper.model).__name__} gives one result with token types of 0 and another with none, and nothing "
            "says which way it was trained."
        )
    return 0 if torch.equal(alike, unlike) else _XLNET_TOKEN_TYPES


def _facts(model: Any, class_count: int) -> dict[str, Any]:
    class_losses.refuse_unless_standard(model)
    names = [str((model.config.id2label or {}).get(index, f"LABEL_{index}")) for index in range(class_count)]
    counts = Counter(names)  # a name is a key of a row's probabilities, so none may come twice
    distinct = tuple(name if counts[name] == 1 else f"{name} ({index})" for index, name in enumerate(names))
    return {"labels": distinct, "problem_type": class_losses.problem_type(model)}


def _embedded_ids(model: Any) -> int:
    size = getattr(inspection.text_config(model), "vocab_size", None)
    if not size:
        raise OnnxLossError(f"{type(model).__name__} has no vocabulary of token ids, so it cannot be exported.")
    return size


def _head_of(model: Any) -> dict[str, torch.nn.Module]:
    return {name: child for name, child in model.named_children() if child is not model.base_model}


def _refuse_untrained(model: Any) -> None:
    """A new layer's bias is exactly 0, and one step of training moves it. A head without a bias shows nothing."""
    layers = [own for part in _head_of(model).values() for own in part.modules() if isinstance(own, torch.nn.Linear)]
    last_bias = layers[-1].bias if layers else None
    vectors = (own for own in model.base_model.parameters() if own.ndim == 1)
    if last_bias is not None and not last_bias.any() and any(own.min() < own.max() for own in vectors):
        refuse_unless_allowed(
            "untrained-head",
            f"The head of this {type(model).__name__} is as it was first made, on a body that was trained, so its "
            "predictions are random.",
            "Train it first, as `onnxloss train --label-field` does.",
        )
