"""How a masked model is examined and traced. Its task's graph.py lists its core's inputs."""

from typing import Any

import torch
import transformers

from onnxloss.errors import OnnxLossError
from onnxloss.exporters.load import behaviour, inspection
from onnxloss.exporters.load.behaviour import Behaviour
from onnxloss.exporters.recipes.recipe import Recipe
from onnxloss.exporters.reference import own_loss
from onnxloss.exporters.trace.wrapper import Wrapper, assume_same_sizes
from onnxloss.graph import token_sets
from onnxloss.graph.ops import BATCH_SEQUENCE
from onnxloss.scoring.tasks import masked


class MaskedWrapper(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor, token_type_ids: torch.Tensor | None = None
    ) -> torch.Tensor:
        types = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        for other in (attention_mask, *types.values()):
            assume_same_sizes(input_ids.shape, other.shape)
        return self.model(input_ids=input_ids, attention_mask=attention_mask, **types).logits


def observe(model: torch.nn.Module) -> Behaviour:
    wrapper = Wrapper(model)
    logits = behaviour.probe(wrapper)
    sizes = behaviour.vocab_sizes(model, logits)
    if not behaviour.sees_ahead(logits, wrapper):
        raise OnnxLossError(
            f"{type(model).__name__} takes no notice of the tokens after a mask, so it is no masked model here. If its "
            "config sets is_decoder, load it with AutoModelForCausalLM, or unset that."
        )
    own_loss.refuse_unless_cross_entropy(model)
    type_count = getattr(inspection.text_config(model), "type_vocab_size", 0)
    takes_types = "token_type_ids" in wrapper.keywords and isinstance(type_count, int)
    return Behaviour(*sizes, task_facts={"token_types": type_count if takes_types else 0})


def example(ids: torch.Tensor, observed: Behaviour) -> dict[str, Any]:
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    return inputs | {"token_type_ids": torch.zeros_like(ids)} if observed.task_facts["token_types"] else inputs


def context_length(model: torch.nn.Module) -> int | None:
    lengths = [inspection.context_length(model), inspection.longest_with_full_attention(model)]
    return min(filter(None, lengths), default=None)


RECIPE = Recipe(
    task=masked.TASK,
    auto_class=lambda *_: transformers.AutoModelForMaskedLM,
    observe=observe,
    context_length=context_length,
    prepare_tokenizer=lambda found, *_: (found, {"mask_token_id": getattr(found.tokenizer, "mask_token_id", None)}),
    wrapper=MaskedWrapper,
    example=example,
    axes=[BATCH_SEQUENCE] * 3,
    mark_token_sets=token_sets.mark_last_steps,
    answer_row=own_loss.answer_row,
)
