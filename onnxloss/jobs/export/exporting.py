"""Export a PyTorch model, and keep the folder only if it gives PyTorch's answers.

jobs/export/export_stages.py has the stages. The model is loaded once. For a causal model, the other stages are tried with
marked attention first, and then with its own. fp16 and int8 are made from the proved fp32 folder, and proved again.

The fp32 proof runs on the CPU, so what a folder can do never depends on a device or its free memory. Another provider
sees only the finished folder.
"""

import contextlib
import dataclasses
import gc
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from onnxloss import notices, stages
from onnxloss.checks.parity.reference import Reference
from onnxloss.errors import OnnxLossError, check_count, require_torch
from onnxloss.exporters.load.origin import Origin
from onnxloss.graph import onnx_io
from onnxloss.graph.public.trainable import AdamW
from onnxloss.jobs.export import export_stages, folders, lower_precision, room
from onnxloss.jobs.export.export_stages import ExportJob
from onnxloss.runtime.providers import RunOptions, option_pairs
from onnxloss.store import staging
from onnxloss.store.manifest import CAUSAL, MANIFEST_FILE, ExportOptions, Manifest, write_manifest
from onnxloss.training import artifacts

log = logging.getLogger("onnxloss")
_NEW_OBJECTS_BETWEEN_COLLECTIONS = 100_000  # Python's default is 700


@notices.gathers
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
    shift: bool = True,
    token_type_ids: bool = False,
    for_training: bool = False,
    trainable: str | list[str] | None = None,
    tokenizer: Any = None,
    revision: str | None = None,
    subfolder: str | None = None,
    base: str | Path | None = None,
    trust_remote_code: bool = False,
    context: int | None = None,
    task: str | None = None,
    src_lang: str | None = None,
    tgt_lang: str | None = None,
    provider: str = "cpu",
    threads: int | None = None,
    provider_options: Mapping[str, object] | None = None,
    progress: bool = False,
    allow: notices.Words = None,
) -> Path:
    """Export a Hub name, a transformers folder, an adapter or a live model with its loss, and return the folder."""
    job = ExportJob(
        origin=Origin.of(model, revision, subfolder, base, trust_remote_code, task),
        options=ExportOptions(
            precision, opset, position_ids, logits, with_past, int32, single_file, for_training, shift, token_type_ids
        ),
        run=RunOptions(provider, threads, provider_options=option_pairs(provider_options)),
        tokenizer=tokenizer,
        context_length=context,
        trainable=artifacts.as_patterns(trainable),
        source_language=src_lang,
        target_language=tgt_lang,
    )
    destination = Path(output) if output is not None else Path(f"{_short_name(job.origin)}-onnx")
    if not job.origin.is_live and job.origin.path.is_dir() and job.origin.path.resolve() == destination.resolve():
        raise OnnxLossError(f"{destination} is the model to export, so it was left alone. Choose another -o.")
    with stages.shown(progress), staging.staged_folder(destination) as folder:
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
def write(job: ExportJob, folder: Path) -> None:
    """Fill the empty `folder`."""
    _refuse_early(job)
    with notices.apart() as told:
        manifest = _write_all_but_manifest(job, folder)
    write_manifest(folder, dataclasses.replace(manifest, notices=notices.about_figures(told)))


def _write_all_but_manifest(job: ExportJob, folder: Path) -> Manifest:
    stages.begin("Starting PyTorch, and reading the model's config")
    from onnxloss.exporters.quiet import quiet

    with quiet():
        _refuse_from_config(job, folder)
        manifest, reference = _write_proved_fp32(job, folder)
        gc.collect()  # PyTorch's model goes before ONNX Runtime loads weights of its own
        if job.options.precision != "fp32" or job.options.single_file:
            manifest = lower_precision.convert(folder, manifest, job.options, job.run, reference)
        elif not job.run.find_provider().is_cpu:
            stages.begin(f"Comparing the model on {job.run.provider} with PyTorch")
            manifest = folders.prove_again(folder, manifest, job.run, reference)
    if job.options.for_training:
        stages.begin("Writing the files for training")
        trained = artifacts.write(folder, manifest, manifest.trainable, AdamW(), accumulating=False)
        manifest = dataclasses.replace(manifest, trainable=trained)
    return manifest


def _short_name(origin: Origin) -> str:
    """Subfolders of one model get different names, so that one does not replace another."""
    parts = (Path(origin.name).name if origin.name else "model", origin.subfolder)
    return "-".join(filter(None, parts)).replace("/", "-")


def _refuse_early(job: ExportJob) -> None:
    """All that can be known before the model is loaded."""
    job.options.validate()
    check_count("context", job.context_length, least=2)
    if job.trainable and not job.options.for_training:
        raise OnnxLossError("--trainable needs --for-training.")
    origin = job.origin
    is_exported = not origin.is_live and (origin.path / MANIFEST_FILE).exists()
    if is_exported and not any(origin.path.glob("*.safetensors")):  # a fine-tuned folder is its own source
        raise OnnxLossError(f"{origin.path} is already exported. To export it another way, name its source.")
    if job.options.for_training:
        artifacts.require_runtime()
    job.run.ensure_usable()
    require_torch("Exporting")


def _refuse_from_config(job: ExportJob, folder: Path) -> None:
    """All that the config tells, before any weight is downloaded."""
    from onnxloss.exporters.load import loading

    outline = loading.read_outline(job.origin)
    job.options.refuse_for(outline.task)
    if job.options.with_past and outline.has_other_state:
        raise OnnxLossError("This model carries other state than keys and values, so leave out --with-past.")
    if job.options.single_file:
        onnx_io.refuse_if_too_large_for_one_file(room.Needs.of(outline, job.options).output)
    room.ensure(outline, job.origin, job.options, folder)


def _write_proved_fp32(job: ExportJob, folder: Path) -> tuple[Manifest, Reference]:
    """Returns the folder's manifest, and the reference that it matched."""
    loaded = export_stages.load(job)
    notes: list[str] = []
    doubtful_lengths: list[int] = []
    for fused in (True, False) if loaded.manifest.model.task == CAUSAL else (False,):
        try:
            traced = export_stages.trace(loaded, fused, notes)
            doubtful_lengths = traced.doubtful_lengths
            reference = export_stages.ask_pytorch(loaded, traced, job.options.precision)
            export_stages.write(folder, loaded, traced)
            return export_stages.prove(folder, traced.manifest, job.run.mapped_on_cpu(), reference), reference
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
