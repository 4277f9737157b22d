"""A pytest plugin. With ONLY_LISTED_SKIPS=1, as .ci/run sets it, a test that is skipped for another reason fails."""

import os

import pytest

# A part of each skip's message, and why CI may have it.
LISTED = {
    "ONNXLOSS_DATA is not set": "The public data sets are not in the repository. A quick form of each such test runs.",
    "needs an older transformers": "One environment has one version. `make test-lowest` runs it.",
    "has no AVX-512": "CI cannot choose its processor. The same source is tested for AVX2 and NEON.",
    "the plugin takes only Intel's CPUs": "CI cannot choose its processor. OpenVINO's own wheel runs the same tests.",
}


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return failed_unless_listed((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return failed_unless_listed((yield))


def failed_unless_listed(report):
    if (
        report.skipped
        and os.environ.get("ONLY_LISTED_SKIPS")
        and not any(own in str(report.longrepr) for own in LISTED)
    ):
        report.outcome = "failed"
        report.longrepr = f"Skipped for a reason that tests/support/skips.py does not list: {report.longrepr}"
    return report
