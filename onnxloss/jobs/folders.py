"""Steps that every job which writes a folder shares."""

import dataclasses
import shutil
from pathlib import Path

import onnx_ir as ir

from onnxloss.checks import parity
from onnxloss.checks.parity import CaseResult
from onnxloss.checks.reference import Reference
from onnxloss.errors import OnnxLossError
from onnxloss.graph import files, half, public
from onnxloss.jobs import quantise
from onnxloss.runtime.runner import Runner
from onnxloss.runtime.session import RunOptions
from onnxloss.store.manifest import CORE, MODEL, WEIGHTS, ExportOptions, Manifest


def write_graphs(folder: Path, core: ir.Model, record: Manifest) -> None:
    """Write model.onnx, its weights and the core. This takes `core` apart."""
    model = public.build(core, record)
    files.save(model, folder / MODEL, record.options.single_file)
    files.save_core(core, model, folder / CORE)


def convert(folder: Path, record: Manifest, options: ExportOptions, run: RunOptions, answers: Reference) -> Manifest:
    """Rewrite a proved fp32 folder in its final precision and form, and check it again."""
    original = folder / "fp32"
    shutil.copytree(folder, original, ignore=shutil.ignore_patterns(WEIGHTS))
    if (folder / WEIGHTS).exists():
        (folder / WEIGHTS).rename(original / WEIGHTS)
    core = files.load_core(original)
    if options.precision == "fp16":
        core = half.convert(core)
    if options.precision == "int8":
        core = quantise.to_int8(core, original, record, run)
    converted = dataclasses.replace(record, options=options)
    write_graphs(folder, core, converted)

    limit = parity.tolerance(options.precision, answers)
    try:
        results = insist(parity.check_public(folder, converted, run, answers, limit))
        results += insist(parity.check_runner(Runner(folder, converted, run), answers, limit))
    except OnnxLossError as error:
        raise OnnxLossError(f"This model is right in fp32 but not in {options.precision}: {error}") from error
    if options.precision != "fp32":
        drift = quantise.drift(Runner(original, record, run), Runner(folder, converted, run))
        converted = dataclasses.replace(converted, drift=drift)
    shutil.rmtree(original)
    return with_parity(converted, results)


def insist(results: list[CaseResult]) -> list[CaseResult]:
    for result in results:
        if not result.passed:
            gap = f"is off by {result.error:.2g}, past the tolerance of {result.tolerance:.2g}"
            raise OnnxLossError(f"{result.name}: {result.detail or gap}")
    return results


def with_parity(record: Manifest, results: list[CaseResult], against: str = "PyTorch") -> Manifest:
    worst = max(results, key=lambda result: result.error)
    measured = {"cases": len(results), "worst_error": worst.error, "tolerance": worst.tolerance}
    return dataclasses.replace(
        record, parity={"passed": True, "against": against, **measured, "provider": worst.provider}
    )
