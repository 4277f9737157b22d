"""Score a corpus row by row: filter the results, and count them."""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from onnxloss import progress
from onnxloss.corpus import chunks, writers
from onnxloss.corpus.chunks import Chunk, Figures, Task
from onnxloss.corpus.reader import Reader
from onnxloss.corpus.writers import Record
from onnxloss.errors import OnnxLossError
from onnxloss.scoring.engine import RunBatch
from onnxloss.scoring.model import Model
from onnxloss.scoring.perplexity import Observer
from onnxloss.scoring.request import Request
from onnxloss.scoring.totals import warn_if_guessing

status = logging.getLogger("onnxloss.status")


@dataclass(frozen=True)
class Filter:
    min_perplexity: float | None = None
    max_perplexity: float | None = None

    def __post_init__(self) -> None:
        if not (self.min_perplexity or 0) <= (np.inf if self.max_perplexity is None else self.max_perplexity):
            raise OnnxLossError("No perplexity lies between --min-perplexity and --max-perplexity.")

    def keeps(self, perplexity: float | None) -> bool:
        if perplexity is None:
            return self == Filter()
        too_high = self.max_perplexity is not None and perplexity > self.max_perplexity
        return perplexity >= (self.min_perplexity or 0) and not too_high


@dataclass
class Summary:
    rows: int = 0
    written: int = 0
    filtered: int = 0  # outside the bounds
    null_rows: int = 0  # with nothing to score; a filter drops them
    bad_rows: int = 0
    tokens: int = 0
    nll: float = 0.0
    already_done: bool = False


@dataclass(frozen=True)
class Job:
    model: Model
    reader: Reader
    task: Task
    filter: Filter
    ray: str | None = None
    observe: Observer | None = None
    show_progress: bool = True

    def score(
        self, source: Iterable[Chunk], advance: progress.Advance, run_batch: RunBatch | None = None
    ) -> Iterator[tuple[Chunk, Figures]]:
        if self.ray is None:
            return chunks.score_here(self.model, self.task, source, advance, run_batch)
        from onnxloss.corpus import ray

        return ray.score_on_cluster(self.ray, self.model, self.task, source, advance)


def to_stream(job: Job, emit: Callable[[Record], None]) -> Summary:
    summary = Summary()
    with progress.bar("Scoring rows", None, job.show_progress) as advance:
        for chunk, figures in job.score(chunks.split(job.reader), advance):
            for record in records(job, chunk, figures, summary, job.observe):
                emit(record)
    return conclude(job, summary)


def records(job: Job, chunk: Chunk, figures: Figures, summary: Summary, observe: Observer | None) -> Iterator[Record]:
    for row, ours in zip(chunk.rows, figures, strict=True):
        windows, losses = ours.pop(chunks.WINDOWS, ([], []))
        if observe is not None:
            for ids, first in windows:
                request = Request(np.array(ids), first)
                observe(request, np.array(losses[: request.count]))
                losses = losses[request.count :]
        summary.rows += 1
        summary.tokens += ours["tokens"]
        summary.nll += ours["nll"] or 0
        summary.null_rows += not ours["tokens"]
        if job.filter.keeps(ours["perplexity"]):
            summary.written += 1
            yield writers.merge(row.fields, ours)
        else:
            summary.filtered += bool(ours["tokens"])


def conclude(job: Job, summary: Summary) -> Summary:
    if not summary.tokens:
        found = f"all {summary.rows:,} rows are empty or a single token" if summary.rows else "there are no rows"
        raise OnnxLossError(f"Nothing to score: {found}. Check the input and --field; --bos scores a single token.")
    summary.bad_rows = job.reader.skipped
    if job.reader.report:
        status.warning(job.reader.report)
    warn_if_guessing(summary.nll, summary.tokens, job.model.manifest.model.vocab_size)
    return summary
