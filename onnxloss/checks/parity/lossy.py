"""Tell a lossy graph from a broken one. Quantised weights are judged by mean errors. docs/parity.md has the figures.

Real text decides how lossy a graph may be. Random ids are harder on a quantised model, so those cases may be a few
times as far off as the real text was. A graph that is exact on text, and wrong on padding or length, gains nothing.
"""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from onnxloss.checks.parity.judge import CaseResult
from onnxloss.checks.parity.reference import Reference
from onnxloss.graph.precision.weight_format import Tolerance

_TIMES_THE_TEXTS_ERROR = 2
_ONE_TOKEN_MORE = 20  # a single token may be this many times further off than the mean


def for_trained_model(tolerance: Tolerance, share: float, reference: Reference, vocab_size: int) -> Tolerance:
    """It may lose `share` of what it knows, which is how far its loss on text lies below that of a blind guess."""
    losses = [
        own[case.tensors.counted] for case, own in zip(reference.cases, reference.losses, strict=True) if case.natural
    ]
    knowledge = math.log(vocab_size) - float(np.concatenate(losses).mean()) if losses else 0
    return dataclasses.replace(tolerance, value=max(tolerance.value, share * knowledge))


def judged(results: Sequence[CaseResult], reference: Reference, limit: float, is_the_users: bool) -> list[CaseResult]:
    """`results` are those of one provider. Each graph's gain a case that pools them, with no room for scatter.

    A limit that the user has set holds for random ids as it does for text.
    """
    judged_results = []
    for graph in dict.fromkeys(result.graph for result in results):
        own = [result for result in results if result.graph == graph]
        texts = [result for result in own if result.case is not None and reference.cases[result.case].natural]
        if is_the_users or not texts:
            judged_results += [*own, _pooled(own, "all cases together", limit)]
            continue
        of_text = _pooled(texts, "all real text", limit)
        error = min(of_text.error, limit)
        judged_results += [result if result in texts else _of_random_ids(result, error) for result in own] + [of_text]
    return judged_results


def _pooled(results: Sequence[CaseResult], name: str, limit: float) -> CaseResult:
    counted = [result for result in results if result.target_count]
    error = sum(own.error * own.target_count for own in counted) / sum(own.target_count for own in counted)
    graph, provider = results[0].graph, results[0].provider
    return CaseResult(f"{graph} on {provider}: {name}", error, limit, error <= limit, graph=graph, provider=provider)


def _of_random_ids(result: CaseResult, error_on_text: float) -> CaseResult:
    allowed = _TIMES_THE_TEXTS_ERROR * error_on_text * (1 + _ONE_TOKEN_MORE / max(result.target_count, 1))
    allowed = max(allowed, result.tolerance)
    return dataclasses.replace(result, tolerance=allowed, passed=result.error <= allowed)
