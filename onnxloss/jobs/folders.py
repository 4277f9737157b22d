"""Two steps that every job which writes a folder shares."""

import dataclasses
from pathlib import Path

import onnx_ir as ir

from onnxloss.checks.parity import CaseResult
from onnxloss.graph import onnx_io, public
from onnxloss.store.manifest import CORE_FILE, MODEL_FILE, Manifest


def write_graphs(folder: Path, core: ir.Model, manifest: Manifest) -> None:
    """Write model.onnx, its weights and the core. This takes `core` apart."""
    model = public.build(core, manifest)
    onnx_io.save(model, folder / MODEL_FILE, manifest.options.single_file)
    onnx_io.save_core(core, model, folder / CORE_FILE)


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
    return dataclasses.replace(manifest, parity=summary)
