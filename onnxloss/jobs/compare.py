"""Can I ship this quantised, or fine-tuned, model?"""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

from onnxloss import notices
from onnxloss.checks.compare import base_run, by_byte, by_token, limits, saved_base
from onnxloss.checks.compare.base_run import BaseRun
from onnxloss.checks.compare.comparison import Comparison, Description, as_fields
from onnxloss.checks.pages import job_summary, page
from onnxloss.checks.pages.passages import Passages
from onnxloss.corpus.read import sources
from onnxloss.errors import OnnxLossError
from onnxloss.jobs import compare_classifiers, compare_sides, inputs
from onnxloss.jobs.compare_sides import LoadedSide, Side
from onnxloss.notices import Notice
from onnxloss.options.group import given, keywords_of
from onnxloss.options.jobs import CompareJob
from onnxloss.options.models import LoadOptions
from onnxloss.options.reading import ReadOptions, SourceField
from onnxloss.options.scoring import Limits, ProtocolOptions
from onnxloss.scoring.arguments import as_corpus
from onnxloss.scoring.model import Model
from onnxloss.scoring.perplexity.documents import AnyDocument
from onnxloss.scoring.perplexity.windowed_corpus import Method
from onnxloss.scoring.text.tokenizer import Tokenizer
from onnxloss.store import staging

_LONGEST_FILE_NAME = 200  # characters; the system refuses even to look for a much longer one

# By the index of each other model: its comparison, and for a page its passages, if it has the base's vocabulary.
Measured = tuple[dict[int, Comparison], dict[int, Passages]]


@dataclass(frozen=True)
class _CompareCall(CompareJob):
    base: Any = dataclasses.field()
    other: Any = dataclasses.field()
    text: Any = None
    _: KW_ONLY
    contexts: Iterable[str] | None = None
    field: str | None = None  # of a file's rows or of labelled ones, the one that holds the text


@keywords_of(_CompareCall)
def compare(call: _CompareCall) -> Any:
    """Compare two models on a text, some documents, or the file at a `Path`.

    `also` is one more model, or a list of them. `revision` and `subfolder` are those of `base`, and `other` has its own
    two. `adapter_base` is `load`'s `base`. Encoder-decoders need sources: `contexts`, or a file's `context_field`.
    If `base` is a file from `save_base`, it has the text too.

    The result is a `Comparison`, or for classifiers a `ClassComparison`.
    """
    if saved_base.is_one(call.base):
        return run_on_saved(
            Path(call.base), call.other, call, has_text=call.text is not None or call.contexts is not None
        )
    if call.text is None:
        raise OnnxLossError("Give a text to compare the models on. Only a whole file from save_base needs none.")
    method = Method.of(call, has_sources=call.contexts is not None or call.context_field is not None)
    return run(call.base, call.other, _documents(call), method, call)


def _sides(base: Any, other: Any, job: CompareJob) -> list[Side]:
    loading = job.part(LoadOptions, base=job.adapter_base)
    plain = dataclasses.replace(loading, revision=None, subfolder=None)
    of_other = dataclasses.replace(plain, revision=job.other_revision, subfolder=job.other_subfolder)
    also = job.also if isinstance(job.also, list | tuple | None) else [job.also]
    return [Side(base, loading), Side(other, of_other), *(Side(model, plain) for model in also or ())]


def run(base: Any, other: Any, documents: Iterable[AnyDocument], method: Method, job: CompareJob) -> Any:
    if not method.protocol.weighs_tokens_equally:
        raise OnnxLossError(
            f"The {method.protocol.name} protocol does not weigh tokens alike, so it has no paired ratio. Use sliding."
        )
    sides = _sides(base, other, job)
    _refuse_outputs(sides, inputs.files_behind(documents), job)
    first, others = compare_sides.load_all(sides[0], sides[1:])
    task = first.model.engine.task
    task.refuse_given(job, "label_field", "max_changed")
    if not task.predicts_text:
        with notices.gathering(first.model.allowed):
            return _reported(compare_classifiers.run(first, others, documents, job), {}, first.model.tokenizer, job)
    method = task.fit(method)
    with notices.gathering(first.model.allowed):
        measured, passages = _measure(first, others, documents, method, job)
        result = _together(first.description, first.notices, others, measured, job)
    return _reported(result, passages, first.model.tokenizer, job)


def run_on_saved(base: Path, other: Any, job: CompareJob, has_text: bool) -> Comparison:
    fixed = given(job.part(ProtocolOptions)) | given(job.part(SourceField))
    fixed |= {
        name: None
        for name in ("save_base", "revision", "subfolder", "label_field", "max_changed")
        if getattr(job, name) is not None
    }
    if has_text or fixed:
        extra = ["the text"] * has_text + [f"--{name.replace('_', '-')}" for name in fixed]
        raise OnnxLossError(f"{base} fixes the base, the text and its windows. Leave out {' and '.join(extra)}.")
    sides = _sides(base, other, job)
    _refuse_outputs(sides, [], job)
    with saved_base.opened(base, job.threads) as saved:
        others = compare_sides.load_others(saved, sides[1:])
        for side in others:
            saved.refuse_unless_it_fits(side.model, side.description.name)
        notices.repeat(saved.run.summary.notices)
        measured, passages = _by_token(saved.run, dict(enumerate(others)), job)
        result = _together(saved.description, saved.notices, others, measured, job)
        return _reported(result, passages, saved.run.tokenizer, job)


def _refuse_outputs(sides: Sequence[Side], files: Iterable[Path | None], job: CompareJob) -> None:
    models = [side.model for side in sides if isinstance(side.model, str | Path)]
    staging.refuse_clashes(inputs=[*models, *files], outputs=[job.markdown, job.save_base])
    staging.refuse_clashes(inputs=[], outputs=[job.html, job.markdown, job.save_base])
    page.refuse_overwrite(None if job.html is None else Path(job.html))
    job_summary.ensure_appendable(None if job.markdown is None else Path(job.markdown))
    if job.save_base is not None:
        saved_base.refuse_overwrite(Path(job.save_base))


def _reported(result: Any, passages: dict[int, Passages], tokenizer: Tokenizer, job: CompareJob) -> Any:
    if job.html is not None:
        page.write_for_comparison(Path(job.html), result, dict(sorted(passages.items())), tokenizer)
    if job.markdown is not None:
        job_summary.append(Path(job.markdown), result.to_markdown())
    return result


def _measure(
    first: LoadedSide, others: Sequence[LoadedSide], documents: Iterable[AnyDocument], method: Method, job: CompareJob
) -> Measured:
    """Each gets the window that it would get alone. Those with one window and vocabulary share a run of the base."""
    base, own_window = first.model, _window(method, first.model)
    groups: dict[tuple[int, bool], dict[int, LoadedSide]] = {} if job.save_base is None else {(own_window, True): {}}
    for index, other in enumerate(others):
        shares_vocabulary = base.tokenizer.shares_vocabulary(other.model.tokenizer)
        if not shares_vocabulary:
            _refuse_for_another_vocabulary(other.model, job)
        groups.setdefault((_window(method, base, other.model), shares_vocabulary), {})[index] = other
    widest = max(window for window, _ in groups)
    validate = inputs.validator(base.engine.task, base.tokenizer, dataclasses.replace(method, window=widest))
    documents = inputs.validated(documents, validate)
    if list(groups) != [(widest, True)]:
        documents = list(documents)  # they are read more than once

    results: dict[int, Comparison] = {}
    passages: dict[int, Passages] = {}
    for (window, shares_vocabulary), members in groups.items():
        options = dataclasses.replace(method, window=window)
        if shares_vocabulary:
            save_to = job.save_base if window == own_window else None
            with base_run.recorded(base, documents, options, job.progress, keeps_all=save_to is not None) as recorded:
                if save_to is not None:
                    saved_base.save(Path(save_to), recorded, job.part(ProtocolOptions), first.description, base)
                measured, shown = _by_token(recorded, members, job)
            passages |= shown
        else:
            models = [side.model for side in members.values()]
            measured = dict(
                zip(members, by_byte.compare(base, models, list(documents), options, job.progress), strict=True)
            )
        narrow = _about_window(window, own_window)
        results |= {index: dataclasses.replace(own, notices=narrow + own.notices) for index, own in measured.items()}
    return results, passages


def _by_token(base: BaseRun, others: Mapping[int, LoadedSide], job: CompareJob) -> Measured:
    """One after another, so that only one is in memory."""
    passages = {index: Passages() for index in others if job.html is not None}
    measured = {}
    for index, side in others.items():
        observe = passages[index].add_pair if passages else None
        measured[index] = by_token.compare(base, side.model, side.description.name, job.progress, observe)
    return measured, passages


def _window(method: Method, *models: Model) -> int:
    context_lengths = (model.manifest.model.context_length for model in models)
    return method.windowing(min(filter(None, context_lengths), default=None)).window


def _about_window(window: int, of_the_base: int) -> list[Notice]:
    message = f"Its context length is {window:,}, so it is compared in windows of that, and not of {of_the_base:,}."
    return [Notice("narrow-window", message)] if window < of_the_base else []


def _refuse_for_another_vocabulary(other: Model, job: CompareJob) -> None:
    if job.ids:
        raise OnnxLossError("The vocabularies differ, so the same ids are other tokens. Compare the models on text.")
    if job.part(Limits) != Limits() or job.max_windows is not None:
        raise OnnxLossError(
            "The tokenizers differ, so perplexity, KL divergence and windows do not compare. Leave out "
            "--max-ppl-increase, --max-kl and --max-windows to compare bits per byte."
        )
    if job.chat and not other.tokenizer.has_chat_template:
        raise OnnxLossError(
            "A model has another vocabulary than the base and no chat template, so it cannot read a conversation. "
            "Compare them on plain text, without --chat."
        )


def _together(
    base: Description,
    base_notices: list[Notice],
    others: Sequence[LoadedSide],
    measured: Mapping[int, Comparison],
    job: CompareJob,
) -> Comparison:
    """Each failure, and each notice that is about one model, says which."""
    variants = []
    for index, side in enumerate(others):
        described = as_fields("base", base) | as_fields("other", side.description)
        own = dataclasses.replace(measured[index], **described, notices=side.notices + measured[index].notices)
        variants.append(limits.judge(own, job))
    by_name = [(base.name, base_notices), *((variant.other_name, variant.notices) for variant in variants)]
    about_models = {notice for _, own in by_name for notice in own}
    all_notices = [Notice(notice.kind, f"{name}: {notice.message}") for name, own in by_name for notice in own]
    all_notices += [notice for notice in notices.so_far() if notice not in about_models]
    if len(variants) == 1:
        return dataclasses.replace(variants[0], notices=all_notices)
    failures = [f"{variant.other_name}: {failure}" for variant in variants for failure in variant.failures]
    return dataclasses.replace(
        variants[0], passed=not failures, failures=failures, notices=all_notices, variants=variants
    )


def _documents(call: _CompareCall) -> Iterable[AnyDocument]:
    text = call.text
    has_rows = isinstance(text, Path) or (not isinstance(text, str) and (call.label_field or call.field) is not None)
    if not has_rows and (call.label_field or call.field) is not None:
        raise OnnxLossError("A text has no fields. Give a list of dicts, or the pathlib.Path of a file.")
    if (call.contexts if has_rows else call.context_field) is not None:
        raise OnnxLossError(
            "A file's sources are named by context_field, and those of a list of texts are its contexts."
        )
    if isinstance(text, Path):
        return inputs.documents([str(text)], call.part(ReadOptions))
    if has_rows:
        return inputs.of_rows(text, call.part(ReadOptions))
    if isinstance(text, str):
        as_path = Path(text[-_LONGEST_FILE_NAME:])
        if sources.format_of(as_path) and as_path.is_file():
            raise OnnxLossError(f"{text!r} would be scored as text. To read that file, pass pathlib.Path({text!r}).")
    return as_corpus(text, call.contexts, call)
