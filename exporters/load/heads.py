"""Put a new classifier's head on a language model's body."""

import copy
from collections.abc import Sequence
from typing import Any

import tokenizers
import torch
import transformers

from onnxloss.errors import OnnxLossError, first_line
from onnxloss.exporters import recipes
from onnxloss.exporters.load import stored_weights


def with_new_head(model: Any, task: str, problem_type: str, names: Sequence[str], seed: int) -> torch.nn.Module:
    """As `from_pretrained` would give it. It shares the body's weights."""
    try:
        config = copy.deepcopy(model.config)
        config.id2label, config.label2id = dict(enumerate(names)), {name: index for index, name in enumerate(names)}
        config.problem_type = problem_type
        with torch.random.fork_rng(devices=[]):  # the user's random state must stay
            torch.manual_seed(seed)
            classifier = recipes.BY_TASK[task].auto_class(config, False).from_config(config, dtype=torch.float32)
    except (AttributeError, ValueError) as error:
        raise OnnxLossError(
            f"transformers has no head for {task} on {type(model).__name__}: {first_line(error)}"
        ) from error
    classifier.config.architectures = [type(classifier).__name__]
    report = classifier.base_model.load_state_dict(model.base_model.state_dict(), strict=False, assign=True)
    if lacking := [name for name in report.missing_keys if "pooler" not in name]:
        raise OnnxLossError(
            f"The classifier's body has weights that this model lacks: {stored_weights.list_some(lacking)}."
        )
    return classifier.requires_grad_(False).eval()


def for_lists_of_words(tokenizer: Any) -> Any:
    """One that splits a word in a list as it does in a text. A byte-level one must put a space in front of it."""

    def splits_alike(own: Any) -> bool:
        return own(["a", "b"], is_split_into_words=True).input_ids == own("a b").input_ids

    if not hasattr(tokenizer, "backend_tokenizer") or splits_alike(tokenizer):
        return tokenizer
    backend = copy.deepcopy(tokenizer.backend_tokenizer)
    steps = [step for step in (backend.normalizer, tokenizers.normalizers.Prepend(" ")) if step is not None]
    backend.normalizer = tokenizers.normalizers.Sequence(steps)
    # The general class, since a model's own one makes its normalizer anew whenever it is loaded.
    spaced = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, model_input_names=tokenizer.model_input_names, **tokenizer.special_tokens_map
    )
    return spaced if splits_alike(spaced) else tokenizer
