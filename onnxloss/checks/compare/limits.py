"""What a model must stay within for its comparison to pass."""

import dataclasses
import math
from dataclasses import dataclass
from numbers import Real

from onnxloss.checks.compare.comparison import Comparison
from onnxloss.errors import OnnxLossError
from onnxloss.scoring.wording import figure_name


@dataclass(frozen=True)
class Limits:
    max_ppl_increase: float | None = None  # percent
    max_kl: float | None = None  # of the mean

    def __post_init__(self) -> None:
        for flag, limit in (("--max-ppl-increase", self.max_ppl_increase), ("--max-kl", self.max_kl)):
            if limit is not None and (not isinstance(limit, Real) or math.isnan(limit)):
                raise OnnxLossError(f"{flag} must be a number, not {limit!r}.")

    def judge(self, comparison: Comparison) -> Comparison:
        """Each test is written so that a figure of NaN fails it."""
        failures = list(comparison.failures)
        if self.max_ppl_increase is not None and comparison.perplexity_ratio is not None:
            increase = 100 * (comparison.perplexity_ratio - 1)
            if not increase <= self.max_ppl_increase:
                figure = figure_name("Perplexity", comparison.task)
                failures.append(f"{figure} rose by {increase:.3f}%, past the limit of {self.max_ppl_increase:g}%.")
        if self.max_kl is not None and comparison.kl_mean is not None:
            kl = comparison.kl_mean + (comparison.kl_unshared or 0)
            if not kl <= self.max_kl:
                remark = " with the ids that only one model has" if comparison.kl_unshared else ""
                failures.append(f"The mean KL divergence is {kl:.3g}{remark}, past the limit of {self.max_kl:g}.")
        return dataclasses.replace(comparison, passed=not failures, failures=failures, **vars(self))
