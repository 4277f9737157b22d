"""Can I ship this quantised, or fine-tuned, model?"""

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxloss import notices
from onnxloss.checks.compare import by_byte, by_token
from onnxloss.checks.compare.comparison import Comparison
from onnxloss.checks.compare.limits import Limits
from onnxloss.checks.pages import job_summary, page
from onnxloss.checks.pages.passages import Passages
from onnxloss.corpus.read import sources
from onnxloss.corpus.read.read_options import ReadOptions
from onnxloss.errors import OnnxLossError
from onnxloss.jobs import compare_sides, inputs
from onnxloss.jobs.compare_sides import LoadedSide, Side
from onnxloss.jobs.load import LoadOptions
from onnxloss.notices import Notice
from onnxloss.scoring import tasks
from onnxloss.scoring.arguments import as_corpus
from onnxloss.scoring.chat.conversations import chosen_turns
from onnxloss.scoring.model import Model
from onnxloss.scoring.perplexity import protocols
from onnxloss.scoring.perplexity.documents import AnyDocument
from onnxloss.scoring.perplexity.windowed_corpus import PerplexityOptions
from onnxloss.store import staging

_LONGEST_FILE_NAME = 200  # characters; the system refuses even to look for a much longer one


@dataclass(frozen=True)
class CompareJob:
    perplexity: PerplexityOptions
    limits: Limits
    html: Path | None = None
    markdown: Path | None = None
    show_progress: bool = False

    def __post_init__(self) -> None:
        protocol = self.perplexity.protocol
        if not protocol.weighs_tokens_equally:
            raise OnnxLossError(
                f"The {protocol.name} protocol does not weigh tokens alike, so it has no paired ratio. Use sliding."
            )


@notices.gathers
def compare(
    base: Any,
    other: Any,
    text: Any,
    *,
    also: Any = (),
    max_ppl_increase: float | None = None,
    max_kl: float | None = None,
    protocol: str = "sliding",
    window: int | None = None,
    stride: int | None = None,
    max_windows: int | None = None,
    wikitext: bool = False,
    chat: bool = False,
    turns: str | None = None,
    contexts: Iterable[str] | None = None,
    context_field: str | None = None,
    masking: str | None = None,
    html: str | Path | None = None,
    markdown: str | Path | None = None,
    progress: bool = False,
    other_revision: str | None = None,
    other_subfolder: str | None = None,
    adapter_base: str | Path | None = None,
    allow: notices.Words = None,
    **load_keywords: Any,
) -> Comparison:
    """Compare two models on a text, some documents, or the file at a `Path`. Other keywords go to `load`.

    `also` is one more model, or a list of them. `revision` and `subfolder` are those of `base`, and `other` has its own
    two. `adapter_base` is `load`'s `base`. Encoder-decoders need sources: `contexts`, or a file's `context_field`.
    """
    method = protocols.by_name(protocol, chosen_turns(chat, turns))
    has_sources = contexts is not None or context_field is not None
    job = CompareJob(
        PerplexityOptions(method, window, stride, None, max_windows, wikitext, masking, has_sources),
        Limits(max_ppl_increase, max_kl),
        html=None if html is None else Path(html),
        markdown=None if markdown is None else Path(markdown),
        show_progress=progress,
    )
    loading = LoadOptions.from_keywords(**load_keywords, base=adapter_base)
    more = also if isinstance(also, list | tuple) else [also]
    others = other_sides(loading, other, other_revision, other_subfolder, more)
    return run(Side(base, loading), others, _documents(text, chat, contexts, context_field), job)


def other_sides(
    loading: LoadOptions, other: Any, revision: str | None, subfolder: str | None, also: Sequence[Any]
) -> list[Side]:
    """`loading` is the base's. Only `other` has a revision and a subfolder of its own."""
    plain = dataclasses.replace(loading, revision=None, subfolder=None)
    first = Side(other, dataclasses.replace(plain, revision=revision, subfolder=subfolder))
    return [first, *(Side(model, plain) for model in also)]


def run(base: Side, others: Sequence[Side], documents: Iterable[AnyDocument], job: CompareJob) -> Comparison:
    models = [side.model for side in (base, *others) if isinstance(side.model, str | Path)]
    staging.refuse_clashes(inputs=[*models, *inputs.files_behind(documents)], outputs=[job.markdown])
    staging.refuse_clashes(inputs=[], outputs=[job.html, job.markdown])
    page.refuse_overwrite(job.html)
    job_summary.ensure_appendable(job.markdown)
    loaded_base, loaded_others = compare_sides.load_all(base, others)
    job = dataclasses.replace(job, perplexity=tasks.fit(job.perplexity, loaded_base.model.task))
    with notices.gathering(loaded_base.model.allowed):
        inputs.try_conversations(documents, loaded_base.model.tokenizer, job.perplexity.protocol.turns)
        measured, passages = _measure(loaded_base.model, [side.model for side in loaded_others], documents, job)
        variants = [
            job.limits.judge(
                dataclasses.replace(
                    own, base_name=loaded_base.name, other_name=side.name, notices=side.notices + own.notices
                )
            )
            for own, side in zip(measured, loaded_others, strict=True)
        ]
        result = _together(loaded_base, variants)
    if job.html is not None:
        page.write_for_comparison(job.html, result, passages, loaded_base.model.tokenizer)
    if job.markdown is not None:
        job_summary.append(job.markdown, result.to_markdown())
    return result


def _measure(
    base: Model, others: Sequence[Model], documents: Iterable[AnyDocument], job: CompareJob
) -> tuple[list[Comparison], dict[int, Passages]]:
    """A comparison for each other model, and by their indices the passages of those with the base's vocabulary.

    Each gets the window that it would get alone. Those that agree in it, and in vocabulary, share a run of the base.
    """
    groups: dict[tuple[int, bool], list[int]] = {}
    for index, other in enumerate(others):
        shares_vocabulary = base.tokenizer.shares_vocabulary(other.tokenizer)
        if not shares_vocabulary:
            _refuse_for_another_vocabulary(other, job)
        groups.setdefault((_window(job, base, other), shares_vocabulary), []).append(index)
    widest = max(window for window, _ in groups)
    inputs.try_pairs(documents, base.tokenizer, dataclasses.replace(job.perplexity, window=widest))
    if list(groups) != [(widest, True)]:
        documents = list(documents)  # they are read more than once

    results: dict[int, Comparison] = {}
    passages: dict[int, Passages] = {}
    for (window, shares_vocabulary), indices in groups.items():
        options, models = dataclasses.replace(job.perplexity, window=window), [others[index] for index in indices]
        if shares_vocabulary:
            shown = {index: Passages() for index in indices if job.html is not None}
            observers = [own.add_pair for own in shown.values()]
            measured = by_token.compare(base, models, documents, options, job.show_progress, observers)
            passages |= shown
        else:
            measured = by_byte.compare(base, models, list(documents), options, job.show_progress)
        narrow = _about_window(window, _window(job, base))
        for index, own in zip(indices, measured, strict=True):
            results[index] = dataclasses.replace(own, notices=narrow + own.notices)
    return [results[index] for index in range(len(others))], dict(sorted(passages.items()))


def _window(job: CompareJob, *models: Model) -> int:
    context_lengths = (model.manifest.model.context_length for model in models)
    return job.perplexity.windowing(min(filter(None, context_lengths), default=None)).window


def _about_window(window: int, of_the_base: int) -> list[Notice]:
    message = f"Its context length is {window:,}, so it is compared in windows of that, and not of {of_the_base:,}."
    return [Notice("narrow-window", message)] if window < of_the_base else []


def _refuse_for_another_vocabulary(other: Model, job: CompareJob) -> None:
    if job.limits != Limits() or job.perplexity.max_windows is not None:
        raise OnnxLossError(
            "The tokenizers differ, so perplexity, KL divergence and windows do not compare. Leave out "
            "--max-ppl-increase, --max-kl and --max-windows to compare bits per byte."
        )
    if job.perplexity.protocol.turns is not None and not other.tokenizer.has_chat_template:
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


def _documents(text: Any, chat: bool, contexts: Any, context_field: str | None) -> Iterable[AnyDocument]:
    if (contexts if isinstance(text, Path) else context_field) is not None:
        raise OnnxLossError(
            "A file's sources are named by context_field, and those of a list of texts are its contexts."
        )
    if isinstance(text, Path):
        return inputs.documents([str(text)], ReadOptions(chat=chat, context_field=context_field))
    if isinstance(text, str):
        as_path = Path(text[-_LONGEST_FILE_NAME:])
        if sources.format_of(as_path) and as_path.is_file():
            raise OnnxLossError(f"{text!r} would be scored as text. To read that file, pass pathlib.Path({text!r}).")
    return as_corpus(text, contexts, chat)
