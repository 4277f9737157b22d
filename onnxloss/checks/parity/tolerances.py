"""How far a graph's token losses may be from PyTorch's. docs/parity.md has the measurements behind the numbers."""

import math
from dataclasses import dataclass

import numpy as np

from onnxloss.checks.parity.reference import Reference
from onnxloss.row_answer import TIMES_ROUNDING_ERROR

# All are in nats.
_SMALLEST_TOLERANCE = {"fp32": 5e-5, "fp16": 2e-3}
_QUANTISED_TOLERANCE = {"int8": 0.25, "int4": 0.75}


@dataclass(frozen=True)
class Tolerance:
    value: float
    measure: str = "max"  # what is judged, of the absolute differences between token losses: "max" or "mean"
    rounded_as: str | None = None  # the precision whose rounding, and so whose ties, it allows for

    def error(self, differences: np.ndarray, target_count: int) -> float:
        """`differences` is [batch, sequence], and 0 where there is no target."""
        if self.measure == "max":
            return float(differences.max())
        return float(differences.sum() / max(target_count, 1))

    def allowed(self, target_count: int) -> float:
        """A mean of few tokens scatters more, so it may reach value * (1 + 3 / sqrt(targets))."""
        if self.measure == "max":
            return self.value
        return self.value * (1 + 3 / math.sqrt(max(target_count, 1)))


def for_precision(precision: str, reference: Reference, tf32: bool = False) -> Tolerance:
    """A few times what rounding does to PyTorch's own answers; for quantised weights, a fixed bound on the mean."""
    if precision in _QUANTISED_TOLERANCE:
        return Tolerance(_QUANTISED_TOLERANCE[precision], "mean")
    if tf32:
        precision = "fp16"  # both keep ten bits of a number
    return Tolerance(
        max(_SMALLEST_TOLERANCE[precision], TIMES_ROUNDING_ERROR * reference.rounding[precision]), rounded_as=precision
    )
