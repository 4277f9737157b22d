"""Score chunks. Besides its figures, a record's result holds notes, which are taken out before it is written."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from onnxloss import progress
from onnxloss.corpus.chunks import Chunk
from onnxloss.corpus.figures import Figures, of_text
from onnxloss.scoring import texts
from onnxloss.scoring.engine import RunBatches
from onnxloss.scoring.model import Model
from onnxloss.scoring.request import Request
from onnxloss.scoring.texts import ContextAndText, PreparedText, ScoreOptions
from onnxloss.scoring.unread import Unread

ScoredChunks = Iterator[tuple[Chunk, list[Figures]]]

_WINDOWS_KEY = "_windows"  # holds [[(ids, index of the first target) for each request], losses]
_UNREAD_KEY = "_unread"  # holds the fields of an `Unread`, unless they are 0


@dataclass(frozen=True)
class Task:
    """What is computed for each record."""

    options: ScoreOptions
    keep_windows: bool = False  # for the HTML page; see `take_windows`


def prepare(model: Model, task: Task, items: Sequence[ContextAndText]) -> list[PreparedText]:
    return texts.prepare(model.tokenizer, model.manifest.model.context_length, items, task.options)


def score(
    model: Model,
    task: Task,
    prepared: Sequence[PreparedText],
    advance: progress.Advance = progress.ignore,
    run_batches: RunBatches | None = None,
) -> list[Figures]:
    answers = texts.answer(model.engine, prepared, task.options.reduction, advance, run_batches)
    results = []
    for text, values in zip(prepared, answers, strict=True):
        figures = of_text(model.tokenizer, text, values, task.options)
        if text.unread != Unread():
            figures[_UNREAD_KEY] = vars(text.unread)
        if task.keep_windows:
            windows = [
                (request.lead_in.tolist() + request.targets.tolist(), len(request.lead_in)) for request in text.requests
            ]
            figures[_WINDOWS_KEY] = [windows, values["loss"].tolist()]
        results.append(figures)
    return results


def take_windows(figures: Figures) -> list[tuple[Request, np.ndarray]]:
    """Remove what `keep_windows` added to a record's figures, and return it as requests with their losses."""
    windows, losses = figures.pop(_WINDOWS_KEY, ([], []))
    answered = []
    scored_count = 0
    for ids, first_target in windows:
        _, first_target_of_text = windows[0]
        start = first_target_of_text + scored_count - first_target  # each window's targets follow the last one's
        request = Request.next_tokens(np.array(ids), first_target, start)
        answered.append((request, np.array(losses[scored_count : scored_count + request.target_count])))
        scored_count += request.target_count
    return answered


def take_unread(figures: Figures) -> Unread:
    return Unread(**figures.pop(_UNREAD_KEY, {}))


def in_this_process(
    model: Model, task: Task, chunks: Iterable[Chunk], advance: progress.Advance, run_batches: RunBatches | None = None
) -> ScoredChunks:
    """Score chunks in order. `advance` counts records."""
    for chunk, prepared in _prepared_ahead(model, task, chunks):
        advance_by_tokens = _as_share_of_records(advance, len(prepared), texts.count_scored_tokens(prepared))
        figures = score(model, task, prepared, advance_by_tokens, run_batches)
        advance_by_tokens(0)  # completes a chunk that had no token to score
        yield chunk, figures


def _prepared_ahead(model: Model, task: Task, chunks: Iterable[Chunk]) -> Iterator[tuple[Chunk, list[PreparedText]]]:
    """Each chunk, tokenised. A thread works on the next one while the caller runs the model."""
    with ThreadPoolExecutor(1) as thread:
        waiting: list[tuple[Chunk, Future[list[PreparedText]]]] = []
        for chunk in chunks:
            waiting.append((chunk, thread.submit(prepare, model, task, chunk.texts)))
            if len(waiting) == 2:
                earlier_chunk, prepared = waiting.pop(0)
                yield earlier_chunk, prepared.result()
        for last_chunk, prepared in waiting:
            yield last_chunk, prepared.result()


def _as_share_of_records(advance: progress.Advance, record_count: int, token_count: int) -> progress.Advance:
    """Batches finish in no order of records, so when a third of the tokens are done, report a third of the records."""
    tokens_done = records_reported = 0

    def advance_by_tokens(tokens: int) -> None:
        nonlocal tokens_done, records_reported
        tokens_done += tokens
        records_done = record_count * tokens_done // token_count if token_count else record_count
        advance(records_done - records_reported)
        records_reported = records_done

    return advance_by_tokens
