"""Can I ship this quantised, or fine-tuned, model?"""

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

from onnxloss import notices
from onnxloss.checks.compare import by_byte, by_token, limits
from onnxloss.checks.compare.comparison import Comparison
from onnxloss.checks.pages import job_summary, page
from onnxloss.checks.pages.passages import Passages
from onnxloss.corpus.read import sources
from onnxloss.errors import OnnxLossError
from onnxloss.jobs import compare_sides, inputs
from onnxloss.jobs.compare_sides import LoadedSide, Side
from onnxloss.notices import Notice
from onnxloss.options.group import keywords_of
from onnxloss.options.jobs import CompareJob
from onnxloss.options.models import LoadOptions
from onnxloss.options.reading import ReadOptions
from onnxloss.options.scoring import Limits
from onnxloss.scoring.arguments import as_corpus
from onnxloss.scoring.model import Model
from onnxloss.scoring.perplexity.documents import AnyDocument
from onnxloss.scoring.perplexity.windowed_corpus import Method
from onnxloss.store import staging

_LONGEST_FILE_NAME = 200  # characters; the system refuses even to look for a much longer one


@dataclass(frozen=True)
class _CompareCall(CompareJob):
    base: Any = dataclasses.field()
    other: Any = dataclasses.field()
    text: Any = dataclasses.field()
    _: KW_ONLY
    contexts: Iterable[str] | None = None


@keywords_of(_CompareCall)
def compare(call: _CompareCall) -> Comparison:
    """Compare two models on a text, some documents, or the file at a `Path`.

    `also` is one more model, or a list of them. `revision` and `subfolder` are those of `base`, and `other` has its own
    two. `adapter_base` is `load`'s `base`. Encoder-decoders need sources: `contexts`, or a file's `context_field`.
    """
    method = Method.of(call, has_sources=call.contexts is not None or call.context_field is not None)
    return run(call.base, call.other, _documents(call), method, call)


def _sides(base: Any, other: Any, job: CompareJob) -> list[Side]:
    loading = job.part(LoadOptions, base=job.adapter_base)
    plain = dataclasses.replace(loading, revision=None, subfolder=None)
    of_other = dataclasses.replace(plain, revision=job.other_revision, subfolder=job.other_subfolder)
    also = job.also if isinstance(job.also, list | tuple | None) else [job.also]
    return [Side(base, loading), Side(other, of_other), *(Side(model, plain) for model in also or ())]


def run(base: Any, other: Any, documents: Iterable[AnyDocument], method: Method, job: CompareJob) -> Comparison:
    if not method.protocol.weighs_tokens_equally:
        raise OnnxLossError(
            f"The {method.protocol.name} protocol does not weigh tokens alike, so it has no paired ratio. Use sliding."
        )
    sides = _sides(base, other, job)
    html, markdown = (None if path is None else Path(path) for path in (job.html, job.markdown))
    models = [side.model for side in sides if isinstance(side.model, str | Path)]
    staging.refuse_clashes(inputs=[*models, *inputs.files_behind(documents)], outputs=[markdown])
    staging.refuse_clashes(inputs=[], outputs=[html, markdown])
    page.refuse_overwrite(html)
    job_summary.ensure_appendable(markdown)
    first, others = compare_sides.load_all(sides[0], sides[1:])
    method = first.model.engine.task.fit(method)
    with notices.gathering(first.model.allowed):
        measured, passages = _measure(first.model, [side.model for side in others], documents, method, job)
        named = (
            dataclasses.replace(own, base_name=first.name, other_name=side.name, notices=side.notices + own.notices)
            for own, side in zip(measured, others, strict=True)
        )
        result = _together(first, [limits.judge(own, job) for own in named])
    if html is not None:
        page.write_for_comparison(html, result, passages, first.model.tokenizer)
    if markdown is not None:
        job_summary.append(markdown, result.to_markdown())
    return result


def _measure(
    base: Model, others: Sequence[Model], documents: Iterable[AnyDocument], method: Method, job: CompareJob
) -> tuple[list[Comparison], dict[int, Passages]]:
    """A comparison for each other model, and by their indices the passages of those with the base's vocabulary.

    Each gets the window that it would get alone. Those that agree in it, and in vocabulary, share a run of the base.
    """
    groups: dict[tuple[int, bool], list[int]] = {}
    for index, other in enumerate(others):
        shares_vocabulary = base.tokenizer.shares_vocabulary(other.tokenizer)
        if not shares_vocabulary:
            _refuse_for_another_vocabulary(other, job)
        groups.setdefault((_window(method, base, other), shares_vocabulary), []).append(index)
    widest = max(window for window, _ in groups)
    validate = inputs.validator(base.engine.task, base.tokenizer, dataclasses.replace(method, window=widest))
    documents = inputs.validated(documents, validate)
    if list(groups) != [(widest, True)]:
        documents = list(documents)  # they are read more than once

    results: dict[int, Comparison] = {}
    passages: dict[int, Passages] = {}
    for (window, shares_vocabulary), indices in groups.items():
        options, models = dataclasses.replace(method, window=window), [others[index] for index in indices]
        if shares_vocabulary:
            shown = {index: Passages() for index in indices if job.html is not None}
            observers = [own.add_pair for own in shown.values()]
            measured = by_token.compare(base, models, documents, options, job.progress, observers)
            passages |= shown
        else:
            measured = by_byte.compare(base, models, list(documents), options, job.progress)
        narrow = _about_window(window, _window(method, base))
        for index, own in zip(indices, measured, strict=True):
            results[index] = dataclasses.replace(own, notices=narrow + own.notices)
    return [results[index] for index in range(len(others))], dict(sorted(passages.items()))


def _window(method: Method, *models: Model) -> int:
    context_lengths = (model.manifest.model.context_length for model in models)
    return method.windowing(min(filter(None, context_lengths), default=None)).window


def _about_window(window: int, of_the_base: int) -> list[Notice]:
    message = f"Its context length is {window:,}, so it is compared in windows of that, and not of {of_the_base:,}."
    return [Notice("narrow-window", message)] if window < of_the_base else []


def _refuse_for_another_vocabulary(other: Model, job: CompareJob) -> None:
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


def _together(base: LoadedSide, variants: list[Comparison]) -> Comparison:
    """Each failure, and each notice that is about one model, says which."""
    by_name = [(base.name, base.notices), *((variant.other_name, variant.notices) for variant in variants)]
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
    if (call.contexts if isinstance(text, Path) else call.context_field) is not None:
        raise OnnxLossError(
            "A file's sources are named by context_field, and those of a list of texts are its contexts."
        )
    if isinstance(text, Path):
        return inputs.documents([str(text)], call.part(ReadOptions))
    if isinstance(text, str):
        as_path = Path(text[-_LONGEST_FILE_NAME:])
        if sources.format_of(as_path) and as_path.is_file():
            raise OnnxLossError(f"{text!r} would be scored as text. To read that file, pass pathlib.Path({text!r}).")
    return as_corpus(text, call.contexts, call.chat)
