"""What a device's answers are compared with: PyTorch's, which an export stores, or else the CPU's."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from onnxloss.checks.parity import cases, judge, reference_file, tolerances
from onnxloss.checks.parity.reference import Reference
from onnxloss.errors import MachineError, OnnxLossError
from onnxloss.graph import precision
from onnxloss.graph.precision.weight_format import Tolerance
from onnxloss.options.models import RunOptions
from onnxloss.runtime.runner import Runner
from onnxloss.scoring.engine import Engine
from onnxloss.store.manifest import ANSWERS_FILE, Manifest, damaged

_TIMES_THE_CPUS_ERROR = 2
_LEAST_TOLERANCE = {"max": 1e-3, "mean": 0.1}  # nats. A device sums in another order, and has its own exp and sin.


@dataclass(frozen=True)
class Truth:
    reference: Reference
    tolerance: Tolerance
    is_stored: bool

    @property
    def source(self) -> str:
        return "PyTorch's" if self.is_stored else "the CPU's"


def store(folder: Path, manifest: Manifest, self_check: Reference) -> None:
    if precision.of(manifest).is_proved_on_pytorch:
        reference_file.save(dataclasses.replace(self_check, task=manifest.model.task), folder / ANSWERS_FILE)


def find(folder: Path, manifest: Manifest, options: RunOptions) -> Truth | None:
    """None for somebody else's graph that only a device can run."""
    tolerance = _tolerance(manifest)
    if (folder / ANSWERS_FILE).exists():
        try:
            stored = reference_file.load(folder / ANSWERS_FILE, tolerances.roundings(precision.of(manifest)))
        except OnnxLossError as error:
            raise damaged(folder / ANSWERS_FILE, "it does not hold a model's answers") from error
        return Truth(stored, tolerance, is_stored=True)
    own_cases = cases.for_self_check(manifest.model)
    try:
        engine = Engine(Runner(folder, manifest, options.mapped_on_cpu()))
        losses = [engine.loss(case.tensors).token_loss for case in own_cases]
    except OnnxLossError as error:
        if isinstance(error, MachineError) or not manifest.source.attached:
            raise
        return None
    return Truth(Reference(own_cases, losses, rounding={}), tolerance, is_stored=False)


def refuse_if_outdated(folder: Path, manifest: Manifest, options: RunOptions, truth: Truth) -> None:
    """Before a device is blamed: if the CPU differs too, the folder has changed since its answers were stored."""
    if not truth.is_stored:
        return
    shortest = slice(3)
    few = dataclasses.replace(truth.reference, cases=truth.reference.cases[shortest])
    results = judge.check_runner(Runner(folder, manifest, options.mapped_on_cpu()), few, truth.tolerance)
    if not all(result.passed for result in results):
        raise damaged(folder, f"neither {options.provider} nor the CPU gives the answers that it was exported with")


def _tolerance(manifest: Manifest) -> Tolerance:
    """From what the folder's own self-check allowed, and what it found."""
    stored = precision.of(manifest)
    if not stored.is_proved_on_pytorch:
        return Tolerance(_LEAST_TOLERANCE["mean"], "mean")
    own = stored.against_itself if manifest.source.attached else stored.against_pytorch
    bounds = [_LEAST_TOLERANCE[own.measure], _TIMES_THE_CPUS_ERROR * manifest.parity.get("worst_error", 0)]
    if own.measure == "max":
        bounds.append(stored.share_for_a_device * manifest.parity.get("tolerance", own.value))
    return dataclasses.replace(own, value=max(bounds))
