"""One figure for a corpus, with each token's loss and a page if they are asked for."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from onnxloss.checks.pages import page
from onnxloss.checks.pages.passages import Passages
from onnxloss.jobs import inputs
from onnxloss.jobs.load import load_model
from onnxloss.options.jobs import PerplexityJob
from onnxloss.options.models import LoadOptions
from onnxloss.options.reading import ReadOptions
from onnxloss.scoring.perplexity.measure import Perplexity, measure_perplexity
from onnxloss.scoring.perplexity.protocols import WindowedText
from onnxloss.scoring.perplexity.windowed_corpus import Method
from onnxloss.scoring.request import Request
from onnxloss.scoring.text.tokenizer import Tokenizer

SpeltToken = tuple[str, float | None]  # its text, and its loss; None for a token that is only context


@dataclass(frozen=True)
class PerplexityResult:
    perplexity: Perplexity
    tokens: list[SpeltToken]  # empty without `per_token`


def run(model: Any, names: Sequence[str], given_texts: Sequence[str], job: PerplexityJob) -> PerplexityResult:
    """Of `given_texts`, and then of the files that `names` stand for."""
    method = inputs.method_for(names, Method.of(job, has_sources=job.context_field is not None))
    method.protocol.windowing(None, job.window, bos=job.bos)  # refuses what it can before the model is loaded
    documents = inputs.documents(names, job.part(ReadOptions), method.protocol, given_texts)
    page.refuse_overwrite(job.html)
    loaded = load_model(model, job.part(LoadOptions))
    task = loaded.engine.task
    options = task.fit(method)
    documents = inputs.validated(documents, inputs.validator(task, loaded.tokenizer, options))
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
            loaded.engine, loaded.tokenizer, documents, options, job.progress, observe, observe_text
        )
    if job.html is not None:
        title = f"{task.figure_name('Perplexity')} of {model}"
        page.write_for_one_model(Path(job.html), title, result.table(), result.notices, passages, loaded.tokenizer)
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
