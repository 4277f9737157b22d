"""The settings of a training run. docs/training.md explains each."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from onnxloss.errors import OnnxLossError, check_choice, check_count
from onnxloss.notices import warn
from onnxloss.scoring.chat.conversations import chosen_turns

_SMALLEST_COUNTS = {"steps": 1, "batch_size": 1, "block": 2, "accumulate": 1, "warmup": 0, "save_every": 1, "seed": 0}
_UPPER_LIMITS = {"lr": math.inf, "weight_decay": math.inf, "clip": math.inf, "held_out": 1}
_DEFAULT_WARMUP_SHARE = 0.05


@dataclass(frozen=True)
class TrainSettings:
    """Each field is a flag of `onnxloss train`. Unfinished runs store them by name."""

    steps: int | None = None
    lr: float = 5e-5
    batch_size: int = 2
    block: int | None = None
    accumulate: int = 1
    warmup: int | None = None
    schedule: str = "linear"
    weight_decay: float = 0.0
    clip: float = 1.0
    trainable: str | list[str] | None = None
    held_out: float = 0.05
    save_every: int | None = None
    seed: int = 0
    turns: str | None = None  # the corpus is conversations, and these turns count

    def __post_init__(self) -> None:
        for name, least in _SMALLEST_COUNTS.items():
            check_count(name, getattr(self, name), least)
        check_choice("schedule", self.schedule, ("linear", "constant"))
        for name, limit in _UPPER_LIMITS.items():
            if not 0 <= getattr(self, name) < limit:
                raise OnnxLossError(f"{name} must be at least 0 and below {limit}, not {getattr(self, name)}.")

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> "TrainSettings":
        keywords = dict(keywords)
        keywords["turns"] = chosen_turns(keywords.pop("chat", False), keywords.get("turns"))
        known = ["chat", *(field.name for field in dataclasses.fields(cls))]
        unknown = sorted(keywords.keys() - set(known))
        if unknown:
            raise OnnxLossError(f"Training has no setting {unknown[0]!r}. It has: {', '.join(known)}.")
        return cls(**keywords)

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
