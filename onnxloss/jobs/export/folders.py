"""Steps that every job which writes a folder shares."""

import dataclasses
import json
from pathlib import Path

import onnx_ir as ir

from onnxloss.checks.devices import proof
from onnxloss.checks.parity import judge, ties, tolerances
from onnxloss.checks.parity.judge import CaseResult
from onnxloss.checks.parity.reference import Reference
from onnxloss.errors import OnnxLossError, reworded
from onnxloss.graph import onnx_io, precision
from onnxloss.options.models import RunOptions
from onnxloss.runtime import backends
from onnxloss.runtime.backends import cuda
from onnxloss.runtime.runner import Runner
from onnxloss.scoring import tasks
from onnxloss.store.manifest import CORE_FILE, MODEL_FILE, Manifest

LIMITS_KEY = "onnxloss.limits"  # in model.onnx's metadata, which quantisers keep, so that `attach` need not guess them


def write_graphs(folder: Path, core: ir.Model, manifest: Manifest) -> None:
    """Write model.onnx, its weights and the core. This takes `core` apart."""
    model = tasks.named(manifest.model.task).build_model_onnx(core, manifest)
    limits = {"context": manifest.model.context, "length_switch": manifest.model.length_switch}
    model.metadata_props[LIMITS_KEY] = json.dumps(limits)
    onnx_io.save(model, folder / MODEL_FILE, manifest.options.single_file)
    onnx_io.save_core(core, model, folder / CORE_FILE)


def prove_again(folder: Path, manifest: Manifest, run: RunOptions, reference: Reference) -> Manifest:
    """Check a model in its final precision and on its provider, once it has been proved in fp32 on the CPU."""
    stored = precision.of(manifest)

    def explained(error: OnnxLossError) -> OnnxLossError:
        if not backends.of(run).is_device:
            return OnnxLossError(f"This model is right in fp32 but not in {stored.name}: {error}")
        return OnnxLossError(
            f"This model is right in fp32 on the CPU, but not in {stored.name} on {run.provider}: "
            f"{str(error).rstrip('.')}. Export it without --provider. `onnxloss check --provider {run.provider}` then "
            "shows every difference."
        )

    with reworded(explained):
        tolerance = tolerances.for_reference(stored.against_pytorch, reference)
        tuned_for = proof.best_backend(Runner(folder, manifest, run)) if backends.of(run).is_device else None
        results = judge.check_folder(folder, manifest, run, reference, tolerance, tuned_for)
        judge.raise_unless_passed(results)
    return with_parity(manifest, results)


def prove_in_real_halves(folder: Path, manifest: Manifest, run: RunOptions, reference: Reference) -> None:
    """A CPU computes an fp16 model in fp32. Give it the graphs that CUDA gets, and make it round as CUDA would."""
    tolerance = tolerances.for_reference(precision.of(manifest).against_pytorch, reference)
    fix = "Export it in fp32, or for a CPU in int8."
    with reworded(lambda error: OnnxLossError(f"This model would be wrong in a GPU's fp16: {error}. {fix}")):
        runner = Runner(folder, manifest, run, tuned_for=cuda.SIMULATED)
        judge.raise_unless_passed(judge.check_runner(runner, reference, tolerance))


def with_parity(manifest: Manifest, passed_results: list[CaseResult], against: str = "PyTorch") -> Manifest:
    """The manifest with a summary of its self-check."""
    worst = max(passed_results, key=lambda result: result.error)
    summary = {
        "passed": True,
        "against": against,
        "cases": len(passed_results),
        "worst_error": worst.error,
        "tolerance": worst.tolerance,
        "provider": worst.provider,
    }
    notes = manifest.notes + ties.notes([result.tokens_after_ties for result in passed_results])
    return dataclasses.replace(manifest, parity=summary, notes=list(dict.fromkeys(notes)))
