"""What a recipe is: all in which exporting one kind of model differs from another."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch

from onnxloss.exporters.load.behaviour import Behaviour
from onnxloss.exporters.load.hf_tokenizer import Found
from onnxloss.row_answer import RowAnswer
from onnxloss.scoring.tasks.task import Task


@dataclass(frozen=True)
class Shortcut:
    """Something that the runner tries, and gives up if it changes a loss."""

    without: Mapping[str, bool]  # the `Capabilities` that turn it off
    note: str  # for the manifest, if it is given up


@dataclass(frozen=True, kw_only=True)
class Recipe:
    task: Task
    auto_class: Callable[[Any, bool], Any]  # from a config, and whether its other modalities are needed too
    # Where one task has two recipes: for a model that needs the other, that one.
    other_for: Callable[[torch.nn.Module], "Recipe | None"] = lambda model: None
    refuse_untrained: Callable[[torch.nn.Module], None] = lambda model: None
    exact_modules: Callable[[torch.nn.Module], list[str]] = lambda model: []  # which no precision rounds
    observe: Callable[[torch.nn.Module], Behaviour]
    context_length: Callable[[torch.nn.Module], int | None]

    # From what was found and the two languages, the tokenizer to store and the `ModelFacts` that it gives.
    prepare_tokenizer: Callable[[Found, str | None, str | None], tuple[Found, dict[str, Any]]]
    save_tokenizer: Callable[[Any, Path], None] = lambda tokenizer, folder: None  # more than transformers does

    wrapper: Callable[[torch.nn.Module], torch.nn.Module]  # what is traced
    example: Callable[[torch.Tensor, Behaviour], dict[str, Any]]  # the wrapper's arguments, around some ids
    axes: list[list[str]]  # the names of the axes of its first arguments
    marks_attention: bool = False  # that is tried first
    mark_token_sets: Callable[[ir.Model], None] = lambda core: None
    shortcut: Shortcut | None = None

    answer_row: Callable[..., RowAnswer]  # takes the model, the precisions to round to, and `Tensors.for_pytorch`'s row
