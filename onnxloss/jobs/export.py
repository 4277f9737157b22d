"""Export: ask PyTorch for answers, trace, write, and keep the folder only if it gives those answers."""

import dataclasses
import functools
import gc
import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxloss.checks import cases, parity, reference
from onnxloss.checks.reference import Reference
from onnxloss.errors import OnnxLossError, check_count, require_torch, warn
from onnxloss.graph import select
from onnxloss.graph.training import AdamW
from onnxloss.jobs import folders
from onnxloss.runtime.runner import Runner
from onnxloss.runtime.session import RunOptions
from onnxloss.store import hub, manifest, settings, staging
from onnxloss.store.manifest import Capabilities, ExportOptions, Manifest, ModelFacts, Source
from onnxloss.training import artifacts

log = logging.getLogger("onnxloss")
# A token that sits on a router's threshold goes either way, and fails a right graph. A fault fails on any ids.
_DRAWS = 3


@dataclass(frozen=True)
class Job:
    model: Any
    options: ExportOptions
    run: RunOptions
    tokenizer: Any = None
    revision: str | None = None
    trust_remote_code: bool = False
    context: int | None = None
    trainable: tuple[str, ...] = ()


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
) -> Path:
    """Export a Hub name, a transformers folder or a live model with its loss, and return the folder."""
    options = ExportOptions(precision, opset, position_ids, logits, with_past, int32, single_file, for_training)
    patterns = (trainable,) if isinstance(trainable, str) else tuple(trainable or ())
    job = Job(model, options, RunOptions(provider, threads), tokenizer, revision, trust_remote_code, context, patterns)
    destination = Path(output) if output is not None else Path(f"{short_name(model)}-onnx")
    with staging.staged_folder(destination) as folder:
        write(job, folder)
    return destination


def short_name(model: Any) -> str:
    name = model if isinstance(model, str | Path) else getattr(model, "name_or_path", "")
    return Path(name).resolve().name if name else "model"


def write(job: Job, folder: Path) -> None:
    """Fill the empty `folder`."""
    job.options.validate()
    check_count("context", job.context, least=2)
    if job.trainable and not job.options.for_training:
        raise OnnxLossError("--trainable needs --for-training.")
    if isinstance(job.model, str | Path) and (Path(job.model) / manifest.MANIFEST).exists():
        raise OnnxLossError(f"{job.model} is already exported. To export it another way, name its source.")
    if job.options.for_training:
        artifacts.require_runtime()
    job.run.ensure_usable()
    require_torch("Exporting")
    from onnxloss.exporters.quiet import quiet

    with quiet():
        record, answers = _first_that_is_right(job, folder)
    if job.options.precision != "fp32" or job.options.single_file:
        record = folders.convert(folder, record, job.options, job.run, answers)
    if job.options.for_training:
        trained = artifacts.write(folder, record, folder, record.trainable, AdamW(), shared=False)
        record = dataclasses.replace(record, trainable=trained)
    manifest.write(folder, record)


def trainable_parameters(model: Any, patterns: Sequence[str]) -> list[str]:
    """Refuses, before any slow work, what cannot be trained."""
    from onnxloss.exporters import source, weights

    chosen = artifacts.choose(weights.parameter_names(model), patterns)
    kind = getattr(source.text_config(model), "model_type", type(model).__name__)
    artifacts.check_trainable(kind, {name: weight.shape for name, weight in model.named_parameters()}, chosen)
    return chosen


def _first_that_is_right(job: Job, folder: Path) -> tuple[Manifest, Reference]:
    """Marked attention if that gives PyTorch's answers, else the model's own."""
    notes: list[str] = []
    for fused in (True, False):
        for draw in range(_DRAWS):
            record, answers, reason = _write_fp32(job, folder, fused, draw)
            gc.collect()  # PyTorch's copy of the weights goes before ONNX Runtime loads its own
            if answers is None:
                break
            record = dataclasses.replace(record, notes=notes + record.notes)
            try:
                return _prove(folder, record, job.run, answers), answers
            except OnnxLossError as error:
                reason = str(error)
            if not settings.has_experts(settings.model_config([folder])):
                break
            notes = [*notes, f"Checked again on other ids, since experts can tie within rounding. Before, {reason}"]
        log.info("No %s path: %s", "fused" if fused else "plain", reason)
        notes = [f"Not fused: {reason}"]
    raise OnnxLossError(
        f"This {record.source.model_type} model cannot be exported right: {str(reason).rstrip('.')}. "
        "docs/architectures.md says how to adapt a model."
    )


def _write_fp32(job: Job, folder: Path, fused: bool, draw: int) -> tuple[Manifest, Reference | None, str | None]:
    """Returns the manifest so far, and either PyTorch's answers or the reason that there is no graph."""
    from onnxloss.exporters import adapter, source, tokenizer, trace
    from onnxloss.exporters import reference as torch_reference

    origin = source.Origin(job.model, job.revision, job.trust_remote_code)
    model = source.load(origin)
    behaviour = adapter.observe(model)
    if job.options.position_ids and not behaviour.positions:
        if behaviour.offset_positions:
            raise OnnxLossError("This model does not count its positions from 0. Leave out --position-ids.")
        warn("This model makes no use of position ids, so that input is ignored, as it is in PyTorch.")

    config = source.text_config(model)
    words = tokenizer.load(origin, job.tokenizer)
    if words is not None:
        tokenizer.save(words, folder)
    described = source.described(model)
    (folder / manifest.CONFIG).write_text(json.dumps(described, indent=2, default=str) + "\n")
    named = {name: getattr(words or config, name, None) for name in ("bos_token_id", "eos_token_id")}
    special = settings.special_ids(named, behaviour.vocab_size)
    facts = ModelFacts(behaviour.vocab_size, job.context or source.context(model), *special)
    if behaviour.input_size < behaviour.vocab_size:
        facts = dataclasses.replace(facts, embedded_ids=behaviour.input_size)
    revision = getattr(config, "_commit_hash", None) if origin.is_live else hub.commit(str(job.model), job.revision)
    where = Source(origin.name, described["model_type"], source.fingerprint(model), revision)
    options = dataclasses.replace(job.options, precision="fp32", single_file=False)
    record = Manifest(where, options, facts, Capabilities(fused, False, behaviour.positions))
    if options.for_training:
        record = dataclasses.replace(record, trainable=trainable_parameters(model, job.trainable))

    try:
        traced = trace.trace(model, behaviour, options, fused)
    except OnnxLossError as error:
        return record, None, str(error)
    if too_far := [length for length in traced.doubtful_lengths if length > cases.LONGEST + 1]:
        return record, None, f"it takes another path by {too_far[0]:,} tokens, which a trace does not hold"
    facts = dataclasses.replace(facts, attention_window=traced.attention_window, length_switch=traced.length_switch)
    whole_rows = traced.length_switch is not None
    # Packing is still to be proved, but the self-check's rows would be too short to show these two.
    obstacle = whole_rows or select.counts_columns(traced.core.graph)
    notes = ["Not packed: its results depend on the length or the column"] if fused and obstacle else []
    can = dataclasses.replace(record.capabilities, whole_rows=whole_rows, packed=fused and not obstacle)
    record = dataclasses.replace(record, model=facts, capabilities=can, notes=notes)
    answers = reference.answer(
        cases.quick(facts, traced.doubtful_lengths, draw),
        functools.partial(torch_reference.token_losses, model),
        {"fp32", "fp16" if job.options.precision == "fp16" else "fp32"},
    )
    folders.write_graphs(folder, traced.core, record)
    return record, answers, None


def _prove(folder: Path, record: Manifest, run: RunOptions, answers: Reference) -> Manifest:
    """Check both graphs, and find out by checking whether texts may be packed."""
    limit = parity.tolerance("fp32", answers)
    results = folders.insist(parity.check_public(folder, record, run, answers, limit))
    if record.capabilities.packed:
        try:
            found = folders.insist(parity.check_runner(Runner(folder, record, run), answers, limit))
            return folders.with_parity(record, results + found)
        except OnnxLossError as error:
            unpacked = dataclasses.replace(record.capabilities, packed=False)
            record = dataclasses.replace(record, capabilities=unpacked, notes=[*record.notes, f"Not packed: {error}"])
        gc.collect()
    found = folders.insist(parity.check_runner(Runner(folder, record, run), answers, limit))
    return folders.with_parity(record, results + found)
