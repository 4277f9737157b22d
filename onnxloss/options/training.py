"""The settings of a training run. docs/training.md explains each."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from onnxloss.errors import OnnxLossError, check_choice, check_count
from onnxloss.notices import warn
from onnxloss.options.group import Flag, Group
from onnxloss.options.reading import ChatOptions

_SMALLEST_COUNTS = {"steps": 1, "batch_size": 1, "block": 2, "accumulate": 1, "warmup": 0, "save_every": 1, "seed": 0}
_UPPER_LIMITS = {"lr": math.inf, "weight_decay": math.inf, "clip": math.inf, "held_out": 1}
_DEFAULT_WARMUP_SHARE = 0.05


@dataclass(frozen=True, kw_only=True)
class TrainableOptions(Group):
    trainable: Annotated[
        str | list[str] | None,
        Flag(
            "Train only the parameters whose names match, such as '*.mlp.*'. Repeat it for several patterns.",
            typed=list[str],
        ),
    ] = None

    @property
    def patterns(self) -> list[str]:
        return [self.trainable] if isinstance(self.trainable, str) else list(self.trainable or ())


@dataclass(frozen=True, kw_only=True)
class TrainSettings(TrainableOptions, ChatOptions):
    steps: Annotated[int | None, Flag("How many optimizer steps to take. Default: one pass over the text.")] = None
    lr: Annotated[float, Flag("The learning rate at the end of the warm-up.")] = 5e-5
    batch_size: Annotated[int, Flag("How many blocks make a batch.")] = 2
    block: Annotated[
        int | None,
        Flag(
            "The text is cut into blocks of this many tokens. Default: up to 128. With --chat, a block is one "
            "conversation, of up to 2,048. For a classifier it is one row, of up to 512."
        ),
    ] = None
    accumulate: Annotated[int, Flag("Add up the gradients of this many batches for each step.")] = 1
    warmup: Annotated[int | None, Flag("Over how many steps the learning rate rises. Default: 5% of the steps.")] = None
    schedule: Annotated[str, Flag("The learning rate after the warm-up: linear (falling to 0) or constant.")] = "linear"
    weight_decay: Annotated[float, Flag("The weight decay of the AdamW optimizer.")] = 0.0
    clip: Annotated[float, Flag("Scale the gradients down to at most this norm. 0 turns that off.")] = 1.0
    held_out: Annotated[float, Flag("The share of the text to leave out of training, and to measure the model on.")] = (
        0.05
    )
    save_every: Annotated[
        int | None, Flag("Save a checkpoint every this many steps. Default: about every 30 seconds.")
    ] = None
    seed: Annotated[int, Flag("The seed for shuffling the blocks.")] = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.refuse_turns_of_text()
        for name, least in _SMALLEST_COUNTS.items():
            check_count(name, getattr(self, name), least)
        check_choice("schedule", self.schedule, ("linear", "constant"))
        for name, limit in _UPPER_LIMITS.items():
            if not 0 <= getattr(self, name) < limit:
                raise OnnxLossError(f"{name} must be at least 0 and below {limit}, not {getattr(self, name)}.")

    def warn_of_unused(self, names: Sequence[str], where: str) -> None:
        """For each of these settings that is not at its default."""
        for name in names:
            if getattr(self, name) != getattr(TrainSettings, name):
                warn(f"--{name.replace('_', '-')} has no effect {where}.")

    def learning_rate(self, step: int) -> float:
        """For a step counted from 0. It rises to `lr` over the warm-up, and then stays or falls towards 0.

        Without a known number of steps there is no end to fall towards, and by default no warm-up.
        """
        warmup = math.ceil(_DEFAULT_WARMUP_SHARE * (self.steps or 0)) if self.warmup is None else self.warmup
        if step < warmup:
            return self.lr * (step + 1) / warmup
        if self.schedule == "constant" or not self.steps:
            return self.lr
        return self.lr * (self.steps - step) / (self.steps - warmup)
