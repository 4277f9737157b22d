"""Hold a comparison to the user's limits."""

import dataclasses

from onnxloss.checks.compare.comparison import Comparison
from onnxloss.options.scoring import Limits


def judge(comparison: Comparison, limits: Limits) -> Comparison:
    """Each test is written so that a figure of NaN fails it."""
    failures, most_rise, most_kl = list(comparison.failures), limits.max_ppl_increase, limits.max_kl
    if most_rise is not None and comparison.perplexity_ratio is not None:
        rise = 100 * (comparison.perplexity_ratio - 1)
        if not rise <= most_rise:
            failures.append(
                f"{comparison.figure_name('Perplexity')} rose by {rise:.3f}%, past the limit of {most_rise:g}%."
            )
    if most_kl is not None and comparison.kl_mean is not None:
        kl = comparison.kl_mean + (comparison.kl_unshared or 0)
        if not kl <= most_kl:
            remark = " with the ids that only one model has" if comparison.kl_unshared else ""
            failures.append(f"The mean KL divergence is {kl:.3g}{remark}, past the limit of {most_kl:g}.")
    return dataclasses.replace(
        comparison, passed=not failures, failures=failures, max_ppl_increase=most_rise, max_kl=most_kl
    )
