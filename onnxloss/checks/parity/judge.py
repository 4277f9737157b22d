"""Run a reference's cases through model.onnx and through the runner, and judge the differences."""

import dataclasses
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from onnxloss.checks.parity import ties, tolerances
from onnxloss.checks.parity.model_onnx import ModelOnnx
from onnxloss.checks.parity.reference import Reference
from onnxloss.errors import MachineError, OnnxLossError, OutOfMemoryError
from onnxloss.graph import precision
from onnxloss.graph.precision.weight_format import Tolerance
from onnxloss.options.models import RunOptions
from onnxloss.runtime.backends.backend import Backend
from onnxloss.runtime.runner import Runner
from onnxloss.runtime.session import Session
from onnxloss.scoring.engine import Engine
from onnxloss.scoring.tasks.task import SHARED_PREFIXES
from onnxloss.scoring.tensors import Tensors
from onnxloss.store.manifest import MODEL_FILE, Manifest

TokenLosses = Callable[[Tensors], np.ndarray]  # gives [batch, sequence]

_WIDEST_WITH_PAST = 600  # tokens; wider cases are not run again in two calls


@dataclass(frozen=True)
class WorstToken:
    row: int
    column: int
    expected: float
    found: float


@dataclass(frozen=True)
class CaseResult:
    name: str
    error: float  # infinite for a case that could not run
    tolerance: float
    passed: bool
    detail: str | None = None
    graph: str | None = None  # "model.onnx" or "runner"
    provider: str | None = None
    case: int | None = None  # its index in the reference
    worst: WorstToken | None = None
    tokens_after_ties: int = 0  # those that checks/parity/ties.py judged
    target_count: int = 0


def check_folder(
    folder: Path,
    manifest: Manifest,
    options: RunOptions,
    reference: Reference,
    tolerance: Tolerance,
    tuned_for: Backend | None = None,
) -> list[CaseResult]:
    """Both ways of running a folder, one after the other, so that one copy of the weights is loaded at a time."""
    results = check_model_onnx(folder, manifest, options, reference, tolerance)
    return results + check_runner(Runner(folder, manifest, options, tuned_for), reference, tolerance)


def check_model_onnx(
    folder: Path, manifest: Manifest, options: RunOptions, reference: Reference, tolerance: Tolerance
) -> list[CaseResult]:
    """model.onnx in a bare session, as its users run it."""
    options = where_model_onnx_runs(manifest, options)
    judge = Judge(reference, tolerance, MODEL_FILE, options.provider)
    graph = ModelOnnx(Session(folder / MODEL_FILE, options), manifest.options.shift)
    run = graph.row_by_row if manifest.capabilities.one_row else graph.in_one_call
    # Without that input, model.onnx takes all token types for 0. The runner takes them either way.
    can_be_fed = [
        case.tensors.token_types is None or "token_type_ids" in graph.session.inputs for case in reference.cases
    ]
    results = [judge.case(index, run) for index in np.flatnonzero(can_be_fed).tolist()]
    if manifest.options.with_past:
        # Past a rotary switch, the first call's keys would have been made with the other frequencies.
        widest = min(_WIDEST_WITH_PAST, manifest.model.length_switch or _WIDEST_WITH_PAST)
        run = graph.in_two_calls
        for index, case in enumerate(reference.cases):
            width = case.tensors.ids.shape[1]
            if 2 < width <= widest:
                unscored_column = width // 2 if manifest.options.shift else 0
                results.append(judge.case(index, run, ", past state", unscored_column))
    return results


def where_model_onnx_runs(manifest: Manifest, options: RunOptions) -> RunOptions:
    """Some of our formats' model.onnx is made for the CPU. Elsewhere, only the runner has products that will run."""
    needs_cpu = precision.of(manifest).to_standard_operators and not manifest.source.attached
    return options.on_cpu() if needs_cpu else options


def check_runner(runner: Runner, reference: Reference, tolerance: Tolerance) -> list[CaseResult]:
    """The body and the head, with each case batched as scoring would batch it."""
    engine = Engine(runner)
    judge = Judge(reference, tolerance, "runner", runner.options.provider)

    def run(batch: Tensors) -> np.ndarray:
        return engine.loss(batch).token_loss

    results = [judge.case(index, run) for index in range(len(reference.cases))]
    # Once more with a row for each text, and all of them in one batch however much padding that takes.
    engine.layout = dataclasses.replace(engine.layout, packed=False, max_padding=1)
    for index, case in enumerate(reference.cases):
        if case.name == SHARED_PREFIXES:
            results.append(judge.case(index, run, ", unpacked"))
    return results


def raise_unless_passed(results: list[CaseResult]) -> None:
    for result in results:
        if not result.passed:
            too_far = f"is off by {result.error:.2g}, past the tolerance of {result.tolerance:.2g}"
            raise OnnxLossError(f"{result.name}: {result.detail or too_far}")


@dataclass(frozen=True)
class Judge:
    """Judges one graph on one provider."""

    reference: Reference
    tolerance: Tolerance
    graph: str
    provider: str

    def case(self, index: int, run: TokenLosses, remark: str = "", unscored_column: int | None = None) -> CaseResult:
        """`unscored_column` is one that has no prediction before it."""
        case = self.reference.cases[index]
        expected = self.reference.losses[index].copy()
        if unscored_column is not None:
            expected[:, unscored_column] = 0
        target_count = int(case.tensors.counted.sum())
        allowed = tolerances.allowed(self.tolerance, target_count)
        result = functools.partial(
            CaseResult,
            name=f"{self.graph} on {self.provider}: {case.name}{remark}",
            tolerance=allowed,
            graph=self.graph,
            provider=self.provider,
            case=index,
            target_count=target_count,
        )
        try:
            found = run(case.tensors)
        except OutOfMemoryError as shortage:  # its own advice names flags that a check does not have
            raise OutOfMemoryError(
                f"Out of memory while checking {self.graph} on {self.provider} ({case.name}). That is no fault of the "
                "model. Free some memory, or choose another --provider. `check` also takes a smaller --max-length."
            ) from shortage
        except MachineError:
            raise
        except OnnxLossError as failure:
            return result(error=math.inf, passed=False, detail=str(failure))
        gaps = np.abs(case.tensors.as_judged(found) - case.tensors.as_judged(expected))
        differences = np.nan_to_num(gaps, nan=math.inf, posinf=math.inf)
        tokens_after_ties = self._discount_ties(index, differences)
        error = tolerances.error(self.tolerance, differences, target_count)
        row, column = map(int, np.unravel_index(differences.argmax(), differences.shape))
        worst = WorstToken(row, column, float(expected[row, column]), float(found[row, column]))
        return result(error=error, passed=error <= allowed, worst=worst, tokens_after_ties=tokens_after_ties)

    def _discount_ties(self, index: int, differences: np.ndarray) -> int:
        batch, count = self.reference.cases[index].tensors, 0
        for tied in self.reference.tied_rows:
            if (tied.case, tied.precision) != (index, self.tolerance.rounded_as):
                continue
            real_tokens = (tied.row, batch.is_real[tied.row])
            errors, rounding = differences[real_tokens], self.reference.rounding[tied.precision]
            count += ties.discount(errors, batch.counted[real_tokens], tied.ties, self.tolerance.value, rounding)
            differences[real_tokens] = errors
        return count
