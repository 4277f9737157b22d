"""One figure for a corpus, with each token's loss and a page if they are asked for."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from onnxloss.checks.page import Page, refuse_overwrite
from onnxloss.jobs.load import LoadOptions, load_model
from onnxloss.scoring.measure import Perplexity, measure_perplexity
from onnxloss.scoring.request import Request
from onnxloss.scoring.tokenizer import Tokenizer
from onnxloss.scoring.windowed_corpus import PerplexityOptions

SpeltToken = tuple[str, float | None]  # its text, and its loss; None for a first token with nothing before it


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


def run(model: Any, documents: Iterable[str], job: PerplexityJob, loading: LoadOptions) -> PerplexityResult:
    refuse_overwrite(job.html)
    loaded = load_model(model, loading)
    page = Page(loaded.tokenizer)
    tokens: list[SpeltToken] = []

    def observe(request: Request, losses: np.ndarray) -> None:
        if job.html is not None:
            page.add(request, losses)
        if job.per_token:
            tokens.extend(_spell(loaded.tokenizer, request, losses))

    result = measure_perplexity(loaded.engine, loaded.tokenizer, documents, job.options, job.show_progress, observe)
    if job.html is not None:
        page.write(job.html, f"Perplexity of {model}", result.table())
    return PerplexityResult(result, tokens)


def _spell(tokenizer: Tokenizer, request: Request, losses: np.ndarray) -> list[SpeltToken]:
    """The request's targets, after its lead-in if that is one token. The window before has listed a longer one."""
    spellings = tokenizer.spellings(np.concatenate([request.lead_in, request.targets]))
    lead_in_length = len(request.lead_in)
    targets: list[SpeltToken] = list(zip(spellings[lead_in_length:], losses.tolist(), strict=True))
    return [(spellings[0], None), *targets] if lead_in_length == 1 else targets
