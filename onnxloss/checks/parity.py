"""Run the cases through each graph of a folder, and judge the differences."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from onnxloss.checks.cases import SHARED_PREFIXES, Case
from onnxloss.checks.reference import Reference
from onnxloss.errors import OnnxLossError
from onnxloss.runtime import bare
from onnxloss.runtime.runner import Runner
from onnxloss.runtime.session import RunOptions, Session
from onnxloss.scoring import tensors
from onnxloss.scoring.engine import Engine
from onnxloss.scoring.tensors import Tensors
from onnxloss.store.manifest import MODEL, Manifest

RUNNER = "runner"
# See docs/parity.md for the measurements behind these.
_FLOOR = {"fp32": 5e-5, "fp16": 2e-3}
_MARGIN = 8
_QUANTISED = {"int8": 0.25, "int4": 0.75}
_SUMS = 1e-5


@dataclass(frozen=True)
class Tolerance:
    value: float
    measure: str = "max"  # of the absolute differences between token losses: "max", or their "mean"


@dataclass(frozen=True)
class WorstToken:
    row: int
    column: int
    expected: float
    found: float


@dataclass(frozen=True)
class CaseResult:
    name: str
    error: float
    tolerance: float
    passed: bool
    detail: str | None = None
    graph: str | None = None
    provider: str | None = None
    case: int | None = None  # its index in the reference
    worst: WorstToken | None = None


def tolerance(precision: str, reference: Reference, tf32: bool = False) -> Tolerance:
    """A few times what rounding does to PyTorch's own answers; for quantised weights, a bound on the mean."""
    if precision in _QUANTISED:
        return Tolerance(_QUANTISED[precision], "mean")
    precision = "fp16" if tf32 else precision  # the same ten bits
    return Tolerance(max(_FLOOR[precision], _MARGIN * reference.rounding[precision]))


def check_public(
    folder: Path, manifest: Manifest, options: RunOptions, reference: Reference, limit: Tolerance
) -> list[CaseResult]:
    """model.onnx in a bare session."""
    session = Session(folder / MODEL, options)

    def one_call(t: Tensors) -> np.ndarray:
        outputs = bare.run(session, t.ids, t.mask, t.labels)
        _check_sums(outputs, t)
        return outputs["token_loss"]

    def whole(t: Tensors) -> np.ndarray:
        if not manifest.capabilities.one_row:
            return one_call(t)
        rows = zip(t.ids[:, None], t.mask[:, None], t.labels[:, None], strict=True)
        return np.concatenate([one_call(Tensors(*row)) for row in rows])

    def in_two_calls(t: Tensors) -> np.ndarray:
        cut = t.ids.shape[1] // 2
        first = bare.run(session, t.ids[:, :cut], t.mask[:, :cut], t.labels[:, :cut])
        second = bare.run(session, t.ids[:, cut:], t.mask, t.labels[:, cut:], first)
        return np.concatenate([first["token_loss"], second["token_loss"]], axis=1)

    judge = _Judge(reference, limit, MODEL, options.provider)
    results = [judge(index, whole) for index in range(len(reference.cases))]
    if manifest.options.with_past:
        for index, case in enumerate(reference.cases):
            width = case.tensors.ids.shape[1]
            if 2 < width <= min(600, manifest.model.length_switch or width):
                results.append(judge(index, in_two_calls, ", past state", unscored=width // 2))
    return results


def check_runner(runner: Runner, reference: Reference, limit: Tolerance) -> list[CaseResult]:
    """The tuned graph, with all cases of a kind laid out as scoring would lay them out."""
    engine = Engine(runner)
    judge = _Judge(reference, limit, RUNNER, runner.options.provider)

    def run(t: Tensors) -> np.ndarray:
        return tensors.loss(engine, t).token_loss

    results = [judge(index, run) for index in range(len(reference.cases))]
    # Whatever the padding, put the rows of these cases into one batch.
    engine.layout = dataclasses.replace(engine.layout, packed=False, padding=1)
    for index, case in enumerate(reference.cases):
        if case.name == SHARED_PREFIXES:
            results.append(judge(index, run, ", unpacked"))
    return results


@dataclass(frozen=True)
class _Judge:
    reference: Reference
    limit: Tolerance
    graph: str
    provider: str

    def __call__(
        self, index: int, run: Callable[[Tensors], np.ndarray], suffix: str = "", unscored: int = 0
    ) -> CaseResult:
        """`unscored` is a column that, like column 0, has no prediction before it."""
        case, expected = self.reference.cases[index], self.reference.losses[index].copy()
        expected[:, unscored] = 0
        name = f"{self.graph} on {self.provider}: {case.name}{suffix}"
        allowed = _allowed(self.limit, case)
        failure = CaseResult(name, math.inf, allowed, False, None, self.graph, self.provider, index)
        try:
            found = run(case.tensors)
        except OnnxLossError as error:
            return dataclasses.replace(failure, detail=str(error))
        errors = np.nan_to_num(np.abs(found - expected), nan=math.inf, posinf=math.inf)
        size = float(errors.max() if self.limit.measure == "max" else errors.sum() / _count(case))
        row, column = map(int, np.unravel_index(errors.argmax(), errors.shape))
        worst = WorstToken(row, column, float(expected[row, column]), float(found[row, column]))
        return dataclasses.replace(failure, error=size, passed=size <= allowed, worst=worst)


def _count(case: Case) -> int:
    return max(int(case.tensors.counted.sum()), 1)


def _allowed(limit: Tolerance, case: Case) -> float:
    """A mean of few tokens scatters more."""
    return limit.value * (1 + 3 / math.sqrt(_count(case))) if limit.measure == "mean" else limit.value


def _check_sums(outputs: dict[str, np.ndarray], t: Tensors) -> None:
    counts, sums = t.counted.sum(axis=1), outputs["token_loss"].sum(axis=1, dtype=np.float64)
    implied = {
        "token_count": counts.sum(),
        "sequence_count": counts,
        "loss": sums.sum() / max(counts.sum(), 1),
        "sequence_loss": sums / np.maximum(counts, 1),
    }
    for name, value in implied.items():
        if name not in outputs or not np.allclose(outputs[name], value, rtol=_SUMS, equal_nan=True):
            raise OnnxLossError(f"{name} is {outputs.get(name)}, and should be {value}.")
