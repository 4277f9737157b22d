"""Running sums of token losses."""

import math

import numpy as np

from onnxloss.notices import warn

_LARGEST_EXPONENT = 709  # past this, exp overflows a float64
_FEWEST_TOKENS_TO_JUDGE = 8
_NEAR_UNIFORM = 0.9


def exp(value: float) -> float:
    """Infinity where `math.exp` would raise."""
    return math.inf if value > _LARGEST_EXPONENT else math.exp(value)


class Totals:
    """Count, mean and standard error of a stream of values, in float64."""

    def __init__(self) -> None:
        self.count = 0
        self.sum = 0.0
        self._sum_of_squares = 0.0

    def add(self, values: np.ndarray) -> None:
        values = values.astype(np.float64)
        self.count += len(values)
        self.sum += float(values.sum())
        self._sum_of_squares += float(np.square(values).sum())

    @property
    def mean(self) -> float:
        return self.sum / self.count

    @property
    def mean_square(self) -> float:
        return self._sum_of_squares / self.count

    @property
    def stderr(self) -> float | None:
        """Of the mean, taking the values as independent: sqrt(variance / (count - 1))."""
        if self.count < 2:
            return None
        variance = max(self.mean_square - self.mean * self.mean, 0)
        return math.sqrt(variance / (self.count - 1))


def warn_if_guessing(nll: float, tokens: int, vocab_size: int) -> None:
    """A model that gives every id the same probability has a loss of log(vocab_size)."""
    uniform_loss = math.log(vocab_size)
    if tokens >= _FEWEST_TOKENS_TO_JUDGE and nll / tokens > _NEAR_UNIFORM * uniform_loss:
        warn(
            f"The loss, {nll / tokens:.2f}, is near or above that of a uniform guess, {uniform_loss:.2f}. "
            "Check that the tokenizer is the model's own, and that the model is trained."
        )
