"""The parity gate: a folder against PyTorch, live or from a stored reference."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from onnxloss.checks import cases, diagnosis, parity
from onnxloss.checks import reference as references
from onnxloss.checks.parity import CaseResult
from onnxloss.checks.reference import Reference
from onnxloss.checks.report import Report
from onnxloss.errors import OnnxLossError, check_count, require_torch
from onnxloss.graph import files
from onnxloss.jobs.load import resolve
from onnxloss.runtime.runner import Runner
from onnxloss.runtime.session import RunOptions
from onnxloss.scoring.model import as_documents
from onnxloss.scoring.tokenizer import Tokenizer
from onnxloss.store import manifest
from onnxloss.store.manifest import Manifest

LayerOutputs = Callable[[np.ndarray], list[np.ndarray]]


@dataclass(frozen=True)
class _Question:
    """What PyTorch is to be asked."""

    model: Any
    texts: list[str]
    longest: int
    trust_remote_code: bool
    precisions: set[str]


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
) -> Report:
    """Compare every graph of `model` with PyTorch: with `reference`, or else with the model's recorded source."""
    providers = [provider] if isinstance(provider, str) else list(provider) or ["cpu"]
    runs = [RunOptions(name, threads, batch_tokens, tf32) for name in providers]
    for run in runs:
        run.ensure_usable()
    check_count("max_length", max_length, least=2)
    if tolerance is not None and not 0 < tolerance < math.inf:
        raise OnnxLossError(f"The tolerance must be a positive number, not {tolerance}.")
    if save_reference is not None:
        references.refuse_overwrite(Path(save_reference))
    folder = resolve(model, runs[0], None, tokenizer, trust_remote_code)
    record = manifest.read(folder)
    files.load_core(folder)  # a damaged folder is bad input, not a failed check
    has_tokenizer = manifest.TOKENIZER in record.files or (folder / manifest.TOKENIZER).exists()
    words = Tokenizer(folder / manifest.TOKENIZER, record.model) if has_tokenizer else None

    layer_outputs = None
    if reference_file is not None:
        if reference is not None or texts or max_length:
            raise OnnxLossError(
                "A reference file fixes the cases. Leave out --reference, --text-file and --max-length."
            )
        answers = references.load(Path(reference_file))
    else:
        half = save_reference is not None or tf32 or record.options.precision == "fp16"
        question = _Question(
            reference,
            list(as_documents(texts)),
            max_length or cases.LONGEST,
            trust_remote_code,
            {"fp32", "fp16" if half else "fp32"},
        )
        answers, layer_outputs = _ask_pytorch(folder, record, words, question)
    if save_reference is not None:
        references.save(answers, Path(save_reference))

    notes = list(answers.notes)
    if record.source.fingerprint not in (None, answers.fingerprint):
        subject = "The reference" if reference or reference_file else f"The recorded source, {record.source.name},"
        verb = "does not have" if reference or reference_file else "no longer has"
        notes.append(f"{subject} {verb} the weights that were exported.")
    results = _check_tokenizer(words, answers)
    for run in runs:
        limit = parity.tolerance(record.options.precision, answers, tf32 and run.kind == "cuda")
        limit = limit if tolerance is None else dataclasses.replace(limit, value=tolerance)
        results += parity.check_public(folder, record, run, answers, limit)
        results += parity.check_runner(Runner(folder, record, run), answers, limit)
    results = _explain(results, answers, words)

    failed = [result for result in results if not result.passed and result.case is not None and result.worst]
    if failed and layer_outputs is not None and not record.source.attached:
        worst = max(failed, key=lambda result: result.error)
        assert worst.case is not None and worst.worst is not None
        t, row = answers.cases[worst.case].tensors, worst.worst.row
        ids, run = t.ids[row, t.mask[row] != 0][:256], runs[providers.index(str(worst.provider))]
        notes.append(diagnosis.first_layer(folder, run, record.options.precision, ids, layer_outputs(ids)))
    name = str(model) if isinstance(model, str | Path) else str(folder)
    return Report(name, record.options.precision, limit.measure, results, notes)


def _ask_pytorch(
    folder: Path, record: Manifest, words: Tokenizer | None, question: _Question
) -> tuple[Reference, LayerOutputs]:
    require_torch("Checking without --reference-file")
    from onnxloss.exporters import adapter, source, tokenizer
    from onnxloss.exporters import reference as torch_reference
    from onnxloss.exporters.quiet import quiet

    if question.model is not None:
        origin = source.Origin(question.model, None, question.trust_remote_code)
    else:
        origin = source.Origin(recorded_source(folder, record), record.source.revision, question.trust_remote_code)
    with quiet():
        model = source.load(origin)
        if (size := adapter.observe(model).vocab_size) > record.model.vocab_size:
            raise OnnxLossError(
                f"The reference has {size:,} token ids, and this model {record.model.vocab_size:,}. "
                "Give the model that it was made from."
            )
        theirs = tokenizer.load(origin)
        encode: cases.Encode | None = None
        if theirs is not None:
            encode = functools.cache(lambda text: theirs(text)["input_ids"])
        elif words is not None:
            encode = functools.cache(lambda text: words.encode(text).ids.tolist())
        if encode is None and question.texts:
            raise OnnxLossError("There is no tokenizer for your text. Export with --tokenizer.")
        limits = [n for n in (record.model.context, source.context(model)) if n] if record.source.attached else []
        facts = dataclasses.replace(record.model, vocab_size=size, context=min(limits, default=record.model.context))
        made, notes = cases.full(facts, encode, question.texts, question.longest)
        if theirs is None and words is not None:
            notes.append("The reference has no tokenizer, so the folder's was not compared with one.")
        answers = references.answer(made, functools.partial(torch_reference.token_losses, model), question.precisions)
        texts = (*cases.PROSE, *question.texts) if theirs is not None else ()
        tokenised = {text: list(encode(text)) for text in texts if encode is not None}
    answers = dataclasses.replace(answers, fingerprint=source.fingerprint(model), tokenised=tokenised, notes=notes)
    return answers, functools.partial(torch_reference.layer_outputs, model)


def recorded_source(folder: Path, record: Manifest) -> str:
    if any(name.endswith(".safetensors") for name in record.files):  # fine-tuned: it carries its own source
        return str(folder)
    if record.source.name is None or record.source.attached:
        raise OnnxLossError(
            "This model records no PyTorch source. Pass --reference with the model that it was made from, "
            "or --reference-file."
        )
    if Path(record.source.name).is_absolute() and not Path(record.source.name).exists():
        raise OnnxLossError(
            f"The recorded source, {record.source.name}, is gone. Pass --reference or --reference-file."
        )
    return record.source.name


def _check_tokenizer(words: Tokenizer | None, answers: Reference) -> list[CaseResult]:
    """The error is the number of texts that the folder's tokenizer splits differently."""
    if words is None or not answers.tokenised:
        return []
    wrong = []
    for text, theirs in answers.tokenised.items():
        ours = words.encode(text).ids.tolist()
        if ours != theirs and not (theirs[:2] == [words.added_bos] * 2 and ours == theirs[1:]):
            wrong.append(f"tokenizer.json gives {ours[:8]} where the reference gives {theirs[:8]}, for {text[:40]!r}")
    return [CaseResult("tokenizer", float(len(wrong)), 0.0, not wrong, wrong[0] if wrong else None)]


def _explain(results: list[CaseResult], answers: Reference, words: Tokenizer | None) -> list[CaseResult]:
    return [
        result
        if result.passed or result.case is None or result.worst is None
        else dataclasses.replace(result, detail=diagnosis.worst_token(answers.cases[result.case], result.worst, words))
        for result in results
    ]
