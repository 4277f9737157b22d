"""The parity gate: a folder against PyTorch, live or from a stored reference."""

import dataclasses
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

from onnxloss import notices, progress
from onnxloss.checks.devices import proof
from onnxloss.checks.parity import cases, diagnosis, judge, lossy, reference_file, ties, tolerances
from onnxloss.checks.parity.judge import CaseResult
from onnxloss.checks.parity.reference import Reference
from onnxloss.checks.parity.report import Report
from onnxloss.errors import OnnxLossError
from onnxloss.exporters.load.origin import Origin
from onnxloss.graph import onnx_io, precision
from onnxloss.graph.precision import fp16
from onnxloss.jobs.live_reference import LayerOutputs, ReferenceOptions, ask_pytorch
from onnxloss.jobs.load import NO_TF32, find_folder
from onnxloss.notices import Notice, warn
from onnxloss.options.group import keywords_of
from onnxloss.options.jobs import CheckJob
from onnxloss.options.models import LoadOptions, RunOptions
from onnxloss.runtime import backends
from onnxloss.runtime.runner import Runner
from onnxloss.scoring import tasks
from onnxloss.scoring.arguments import as_texts
from onnxloss.scoring.text.tokenizer import Tokenizer
from onnxloss.store.manifest import MODEL_FILE, TOKENIZER_FILE, Manifest, read_manifest

_DIAGNOSED_TOKENS = 256  # of the worst row, when looking for the layer that diverges


@dataclass(frozen=True)
class _CheckCall(CheckJob):
    model: Any
    reference: Any = None
    _: KW_ONLY
    texts: str | Sequence[str] = ()


@keywords_of(_CheckCall)
def check(call: _CheckCall) -> Report:
    """Compare every graph of `model` with PyTorch: with `reference`, or else with the model's recorded source."""
    with progress.stages(call.progress):
        return _check(call)


def _check(call: _CheckCall) -> Report:
    runs, texts = _runs(call), list(as_texts(call.texts))
    if call.reference_file is not None and (call.reference is not None or texts or call.max_length):
        raise OnnxLossError("A reference file fixes the cases. Leave out --reference, --text-file and --max-length.")
    if call.save_reference is not None:
        reference_file.refuse_overwrite(Path(call.save_reference))

    of_the_reference = () if call.reference is None else ("revision", "subfolder", "base")
    loading = call.part(LoadOptions, **vars(runs[0]), **dict.fromkeys(of_the_reference))
    reference_origin = None if call.reference is None else Origin.of(call.reference, call)
    folder = find_folder(call.model, loading, runs[0])
    manifest = read_manifest(folder)
    onnx_io.load_core(folder)  # a damaged folder is bad input, not a failed check
    folder_tokenizer = _tokenizer_of(folder, manifest)

    stored = precision.of(manifest)
    in_halves = fp16.FORMAT  # TF32 keeps as many bits of a number
    layer_outputs = None
    if call.reference_file is not None:
        pytorch = _stored_reference(Path(call.reference_file), manifest)
    else:
        # A saved reference may later be used on any precision.
        roundings = tolerances.roundings(in_halves if call.save_reference is not None or call.tf32 else stored)
        max_length = call.max_length or cases.DEFAULT_MAX_LENGTH
        options = ReferenceOptions(reference_origin, texts, max_length, call.trust_remote_code, roundings)
        pytorch, layer_outputs = ask_pytorch(folder, manifest, folder_tokenizer, options)
    if call.save_reference is not None:
        reference_file.save(pytorch, Path(call.save_reference))

    results = _check_tokenizer(folder_tokenizer, pytorch)
    is_lossy = stored.against_pytorch.measure == "mean"
    for run in runs:
        rounds_more = call.tf32 and backends.of(run).takes_tf32 and not is_lossy
        allowed = tolerances.for_reference((in_halves if rounds_more else stored).against_pytorch, pytorch)
        allowed = lossy.for_trained_model(allowed, stored.share_of_knowledge, pytorch, manifest.model.vocab_size)
        allowed = dataclasses.replace(allowed, value=call.tolerance or allowed.value)
        progress.stage(f"Comparing the model on {run.provider} with PyTorch")
        tuned_for = proof.best_backend(Runner(folder, manifest, run))
        found = judge.check_folder(folder, manifest, run, pytorch, allowed, tuned_for)
        results += lossy.judged(found, pytorch, allowed.value, call.tolerance is not None) if is_lossy else found
    results = [_with_worst_token(result, pytorch, folder_tokenizer) for result in results]

    is_recorded_source = call.reference is None and call.reference_file is None
    notes = {
        "not-checked": pytorch.notes,
        "other-weights": _notes_on_weights(manifest, pytorch, is_recorded_source),
        "ties": ties.notes([result.tokens_after_ties for result in results]),
    }
    if stored.multiplies_fp16 and any(not result.passed and result.graph == MODEL_FILE for result in results):
        notes["fp16-sums"] = [note for run in runs if (note := backends.of(run).about_fp16)]
    if is_lossy:
        notes["lossy"] = [
            f"A mean error of up to {allowed.value:.2g} nats passes, whatever its cause. `compare` sizes it."
        ]
    if layer_outputs is not None and not manifest.source.attached:
        notes["diverging-layer"] = _notes_on_layers(folder, manifest, runs, results, pytorch, layer_outputs)
    notices.add([*manifest.notices, *(Notice(kind, note) for kind, own in notes.items() for note in own)])
    name = str(call.model) if isinstance(call.model, str | Path) else str(folder)
    return Report(name, manifest.precision, allowed.measure, results, notices.so_far(), manifest.model.task)


def _runs(job: CheckJob) -> list[RunOptions]:
    """The provider options go to all but the CPU. If it is alone, it gets them, and refuses them."""
    providers = [job.provider] if isinstance(job.provider, str) else list(job.provider) or [RunOptions.provider]
    takers = [name for name in providers if name != RunOptions.provider] or providers
    runs = [
        job.part(RunOptions, provider=name, provider_options=job.provider_options if name in takers else None)
        for name in providers
    ]
    own_backends = list(map(backends.of, runs))
    for backend in own_backends:
        backend.ensure_usable()
    if job.tf32 and not any(backend.takes_tf32 for backend in own_backends):
        warn(NO_TF32)
    return runs


def _stored_reference(path: Path, manifest: Manifest) -> Reference:
    stored = reference_file.load(path)
    if stored.task != manifest.model.task:
        its, ours = (tasks.named(name).title for name in (stored.task, manifest.model.task))
        raise OnnxLossError(f"{path} is the reference of {its}, and this is {ours}. Save one from its own source.")
    return stored


def _tokenizer_of(folder: Path, manifest: Manifest) -> Tokenizer | None:
    """None for a folder that never had one. One that has gone missing is an error."""
    if TOKENIZER_FILE in manifest.files or (folder / TOKENIZER_FILE).exists():
        return tasks.named(manifest.model.task).open_tokenizer(folder, manifest)
    return None


def _check_tokenizer(tokenizer: Tokenizer | None, pytorch: Reference) -> list[CaseResult]:
    """The error is the number of texts that the folder's tokenizer splits differently."""
    if tokenizer is None or not pytorch.tokenised:
        return []
    differences = []
    asked = [(tokenizer.for_sources, *item) for item in pytorch.tokenised.items()]
    for own, text, expected in asked + [(tokenizer, *item) for item in pytorch.tokenised_targets.items()]:
        found = own.encode(text).ids.tolist()
        # transformers adds a second BOS to a text that begins with one. We do not, on purpose.
        front = own.ids_before
        only_second_bos = expected == front + found and found[: len(front)] == front
        if found != expected and not only_second_bos:
            differences.append(
                f"tokenizer.json gives {found[:8]} where the reference gives {expected[:8]}, for {text[:40]!r}"
            )
    detail = differences[0] if differences else None
    return [
        CaseResult("tokenizer", error=float(len(differences)), tolerance=0.0, passed=not differences, detail=detail)
    ]


def _with_worst_token(result: CaseResult, pytorch: Reference, tokenizer: Tokenizer | None) -> CaseResult:
    if result.passed or result.case is None or result.worst is None:
        return result
    detail = diagnosis.describe_worst_token(pytorch.cases[result.case], result.worst, tokenizer)
    return dataclasses.replace(result, detail=detail)


def _notes_on_weights(manifest: Manifest, pytorch: Reference, is_recorded_source: bool) -> list[str]:
    if manifest.source.fingerprint in (None, pytorch.fingerprint):
        return []
    if is_recorded_source:
        return [f"The recorded source, {manifest.source.name}, no longer has the weights that were exported."]
    return ["The reference does not have the weights that were exported."]


def _notes_on_layers(
    folder: Path,
    manifest: Manifest,
    runs: Sequence[RunOptions],
    results: Sequence[CaseResult],
    pytorch: Reference,
    layer_outputs: LayerOutputs,
) -> list[str]:
    """Run the row of the worst token once more, layer by layer, on the provider where it failed."""
    failures = [result for result in results if not result.passed and result.worst is not None]
    if not failures:
        return []
    failure = max(failures, key=lambda result: result.error)
    assert failure.case is not None and failure.worst is not None
    batch, row = pytorch.cases[failure.case].tensors, failure.worst.row
    ids = batch.ids[row, batch.is_real[row]][:_DIAGNOSED_TOKENS]
    run = next((run for run in runs if run.provider == failure.provider), runs[0])
    run = judge.where_model_onnx_runs(manifest, run)
    return [diagnosis.find_diverging_layer(folder, run, precision.of(manifest).diverged_layer, ids, layer_outputs(ids))]
