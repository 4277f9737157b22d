"""Put a new classifier's head on a language model's body."""

import copy
from collections.abc import Sequence
from typing import Any

import torch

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
