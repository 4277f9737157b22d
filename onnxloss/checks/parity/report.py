"""The result of a parity check, for people, programs, CI systems and job summaries."""

import math
import re
from dataclasses import dataclass
from typing import Any
from xml.etree import ElementTree

from onnxloss.checks.pages import job_summary
from onnxloss.checks.parity.judge import CaseResult
from onnxloss.columns import align_columns
from onnxloss.notices import Notice
from onnxloss.store.manifest import CAUSAL

_FORBIDDEN_IN_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")
_JSON_CASE_FIELDS = ("name", "error", "tolerance", "passed", "graph", "provider", "detail")
_FAILURES_IN_DETAIL = 3


@dataclass(frozen=True)
class Report:
    model: str
    precision: str
    measure: str  # "max" or "mean", of the absolute differences between token losses
    cases: list[CaseResult]
    notices: list[Notice]
    task: str = CAUSAL

    @property
    def notes(self) -> list[str]:
        return [notice.message for notice in self.notices]

    @property
    def passed(self) -> bool:
        return all(case.passed for case in self.cases)

    @property
    def failures(self) -> list[CaseResult]:
        return [case for case in self.cases if not case.passed]

    @property
    def verdict(self) -> str:
        if self.passed:
            return f"PASSED: {self.model} ({self.precision}) matches PyTorch in all {len(self.cases)} cases."
        share = f"{len(self.failures)} of {len(self.cases)}"
        return f"FAILED: {self.model} ({self.precision}) differs from PyTorch in {share} cases."

    def __str__(self) -> str:
        return "\n".join([*align_columns(self._table()), "", *self._remarks(), self.verdict])

    def to_dict(self) -> dict[str, Any]:
        """A case that could not be measured has an error of null."""
        cases = [{name: getattr(case, name) for name in _JSON_CASE_FIELDS} for case in self.cases]
        for case in cases:
            case["error"] = case["error"] if math.isfinite(case["error"]) else None
        notices = list(map(vars, self.notices))
        return {"passed": self.passed, **vars(self), "cases": cases, "notices": notices, "notes": self.notes}

    def to_markdown(self) -> str:
        return job_summary.to_markdown(self.verdict, self._table(), self._remarks())

    def to_junit(self) -> str:
        counts = {"tests": str(len(self.cases)), "failures": str(len(self.failures)), "errors": "0"}
        root = ElementTree.Element("testsuites", counts)
        suite = ElementTree.SubElement(root, "testsuite", counts, name=f"onnxloss check {self.model}")
        for case in self.cases:
            element = ElementTree.SubElement(suite, "testcase", name=case.name, classname="onnxloss.parity")
            if not case.passed:
                message = f"error {case.error:.3g}, tolerance {case.tolerance:.3g}"
                ElementTree.SubElement(element, "failure", message=message).text = case.detail
        ElementTree.SubElement(suite, "system-out").text = "\n".join(self.notes)
        return _FORBIDDEN_IN_XML.sub("\ufffd", ElementTree.tostring(root, "unicode")) + "\n"

    def _table(self) -> list[list[str]]:
        table = [["Case", f"Error ({self.measure})", "Tolerance", "Result"]]
        for case in self.cases:
            table.append([case.name, f"{case.error:.1e}", f"{case.tolerance:.1e}", "ok" if case.passed else "FAILED"])
        return table

    def _remarks(self) -> list[str]:
        """The details of the worst failures, and the notes."""
        worst = sorted(self.failures, key=lambda case: -case.error)[:_FAILURES_IN_DETAIL]
        details = [f"{case.name}. {case.detail}" for case in worst if case.detail]
        return details + self.notes
