"""Can I ship this quantised, or fine-tuned, model?"""

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxloss import notices
from onnxloss.checks import compare_models, job_summary, page
from onnxloss.checks.comparison import Comparison
from onnxloss.checks.limits import Limits
from onnxloss.checks.passages import Passages
from onnxloss.corpus import sources
from onnxloss.corpus.read_options import ReadOptions
from onnxloss.errors import OnnxLossError
from onnxloss.jobs import compare_sides, inputs
from onnxloss.jobs.compare_sides import Side
from onnxloss.jobs.load import LoadOptions
from onnxloss.scoring import protocols, tasks
from onnxloss.scoring.arguments import as_corpus
from onnxloss.scoring.chat.conversations import chosen_turns
from onnxloss.scoring.documents import AnyDocument
from onnxloss.scoring.model import Model
from onnxloss.scoring.windowed_corpus import PerplexityOptions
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
    inputs.try_conversations(documents, loaded_base.model.tokenizer, job.perplexity.protocol.turns)

    measured, passages = _measure(loaded_base.model, [side.model for side in loaded_others], documents, job)
    variants = [
        job.limits.judge(
            dataclasses.replace(own, base_name=loaded_base.name, other_name=side.name, notes=side.notes + own.notes)
        )
        for own, side in zip(measured, loaded_others, strict=True)
    ]
    result = _together(variants)
    if job.html is not None:
        page.write_for_comparison(job.html, result, passages, loaded_base.model.tokenizer)
    if job.markdown is not None:
        job_summary.append(job.markdown, result.to_markdown())
    return result


def _measure(
    base: Model, others: Sequence[Model], documents: Iterable[AnyDocument], job: CompareJob
) -> tuple[list[Comparison], dict[int, Passages]]:
    """A comparison for each other model, and by their indices the passages of those with the base's vocabulary."""
    context_lengths = (model.manifest.model.context_length for model in (base, *others))
    window = job.perplexity.windowing(min(filter(None, context_lengths), default=None)).window
    options = dataclasses.replace(job.perplexity, window=window)
    inputs.try_pairs(documents, base.tokenizer, options)
    alike = {index: model for index, model in enumerate(others) if base.tokenizer.shares_vocabulary(model.tokenizer)}
    unlike = {index: model for index, model in enumerate(others) if index not in alike}
    results: dict[int, Comparison] = {}
    if unlike:
        if job.limits != Limits() or options.max_windows is not None:
            raise OnnxLossError(
                "The tokenizers differ, so perplexity, KL divergence and windows do not compare. Leave out "
                "--max-ppl-increase, --max-kl and --max-windows to compare bits per byte."
            )
        if options.protocol.turns is not None and not all(own.tokenizer.has_chat_template for own in unlike.values()):
            raise OnnxLossError(
                "A model has another vocabulary than the base and no chat template, so it cannot read a conversation. "
                "Compare them on plain text, without --chat."
            )
        documents = list(documents)
        by_byte = compare_models.by_byte(base, list(unlike.values()), documents, options, job.show_progress)
        results |= zip(unlike, by_byte, strict=True)
    passages = {index: Passages() for index in alike if job.html is not None}
    if alike:
        observers = [own.add_pair for own in passages.values()]
        by_token = compare_models.by_token(base, list(alike.values()), documents, options, job.show_progress, observers)
        results |= zip(alike, by_token, strict=True)
    return [results[index] for index in range(len(others))], passages


def _together(variants: list[Comparison]) -> Comparison:
    """Each failure and note says which model it is about."""
    notes = [f"{variant.other_name}: {note}" for variant in variants for note in variant.notes]
    if len(variants) == 1:
        return dataclasses.replace(variants[0], notes=notes)
    failures = [f"{variant.other_name}: {failure}" for variant in variants for failure in variant.failures]
    return dataclasses.replace(variants[0], passed=not failures, failures=failures, notes=notes, variants=variants)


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
