"""Export a PyTorch model, and keep the folder only if it gives PyTorch's answers.

jobs/export_stages.py has the stages: load, trace, write, prove. They are tried with marked attention first, and
then with the model's own. fp16 and int8 are made from the proved fp32 folder, and proved again.

The fp32 proof runs on the CPU, so what a folder can do never depends on a device or its free memory. Another provider
sees only the finished folder.
"""

import dataclasses
import gc
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from onnxloss.checks.reference import Reference
from onnxloss.errors import OnnxLossError, check_count, require_torch
from onnxloss.graph.trainable import AdamW
from onnxloss.jobs import export_stages, folders, lower_precision
from onnxloss.jobs.export_stages import ExportJob
from onnxloss.runtime.providers import RunOptions, option_pairs
from onnxloss.store import hub, staging
from onnxloss.store.manifest import MANIFEST_FILE, ExportOptions, Manifest, write_manifest
from onnxloss.training import artifacts

log = logging.getLogger("onnxloss")


def export(
    model: Any,
    output: str | Path | None = None,
    *,
    precision: str = "fp32",
    opset: int = 18,
    position_ids: bool = False,
    logits: bool = False,
    with_past: bool = False,
    int32: bool = False,
    single_file: bool = False,
    for_training: bool = False,
    trainable: str | list[str] | None = None,
    tokenizer: Any = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    context: int | None = None,
    provider: str = "cpu",
    threads: int | None = None,
    provider_options: Mapping[str, object] | None = None,
) -> Path:
    """Export a Hub name, a transformers folder or a live model with its loss, and return the folder."""
    job = ExportJob(
        model=model,
        options=ExportOptions(precision, opset, position_ids, logits, with_past, int32, single_file, for_training),
        run=RunOptions(provider, threads, provider_options=option_pairs(provider_options)),
        tokenizer=tokenizer,
        revision=revision,
        trust_remote_code=trust_remote_code,
        context_length=context,
        trainable=artifacts.as_patterns(trainable),
    )
    destination = Path(output) if output is not None else Path(f"{_short_name(model)}-onnx")
    if isinstance(model, str | Path) and Path(model).is_dir() and Path(model).resolve() == destination.resolve():
        raise OnnxLossError(f"{destination} is the model to export, so it was left alone. Choose another -o.")
    with staging.staged_folder(destination) as folder:
        write(job, folder)
    return destination


def write(job: ExportJob, folder: Path) -> None:
    """Fill the empty `folder`."""
    _refuse_early(job)
    from onnxloss.exporters.quiet import quiet

    with quiet():
        manifest, reference = _write_proved_fp32(job, folder)
        if job.options.precision != "fp32" or job.options.single_file:
            manifest = lower_precision.convert(folder, manifest, job.options, job.run, reference)
        elif not job.run.find_provider().is_cpu:
            manifest = folders.prove_again(folder, manifest, job.run, reference)
    if job.options.for_training:
        trained = artifacts.write(folder, manifest, manifest.trainable, AdamW(), accumulating=False)
        manifest = dataclasses.replace(manifest, trainable=trained)
    write_manifest(folder, manifest)


def _short_name(model: Any) -> str:
    name = model if isinstance(model, str | Path) else getattr(model, "name_or_path", "")
    return Path(name).resolve().name if name else "model"


def _refuse_early(job: ExportJob) -> None:
    """All that can be known before the model is loaded."""
    job.options.validate()
    check_count("context", job.context_length, least=2)
    if job.trainable and not job.options.for_training:
        raise OnnxLossError("--trainable needs --for-training.")
    is_exported = isinstance(job.model, str | Path) and (Path(job.model) / MANIFEST_FILE).exists()
    if is_exported and not any(Path(job.model).glob("*.safetensors")):  # a fine-tuned folder is its own source
        raise OnnxLossError(f"{job.model} is already exported. To export it another way, name its source.")
    if job.revision is not None and hub.is_local(job.model):
        raise OnnxLossError("--revision picks a commit on the Hub, and this model is not from there. Leave it out.")
    if job.options.for_training:
        artifacts.require_runtime()
    job.run.ensure_usable()
    require_torch("Exporting")


def _write_proved_fp32(job: ExportJob, folder: Path) -> tuple[Manifest, Reference]:
    """Returns the folder's manifest, and the reference that it matched."""
    loaded = None
    notes: list[str] = []
    doubtful_lengths: list[int] = []
    for fused in (True, False):
        if loaded is None:
            loaded = export_stages.load(job)
        model_type = loaded.manifest.source.model_type
        try:
            traced = export_stages.trace(loaded, fused, notes)
            doubtful_lengths = traced.doubtful_lengths
            manifest, references = export_stages.write(folder, loaded, traced, job.options.precision)
            # PyTorch's copy of the weights goes before ONNX Runtime loads its own.
            loaded = None
            del traced
            gc.collect()
            return export_stages.prove(folder, manifest, job.run.on_cpu(), references)
        except export_stages.PathFailedError as failure:
            reason = str(failure)
        log.info("No %s path: %s", "fused" if fused else "plain", reason)
        notes = [f"Not fused: {reason}"]
    fix = "docs/architectures.md says how to adapt a model."
    if doubtful_lengths:
        longest = doubtful_lengths[0] - 1
        fix = (
            f"Its code takes another path on rows of over {longest:,} tokens. To avoid them, pass --context {longest}."
        )
    raise OnnxLossError(f"This {model_type} model cannot be exported right: {reason.rstrip('.')}. {fix}")
