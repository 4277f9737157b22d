"""The parity gate: a folder against PyTorch, live or from a stored reference."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from onnxloss import notices, stages
from onnxloss.checks.parity import cases, diagnosis, judge, lossy, ties, tolerances
from onnxloss.checks.parity import reference_file as stored_references
from onnxloss.checks.parity.judge import CaseResult
from onnxloss.checks.parity.reference import Reference
from onnxloss.checks.parity.report import Report
from onnxloss.errors import OnnxLossError, check_count
from onnxloss.graph import onnx_io
from onnxloss.jobs.live_reference import LayerOutputs, ReferenceOptions, ask_pytorch
from onnxloss.jobs.load import NO_TF32, LoadOptions, find_folder
from onnxloss.notices import Notice, warn
from onnxloss.runtime.providers import CPU, CUDA, OptionPairs, RunOptions, option_pairs
from onnxloss.scoring import tasks
from onnxloss.scoring.arguments import as_texts
from onnxloss.scoring.text.tokenizer import Tokenizer
from onnxloss.store.manifest import TASK_TITLES, TOKENIZER_FILE, Manifest, read_manifest

_DIAGNOSED_TOKENS = 256  # of the worst row, when looking for the layer that diverges


@notices.gathers
def check(
    model: Any,
    reference: Any = None,
    *,
    reference_file: str | Path | None = None,
    save_reference: str | Path | None = None,
    provider: str | Sequence[str] = "cpu",
    texts: str | Sequence[str] = (),
    max_length: int | None = None,
    tolerance: float | None = None,
    tokenizer: Any = None,
    threads: int | None = None,
    batch_tokens: int | None = None,
    tf32: bool = False,
    trust_remote_code: bool = False,
    revision: str | None = None,
    subfolder: str | None = None,
    base: str | Path | None = None,
    provider_options: Mapping[str, object] | None = None,
    task: str | None = None,
    allow: notices.Words = None,
) -> Report:
    """Compare every graph of `model` with PyTorch: with `reference`, or else with the model's recorded source.

    `revision`, `subfolder` and `base` go with `reference` where that is given, and else with `model`.
    """
    providers = [provider] if isinstance(provider, str) else list(provider) or [CPU.name]
    shared = RunOptions(CPU.name, threads, batch_tokens, tf32)
    runs = _runs(providers, shared, option_pairs(provider_options))
    for run in runs:
        run.ensure_usable()
    if tf32 and not any(run.name == CUDA.name for run in runs):
        warn(NO_TF32)
    check_count("max_length", max_length, least=2)
    if tolerance is not None and not 0 < tolerance < math.inf:
        raise OnnxLossError(f"The tolerance must be a positive number, not {tolerance}.")
    texts = list(as_texts(texts))
    if reference_file is not None and (reference is not None or texts or max_length):
        raise OnnxLossError("A reference file fixes the cases. Leave out --reference, --text-file and --max-length.")
    if save_reference is not None:
        stored_references.refuse_overwrite(Path(save_reference))

    loading = LoadOptions(runs[0], None, tokenizer, trust_remote_code, revision, subfolder, base, task)
    reference_origin = None if reference is None else loading.origin(reference)
    folder = find_folder(model, loading if reference is None else loading.without_place())
    manifest = read_manifest(folder)
    onnx_io.load_core(folder)  # a damaged folder is bad input, not a failed check
    folder_tokenizer = _tokenizer_of(folder, manifest)

    layer_outputs = None
    if reference_file is not None:
        pytorch = stored_references.load(Path(reference_file))
        if pytorch.task != manifest.model.task:
            raise OnnxLossError(
                f"{reference_file} is the reference of {TASK_TITLES[pytorch.task]}, and this is "
                f"{TASK_TITLES[manifest.model.task]}. Save one from its own source."
            )
    else:
        options = ReferenceOptions(
            origin=reference_origin,
            texts=texts,
            max_length=max_length or cases.DEFAULT_MAX_LENGTH,
            trust_remote_code=trust_remote_code,
            # A saved reference may later be used on any precision.
            with_fp16_rounding=save_reference is not None or tf32 or manifest.options.precision == "fp16",
        )
        pytorch, layer_outputs = ask_pytorch(folder, manifest, folder_tokenizer, options)
    if save_reference is not None:
        stored_references.save(pytorch, Path(save_reference))

    results = _check_tokenizer(folder_tokenizer, pytorch)
    for run in runs:
        allowed = tolerances.for_precision(manifest.options.precision, pytorch, tf32 and run.name == CUDA.name)
        if tolerance is not None:
            allowed = dataclasses.replace(allowed, value=tolerance)
        elif manifest.options.precision == "int4":
            allowed = lossy.for_four_bits(allowed, pytorch, manifest.model.vocab_size)
        stages.begin(f"Comparing the model on {run.provider} with PyTorch")
        found = judge.check_folder(folder, manifest, run, pytorch, allowed)
        is_lossy = allowed.measure == "mean"
        results += lossy.judged(found, pytorch, allowed.value, tolerance is not None) if is_lossy else found
    results = [_with_worst_token(result, pytorch, folder_tokenizer) for result in results]

    is_recorded_source = reference is None and reference_file is None
    notes = {
        "not-checked": pytorch.notes,
        "other-weights": _notes_on_weights(manifest, pytorch, is_recorded_source),
        "ties": ties.notes([result.tokens_after_ties for result in results]),
    }
    if allowed.measure == "mean":
        notes["lossy"] = [
            f"A mean error of up to {allowed.value:.2g} nats passes, whatever its cause. `compare` sizes it."
        ]
    if layer_outputs is not None and not manifest.source.attached:
        notes["diverging-layer"] = _notes_on_layers(folder, manifest, runs, results, pytorch, layer_outputs)
    notices.add([*manifest.notices, *(Notice(kind, note) for kind, own in notes.items() for note in own)])
    name = str(model) if isinstance(model, str | Path) else str(folder)
    return Report(name, manifest.options.precision, allowed.measure, results, notices.so_far(), manifest.model.task)


def _runs(providers: Sequence[str], shared: RunOptions, provider_options: OptionPairs) -> list[RunOptions]:
    """The provider options go to all but the CPU. If it is alone, it gets them, and refuses them."""
    takers = [name for name in providers if name != CPU.name] or providers
    return [
        dataclasses.replace(shared, provider=name, provider_options=provider_options if name in takers else ())
        for name in providers
    ]


def _tokenizer_of(folder: Path, manifest: Manifest) -> Tokenizer | None:
    """None for a folder that never had one. One that has gone missing is an error."""
    if TOKENIZER_FILE in manifest.files or (folder / TOKENIZER_FILE).exists():
        return tasks.open_tokenizer(folder, manifest)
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
    return [diagnosis.find_diverging_layer(folder, run, manifest.options.precision, ids, layer_outputs(ids))]
