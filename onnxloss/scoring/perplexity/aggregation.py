"""The ways in which protocols turn token losses into one perplexity."""

from collections.abc import Sequence

import numpy as np

from onnxloss.scoring.perplexity.totals import DOCUMENT, Totals, exp
from onnxloss.scoring.perplexity.windows import Windowing


class TokenMean:
    """perplexity = exp(total loss / targets). Every target has the same weight."""

    def __init__(self, windowing: Windowing, stderr_units: Sequence[str]) -> None:
        self.windowing = windowing
        self.token_losses = Totals(stderr_units)

    def add(self, losses: np.ndarray, document: int) -> None:
        """Take in the losses of the next request."""
        self.token_losses.add(losses, document)

    @property
    def loss(self) -> float:
        return self.token_losses.mean

    @property
    def perplexity(self) -> float:
        return exp(self.loss)

    @property
    def perplexity_stderr(self) -> float | None:
        """To first order, an error e in the loss is an error of perplexity * e."""
        stderr = self.token_losses.stderr
        return None if stderr is None else self.perplexity * stderr

    @property
    def stderr_unit(self) -> str | None:
        return self.token_losses.stderr_unit


class WeightedWindowMean(TokenMean):
    """The transformers guide's: it weights each window's mean loss by its unmasked labels minus one.

        loss = sum(weight * window's mean loss) / sum(weight)

    The weight is the window's number of targets, minus 1 if it overlaps the window before.
    """

    def __init__(self, windowing: Windowing, stderr_units: Sequence[str]) -> None:
        super().__init__(windowing, stderr_units)
        self._weighted_sum = 0.0
        self._total_weight = 0

    def add(self, losses: np.ndarray, document: int) -> None:
        overlaps = self.token_losses.count > 0 and self.windowing.stride < self.windowing.window
        weight = len(losses) - 1 if overlaps else len(losses)
        self._weighted_sum += float(losses.mean(dtype=np.float64)) * weight
        self._total_weight += weight
        super().add(losses, document)

    @property
    def loss(self) -> float:
        return self._weighted_sum / self._total_weight


class MeanOfPerplexities(TokenMean):
    """The `evaluate` library's: the arithmetic mean of each text's own perplexity."""

    def __init__(self, windowing: Windowing, stderr_units: Sequence[str]) -> None:
        super().__init__(windowing, stderr_units)
        self._perplexities = Totals()

    def add(self, losses: np.ndarray, document: int) -> None:
        self._perplexities.add(np.array([exp(float(losses.mean(dtype=np.float64)))]))
        super().add(losses, document)

    @property
    def perplexity(self) -> float:
        return self._perplexities.mean

    @property
    def perplexity_stderr(self) -> float | None:
        return self._perplexities.stderr

    @property
    def stderr_unit(self) -> str | None:
        return None if self.perplexity_stderr is None else DOCUMENT
