"""Running sums of token losses."""

import math

import numpy as np

from onnxloss.errors import warn

_ENOUGH_TO_JUDGE = 8
_NEAR_UNIFORM = 0.9


def exp(value: float) -> float:
    return math.inf if value > 709 else math.exp(value)


class Totals:
    """Count, mean and standard error of a stream of values, in float64."""

    def __init__(self) -> None:
        self.count = 0
        self.sum = 0.0
        self._squares = 0.0

    def add(self, values: np.ndarray) -> None:
        wide = values.astype(np.float64)
        self.count += len(wide)
        self.sum += float(wide.sum())
        self._squares += float(np.square(wide).sum())

    @property
    def mean(self) -> float:
        return self.sum / self.count

    @property
    def mean_square(self) -> float:
        return self._squares / self.count

    @property
    def stderr(self) -> float | None:
        if self.count < 2:
            return None
        return math.sqrt(max(self.mean_square - self.mean * self.mean, 0) / (self.count - 1))


def warn_if_guessing(nll: float, tokens: int, vocab_size: int) -> None:
    uniform = math.log(vocab_size)
    if tokens >= _ENOUGH_TO_JUDGE and nll / tokens > _NEAR_UNIFORM * uniform:
        warn(
            f"The loss, {nll / tokens:.2f}, is near or above that of a uniform guess, {uniform:.2f}. "
            "Check that the tokenizer is the model's own, and that the model is trained."
        )
