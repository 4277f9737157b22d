"""How far a graph's token losses may be from PyTorch's. docs/parity.md has the measurements behind the numbers."""

import dataclasses
import math

import numpy as np

from onnxloss.checks.parity.reference import Reference
from onnxloss.graph.precision import fp32
from onnxloss.graph.precision.weight_format import Tolerance, WeightFormat
from onnxloss.row_answer import TIMES_ROUNDING_ERROR


def roundings(*formats: WeightFormat) -> list[str]:
    """The precisions whose rounding a reference must measure, to serve for these formats."""
    return list(dict.fromkeys(filter(None, (own.against_pytorch.rounded_as for own in (fp32.FORMAT, *formats)))))


def for_reference(least: Tolerance, reference: Reference) -> Tolerance:
    """A few times what rounding does to PyTorch's own answers. Quantising is no rounding, and keeps its fixed bound."""
    if least.rounded_as is None:
        return least
    return dataclasses.replace(
        least, value=max(least.value, TIMES_ROUNDING_ERROR * reference.rounding[least.rounded_as])
    )


def error(tolerance: Tolerance, differences: np.ndarray, target_count: int) -> float:
    """`differences` is [batch, sequence], and 0 where there is no target."""
    if tolerance.measure == "max":
        return float(differences.max())
    return float(differences.sum() / max(target_count, 1))


def allowed(tolerance: Tolerance, target_count: int) -> float:
    """A mean of few tokens scatters more, so it may reach value * (1 + 3 / sqrt(targets))."""
    if tolerance.measure == "max":
        return tolerance.value
    return tolerance.value * (1 + 3 / math.sqrt(max(target_count, 1)))
