"""Rewrite a proved folder in a lower precision, with loops, or as one file. Prove it, and measure its drift."""

import dataclasses
import pkgutil
import shutil
from pathlib import Path
from typing import Any

import numpy as np

from onnxloss import progress
from onnxloss.checks.parity import cases
from onnxloss.checks.parity.reference import Reference
from onnxloss.graph import onnx_io, precision
from onnxloss.jobs.export import folders
from onnxloss.jobs.export.calibration import Calibration, KeptModules, ids_for
from onnxloss.options.exporting import ExportOptions
from onnxloss.options.models import RunOptions
from onnxloss.runtime.runner import Runner
from onnxloss.scoring import tasks
from onnxloss.scoring.engine import Engine
from onnxloss.store.manifest import TOKENIZER_FILE, WEIGHTS_FILE, Manifest


def convert(
    folder: Path,
    fp32_manifest: Manifest,
    options: ExportOptions,
    run: RunOptions,
    reference: Reference,
    kept: KeptModules,
) -> Manifest:
    """`options` is the final form. `run` is the CPU. Returns the new manifest."""
    fp32_folder = _set_aside(folder)
    core = onnx_io.load_core(fp32_folder)
    stored = precision.named(options.precision)
    if not stored.is_exact and stored.convert is not None:
        progress.stage(f"Converting the weights to {options.precision}")
        calibration = Calibration(core, fp32_folder, fp32_manifest, run.mapped_on_cpu(), kept)
        core = pkgutil.resolve_name(stored.convert)(core, calibration)
    manifest = dataclasses.replace(fp32_manifest, options=options)
    folders.write_graphs(folder, core, manifest)

    if stored.proof_bytes is None:  # a CPU would hold 4 bytes a parameter
        run = run.mapped_on_cpu()
    progress.stage(f"Comparing the {manifest.precision} model with PyTorch")
    manifest = folders.prove_again(folder, manifest, run, reference)
    if stored.multiplies_fp16:
        progress.stage("Comparing it again, rounded as on a GPU")
        folders.prove_in_real_halves(folder, manifest, run, reference)
    if not stored.is_exact:
        progress.stage(f"Measuring what {options.precision} costs")
        fp32_losses = _prose_losses(fp32_folder, fp32_manifest, run.mapped_on_cpu())
        drift = _drift(fp32_losses, _prose_losses(folder, manifest, run), manifest)
        measured_on = "built-in text" if (folder / TOKENIZER_FILE).exists() else "random ids"
        manifest = dataclasses.replace(manifest, drift={"measured_on": measured_on, **drift})
    shutil.rmtree(fp32_folder)
    return manifest


def _set_aside(folder: Path) -> Path:
    """A copy of the folder inside itself. The weights are moved there rather than copied."""
    copy = folder / "fp32"
    shutil.copytree(folder, copy, ignore=shutil.ignore_patterns(WEIGHTS_FILE))
    if (folder / WEIGHTS_FILE).exists():
        (folder / WEIGHTS_FILE).rename(copy / WEIGHTS_FILE)
    return copy


def _prose_losses(folder: Path, manifest: Manifest, run: RunOptions) -> np.ndarray:
    facts, rows = manifest.model, (ids_for(text, folder, manifest) for text in cases.PROSE)
    samples = [tasks.named(facts.task).as_scored(ids, facts) or cases.of_one_text(ids, facts) for ids in rows]
    engine = Engine(Runner(folder, manifest, run))
    losses = [sample.as_judged(engine.loss(sample).token_loss)[sample.counted] for sample in samples]
    return np.concatenate(losses).astype(np.float64)


def _drift(fp32_losses: np.ndarray, losses: np.ndarray, manifest: Manifest) -> dict[str, Any]:
    changes = losses - fp32_losses
    drift = {"tokens": len(changes), "mean_token_loss_change": float(np.abs(changes).mean())}
    if tasks.named(manifest.model.task).predicts_text:
        drift["perplexity_change_percent"] = float(100 * np.expm1(changes.mean()))
    return drift
