"""The truth about one row of tokens, as exporters/ gives it and checks/ takes it."""

from dataclasses import dataclass, field

import numpy as np

TIMES_ROUNDING_ERROR = 8  # a difference counts as rounding up to this many times the largest that was measured


@dataclass(frozen=True)
class RowTies:
    """The choices in a row that rounding could turn. See exporters/reference/choices.py."""

    positions: list[int]  # of the targets that a token with a tie predicts
    moves: list[float]  # for every position, how far its loss moves when all those ties go the other way


@dataclass(frozen=True)
class RowAnswer:
    losses: np.ndarray  # [sequence]
    rounding: dict[str, float] = field(default_factory=dict)  # for a precision, the most that it moved a loss
    ties: dict[str, RowTies] = field(default_factory=dict)  # for each precision at which the row has some
