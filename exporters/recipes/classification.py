"""How a classifier of texts is examined and traced. Its task's graph.py says what its core gives."""

from typing import Any

import torch
import transformers

from onnxloss.exporters.load import behaviour, inspection
from onnxloss.exporters.recipes import classifiers, masked
from onnxloss.exporters.recipes.recipe import Recipe
from onnxloss.exporters.trace.wrapper import Wrapper
from onnxloss.graph import token_sets
from onnxloss.scoring.tasks import classification

_AUTO_CLASS = transformers.AutoModelForSequenceClassification
_HEAD_NAMES = ("score", "classifier")
_ROW = [3, 4, 5, 6, 7, 8]


class _Pooled(masked.MaskedWrapper):
    def forward(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor, token_type_ids: torch.Tensor | None = None
    ) -> torch.Tensor:
        return super().forward(input_ids, attention_mask, token_type_ids)[:, None]


class _EveryToken(Wrapper):
    """The head of a model that reads a row's last token, on all of them."""

    def logits(
        self, input_ids: torch.Tensor, position_ids: torch.Tensor | None = None, **keywords: Any
    ) -> torch.Tensor:
        model: Any = self.model
        if position_ids is not None:
            keywords["position_ids"] = position_ids
        head = next(getattr(model, name) for name in _HEAD_NAMES if hasattr(model, name))
        return head(model.base_model(input_ids=input_ids, use_cache=False, **keywords)[0])


def _reads(model: Any, row: list[int], column: int) -> bool:
    """Whether the model's logits for this row are those of that column."""
    ids = torch.tensor([row])
    own, every = Wrapper(model).logits(ids), _EveryToken(model).logits(ids)
    return (
        every.ndim == 3
        and bool((every[0] - own).abs().sum(dim=-1).argmin() == column % len(row))
        and torch.allclose(every[:, column], own, rtol=1e-3, atol=1e-4)
    )


def _padding_ids(model: Any) -> list[int]:
    named = (getattr(config, "pad_token_id", None) for config in (model.config, inspection.text_config(model)))
    return [own for own in named if isinstance(own, int) and 0 <= own < inspection.text_config(model).vocab_size]


def _ordinary_row(model: Any) -> list[int]:
    return [own for own in inspection.valid_ids(model, [_ROW])[0].tolist() if own not in _padding_ids(model)]


def _skipped_id(model: Any) -> int | None:
    return next((own for own in _padding_ids(model) if _reads(model, [*_ordinary_row(model), own], -2)), None)


def _other_for(model: Any) -> Recipe | None:
    try:
        wrapper = _EveryToken(model)
        is_causal = _reads(model, _ordinary_row(model), -1) and not behaviour.sees_ahead(
            behaviour.probe(wrapper), wrapper
        )
    except Exception:  # it has no such head, or one that pools by itself
        return None
    return (
        classifiers.for_causal_bodies(classification.TASK, _AUTO_CLASS, _EveryToken, _skipped_id) if is_causal else None
    )


RECIPE = classifiers.for_encoders(
    classification.TASK,
    _AUTO_CLASS,
    other_for=_other_for,
    wrapper=_Pooled,
    mark_token_sets=token_sets.mark_steps_before_pooling,
)
