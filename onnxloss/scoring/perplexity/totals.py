"""Running sums of token losses."""

import math
from collections.abc import Sequence

import numpy as np

from onnxloss.notices import tell

DOCUMENT, WINDOW, TOKEN = "document", "window", "token"  # what a standard error can take as independent

_LARGEST_EXPONENT = 709  # past this, exp overflows a float64
_ENOUGH_CLUSTERS = 10
_FEWEST_TOKENS_TO_JUDGE = 8
_NEAR_UNIFORM = 0.9


def exp(value: float) -> float:
    """Infinity where `math.exp` would raise."""
    return math.inf if value > _LARGEST_EXPONENT else math.exp(value)


def bits_per_byte(nats: float, byte_count: int) -> float:
    """NaN where the tokens stand for no text, as ids do without a tokenizer."""
    return nats / math.log(2) / byte_count if byte_count else math.nan


class _Clusters:
    """Sums over groups of values, each with a total S and a size n. They give the error of the mean m of all N:

        variance = groups / (groups - 1) * sum((S - m n)^2) / N^2

    A bootstrap that draws whole groups gives about the same. For groups of one, it is the usual formula.
    """

    def __init__(self) -> None:
        self.count = 0
        self._sums = np.zeros(3)  # of S^2, S n and n^2
        self._last = (0.0, 0)  # the last group's S and n

    def add_each(self, values: np.ndarray) -> None:
        self.count += len(values)
        self._sums += (np.square(values).sum(), values.sum(), len(values))

    def add(self, total: float, size: int, joins_last: bool = False) -> None:
        old_total, old_size = self._last if joins_last else (0.0, 0)
        self._last = total, size = old_total + total, old_size + size
        self.count += not joins_last
        self._sums += (
            total * total - old_total * old_total,
            total * size - old_total * old_size,
            size**2 - old_size**2,
        )

    def effective_count(self, size: int) -> float:
        """Their number, if they are of one size. It is near 1 if one of them holds nearly all."""
        return size * size / max(float(self._sums[2]), 1)

    def stderr(self, mean: float, size: int) -> float:
        spread = max(float(self._sums @ (1, -2 * mean, mean * mean)), 0)
        return math.sqrt(spread * self.count / (self.count - 1)) / size


class Totals:
    """Count, mean and standard error of a stream of values, in float64.

    The tokens of one document are alike, so they are not independent draws. The standard error takes as independent
    the first of `units` that there are several of. A handful may agree by chance, so then the next is tried too, and
    the larger error holds.
    """

    def __init__(self, units: Sequence[str] = (TOKEN,)) -> None:
        self.count = 0
        self.sum = 0.0
        self.sum_of_squares = 0.0
        self._units = units
        self._clusters = {unit: _Clusters() for unit in (DOCUMENT, WINDOW, TOKEN)}
        self._last_document: int | None = None

    def add(self, values: np.ndarray, document: int = 0) -> None:
        """Those of one window. The windows of a document come one after another."""
        values = values.astype(np.float64)
        total = float(values.sum())
        self.count += len(values)
        self.sum += total
        self.sum_of_squares += float(np.square(values).sum())
        self._clusters[TOKEN].add_each(values)
        self._clusters[WINDOW].add(total, len(values))
        self._clusters[DOCUMENT].add(total, len(values), joins_last=document == self._last_document)
        self._last_document = document

    @property
    def mean(self) -> float:
        return self.sum / self.count

    @property
    def stderr_unit(self) -> str | None:
        errors = self._errors()
        return max(errors, key=errors.__getitem__, default=None)

    @property
    def stderr(self) -> float | None:
        return max(self._errors().values(), default=None)

    def _errors(self) -> dict[str, float]:
        errors = {}
        for unit in self._units:
            clusters = self._clusters[unit]
            if clusters.count > 1:
                errors[unit] = clusters.stderr(self.mean, self.count)
            if clusters.effective_count(self.count) >= _ENOUGH_CLUSTERS:
                break
        return errors


def warn_if_guessing(nll: float, tokens: int, vocab_size: int) -> None:
    """A model that gives every id the same probability has a loss of log(vocab_size)."""
    uniform_loss = math.log(vocab_size)
    if tokens >= _FEWEST_TOKENS_TO_JUDGE and nll / tokens > _NEAR_UNIFORM * uniform_loss:
        tell(
            "near-uniform",
            f"The loss, {nll / tokens:.2f}, is near or above that of a uniform guess, {uniform_loss:.2f}. "
            "Check that the tokenizer is the model's own, and that the model is trained.",
        )
