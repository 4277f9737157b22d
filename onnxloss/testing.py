"""Parity inside a test suite."""

from typing import Any

from onnxloss.checks.parity.report import Report
from onnxloss.jobs.check import check


def assert_parity(model: Any, reference: Any = None, **options: Any) -> Report:
    """Fail with the whole report unless `model` matches PyTorch. Takes what `onnxloss.check` takes."""
    __tracebackhide__ = True
    report = check(model, reference, **options)
    if not report.passed:
        raise AssertionError(f"{report.verdict}\n\n{report}")
    return report
