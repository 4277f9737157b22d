"""One figure for a corpus, with each token's loss and a page if they are asked for."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from onnxloss.checks.pages import page
from onnxloss.checks.pages.passages import Passages
from onnxloss.jobs import inputs
from onnxloss.jobs.load import LoadOptions, load_model
from onnxloss.scoring import tasks
from onnxloss.scoring.perplexity.documents import AnyDocument
from onnxloss.scoring.perplexity.measure import Perplexity, measure_perplexity
from onnxloss.scoring.perplexity.protocols import WindowedText
from onnxloss.scoring.perplexity.windowed_corpus import PerplexityOptions
from onnxloss.scoring.request import Request
from onnxloss.scoring.text.tokenizer import Tokenizer
from onnxloss.scoring.wording import figure_name

SpeltToken = tuple[str, float | None]  # its text, and its loss; None for a token that is only context


@dataclass(frozen=True)
class PerplexityJob:
    options: PerplexityOptions
    per_token: bool = False
    html: Path | None = None
    show_progress: bool = True


@dataclass(frozen=True)
class PerplexityResult:
    perplexity: Perplexity
    tokens: list[SpeltToken]  # empty without `per_token`


def run(model: Any, documents: Iterable[AnyDocument], job: PerplexityJob, loading: LoadOptions) -> PerplexityResult:
    page.refuse_overwrite(job.html)
    loaded = load_model(model, loading)
    options = tasks.fit(job.options, loaded.task)
    inputs.try_conversations(documents, loaded.tokenizer, options.protocol.turns)
    inputs.try_pairs(documents, loaded.tokenizer, options)
    passages = Passages()
    texts: list[WindowedText] = []
    window_losses: list[np.ndarray] = []

    def observe(request: Request, losses: np.ndarray) -> None:
        if job.html is not None:
            passages.add(request, losses)
        if job.per_token:
            window_losses.append(losses)

    observe_text = texts.append if job.per_token else None
    with loaded.gathering():
        result = measure_perplexity(
            loaded.engine, loaded.tokenizer, documents, options, job.show_progress, observe, observe_text
        )
    if job.html is not None:
        title = f"{figure_name('Perplexity', loaded.task)} of {model}"
        page.write_for_one_model(job.html, title, result.table(), result.notices, passages, loaded.tokenizer)
    return PerplexityResult(result, list(_spell(loaded.tokenizer, texts, iter(window_losses))))


def _spell(
    tokenizer: Tokenizer, texts: Iterable[WindowedText], window_losses: Iterator[np.ndarray]
) -> Iterator[SpeltToken]:
    """Each token once, up to the last of its text that was scored."""
    for text in texts:
        spellings = tokenizer.spell(text.text, text.tokens)
        listed = 0
        for request in text.requests:
            request_losses = next(window_losses)
            for run, own in request.runs():
                start, stop = run.target_range
                losses = [None] * (start - listed) + request_losses[own].tolist()
                yield from zip(itertools.islice(spellings, len(losses)), losses, strict=True)
                listed = stop
