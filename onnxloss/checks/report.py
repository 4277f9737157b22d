"""The result of a parity check, for people, programs, CI systems and job summaries."""

import math
import re
from dataclasses import dataclass
from typing import Any
from xml.etree import ElementTree

from onnxloss.checks.parity import CaseResult

_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


@dataclass(frozen=True)
class Report:
    model: str
    precision: str
    measure: str  # "max" or "mean", of the absolute differences between token losses
    cases: list[CaseResult]
    notes: list[str]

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
        rows = self._table()
        widths = [max(len(row[column]) for row in rows) for column in range(4)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([*lines, "", *self._remarks(), self.verdict])

    def to_dict(self) -> dict[str, Any]:
        """A case that could not be measured has an error of null."""
        names = ("name", "error", "tolerance", "passed", "graph", "provider", "detail")
        cases = [{name: getattr(case, name) for name in names} for case in self.cases]
        for case in cases:
            case["error"] = case["error"] if math.isfinite(case["error"]) else None
        return {"passed": self.passed, **vars(self), "cases": cases}

    def to_markdown(self) -> str:
        header, *rows = ([_escape_markdown(cell) for cell in row] for row in self._table())
        table = [f"| {' | '.join(row)} |" for row in (header, ["---"] * 4, *rows)]
        remarks = [f"- {_escape_markdown(remark)}" for remark in self._remarks()]
        return "\n".join([f"### {_escape_markdown(self.verdict)}", "", *table, "", *remarks, ""])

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
        return _NOT_XML.sub("\ufffd", ElementTree.tostring(root, "unicode")) + "\n"

    def _table(self) -> list[list[str]]:
        return [["Case", f"Error ({self.measure})", "Tolerance", "Result"]] + [
            [case.name, f"{case.error:.1e}", f"{case.tolerance:.1e}", "ok" if case.passed else "FAILED"]
            for case in self.cases
        ]

    def _remarks(self) -> list[str]:
        """The notes, and the details of the three worst failures."""
        worst = sorted(self.failures, key=lambda case: -case.error)[:3]
        return [*(f"{case.name}. {case.detail}" for case in worst if case.detail), *self.notes]


def _escape_markdown(text: str) -> str:
    text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;").replace("\n", " ")
    return re.sub(r"([\\`*_\[\]|~$@#])", r"\\\1", text)
