"""Export a PyTorch model, and keep the folder only if it gives PyTorch's answers.

jobs/export/export_stages.py has the stages. The model is loaded once. For a causal model, the other stages are tried
with marked attention first, and then with its own. A precision that rounds the weights is made from a proved fp32
folder, and proved again.

The proofs run on the CPU, so what a folder can do never depends on a device or its free memory. Another provider
sees only the finished folder.
"""

import contextlib
import dataclasses
import gc
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxloss import notices, progress
from onnxloss.checks.devices import answers
from onnxloss.checks.parity.reference import Reference
from onnxloss.errors import OnnxLossError, require_torch
from onnxloss.exporters.load.origin import Origin
from onnxloss.graph import onnx_io, precision
from onnxloss.graph.public.trainable import AdamW
from onnxloss.jobs.export import export_stages, folders, lower_precision, room
from onnxloss.jobs.export.calibration import KeptModules
from onnxloss.jobs.export.export_stages import Export
from onnxloss.options.exporting import ExportOptions
from onnxloss.options.group import keywords_of
from onnxloss.options.jobs import ExportJob
from onnxloss.runtime import backends
from onnxloss.scoring import tasks
from onnxloss.store import staging
from onnxloss.store.manifest import MANIFEST_FILE, QUANTISED, Manifest, write_manifest
from onnxloss.training import artifacts

log = logging.getLogger("onnxloss")
_NEW_OBJECTS_BETWEEN_COLLECTIONS = 100_000  # Python's default is 700


@dataclass(frozen=True)
class _ExportCall(ExportJob):
    model: Any
    output: str | Path | None = None


@keywords_of(_ExportCall)
def export(call: _ExportCall) -> Path:
    """Export a Hub name, a transformers folder, an adapter or a live model with its loss, and return the folder."""
    job = call.part(Export, origin=Origin.of(call.model, call))
    destination = Path(call.output) if call.output is not None else Path(f"{_short_name(job.origin)}-onnx")
    if not job.origin.is_live and job.origin.path.is_dir() and job.origin.path.resolve() == destination.resolve():
        raise OnnxLossError(f"{destination} is the model to export, so it was left alone. Choose another -o.")
    with progress.stages(job.progress), staging.staged_folder(destination) as folder:
        write(job, folder)
    return destination


@contextlib.contextmanager
def _fewer_collections() -> Iterator[None]:
    """Importing PyTorch and tracing make millions of objects that last, which Python would search again and again."""
    thresholds = gc.get_threshold()
    gc.set_threshold(_NEW_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


@_fewer_collections()
def write(job: Export, folder: Path) -> None:
    """Fill the empty `folder`."""
    _refuse_early(job)
    with notices.apart() as told:
        manifest = _write_all_but_manifest(job, folder)
    write_manifest(folder, dataclasses.replace(manifest, notices=notices.about_figures(told)))


def _write_all_but_manifest(job: Export, folder: Path) -> Manifest:
    progress.stage("Starting PyTorch, and reading the model's config")
    from onnxloss.exporters.quiet import quiet

    with quiet():
        job, parameter_count = _fitted_to_config(job, folder)
        manifest, reference, kept = _write_first_form(job, folder)
        gc.collect()  # PyTorch's model goes before ONNX Runtime loads weights of its own
        final_form, on_cpu = job.part(ExportOptions), job.run.on_cpu()
        if manifest.options != final_form:
            manifest = lower_precision.convert(folder, manifest, final_form, on_cpu, reference, kept)
        answers.store(folder, manifest, reference)
        if backends.of(job.run).is_device:
            progress.stage(f"Comparing the model on {job.run.provider} with PyTorch")
            manifest = folders.prove_again(folder, manifest, job.run, reference)
    if job.for_training:
        progress.stage("Writing the files for training")
        trained = artifacts.write(folder, manifest, manifest.trainable, AdamW(), accumulating=False)
        manifest = dataclasses.replace(manifest, trainable=trained)
    return dataclasses.replace(manifest, parameter_count=parameter_count)


def _short_name(origin: Origin) -> str:
    """Subfolders of one model get different names, so that one does not replace another."""
    name = Path(origin.name).name.removesuffix(".gguf") if origin.name else "model"
    return re.sub("[/:]", "-", "-".join(filter(None, (name, origin.subfolder))))


def _refuse_early(job: Export) -> None:
    """All that can be known before the model is loaded."""
    precision.for_export(job.precision)
    origin = job.origin
    is_exported = not origin.is_live and (origin.path / MANIFEST_FILE).exists()
    if is_exported and not any(origin.path.glob("*.safetensors")):  # a fine-tuned folder is its own source
        raise OnnxLossError(f"{origin.path} is already exported. To export it another way, name its source.")
    if job.for_training:
        artifacts.require_runtime()
    backends.of(job.run).ensure_usable()
    require_torch("Exporting")


def _fitted_to_config(job: Export, folder: Path) -> tuple[Export, int]:
    """Refuses all that the config tells, before any weight is downloaded. Also returns the number of parameters."""
    from onnxloss.exporters.load import loading

    outline = loading.read_outline(job.origin)
    if outline.quantised_as is not None:
        precision.refuse_for_quantised_source(job.precision, outline.quantised_as)
        if job.for_training:
            raise artifacts.quantised_error()
        job = dataclasses.replace(job, precision=QUANTISED)
    forms = {"--with-past": job.with_past, "--position-ids": job.position_ids, "--no-shift": not job.shift}
    tasks.named(outline.task).refuse(
        forms | {"--for-training": job.for_training, "--token-type-ids": job.token_type_ids, "--long": job.long}
    )
    if job.with_past and outline.has_other_state:
        raise OnnxLossError("This model carries other state than keys and values, so leave out --with-past.")
    if job.single_file:
        onnx_io.refuse_if_too_large_for_one_file(room.Needs.of(outline, job.part(ExportOptions)).output)
    room.ensure(outline, job.origin, job.part(ExportOptions), folder)
    return job, outline.parameter_count


def _write_first_form(job: Export, folder: Path) -> tuple[Manifest, Reference, KeptModules]:
    """Returns the folder's manifest, the reference that it matched, and the modules that must stay in fp32."""
    from onnxloss.exporters.load import inspection

    loaded = export_stages.load(job)
    notes: list[str] = []
    doubtful_lengths: list[int] = []
    for fused in (True, False) if loaded.recipe.marks_attention else (False,):
        try:
            traced = export_stages.trace(loaded, fused, notes)
            doubtful_lengths = traced.doubtful_lengths
            reference = export_stages.ask_pytorch(loaded, traced, job.precision)
            export_stages.write(folder, loaded, traced)
            run, shortcut = job.run.mapped_on_cpu(), loaded.recipe.shortcut
            manifest = export_stages.prove(folder, traced.manifest, run, reference, shortcut)
            kept = KeptModules(inspection.fp32_modules(loaded.model), loaded.recipe.exact_modules(loaded.model))
            return manifest, reference, kept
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
    model_type = loaded.manifest.source.model_type
    raise OnnxLossError(f"This {model_type} model cannot be exported right: {reason.rstrip('.')}. {fix}")
