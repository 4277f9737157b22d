"""Score chunks. Besides its figures, a record's result holds extras, which are taken out before it is written."""

import contextvars
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from onnxloss import progress
from onnxloss.corpus.figures import Figures, of_choices, of_text
from onnxloss.corpus.run.chunks import Bundle, Chunk
from onnxloss.corpus.spec import ScoreSpec
from onnxloss.scoring.engine import RunBatches
from onnxloss.scoring.model import Model
from onnxloss.scoring.request import Request
from onnxloss.scoring.rows import answers, regions
from onnxloss.scoring.rows.answered import AnsweredText
from onnxloss.scoring.rows.prepared import PreparedText
from onnxloss.scoring.text.unread import Unread

ScoredChunks = Iterator[tuple[Chunk, list[Figures]]]

_WINDOWS_KEY = "_windows"  # holds [[(ids, index of the first target) for each run of targets], losses]
_UNREAD_KEY = "_unread"  # holds the fields of an `Unread`, unless they are 0


@dataclass(frozen=True)
class PreparedBundles:
    bundles: Sequence[Bundle]
    texts: list[PreparedText]  # one for each item of a bundle, or one for a whole group


def prepare(model: Model, spec: ScoreSpec, bundles: Sequence[Bundle]) -> PreparedBundles:
    if spec.has_choices:
        return PreparedBundles(bundles, model.engine.task.prepare_choices(model.tokenizer, bundles, spec.options))
    items = [item for bundle in bundles for item in bundle]
    if spec.has_groups:
        items = [(None, regions.join(_parts(bundle))) for bundle in bundles]
    return PreparedBundles(bundles, model.engine.task.prepare(model.tokenizer, items, spec.options))


def score(
    model: Model,
    spec: ScoreSpec,
    prepared: PreparedBundles,
    advance: progress.Advance = progress.ignore,
    run_batches: RunBatches | None = None,
) -> list[Figures]:
    """Those of each record."""
    answered = answers.answer(model.engine, model.tokenizer, prepared.texts, spec.options, advance, run_batches)
    results: list[Figures] = []
    start = 0
    for bundle in prepared.bundles:
        own = slice(start, start + (len(bundle) if spec.has_choices else 1))
        start = own.stop
        if spec.has_choices:
            bundle_results = [of_choices(answered[own], spec)]
        else:
            (whole,) = answered[own]
            parts = regions.split(model.tokenizer, whole, _parts(bundle)) if spec.has_groups else [whole]
            bundle_results = [of_text(model.tokenizer, part, spec) for part in parts]
        results += [bundle_results[0] | _extras(prepared.texts[own], answered[own], spec), *bundle_results[1:]]
    return results


def _parts(group: Bundle) -> list[str]:
    return [str(text) for _, text in group]


def _extras(prepared: Sequence[PreparedText], answered: Sequence[AnsweredText], spec: ScoreSpec) -> Figures:
    extras: Figures = {}
    unread = sum((text.unread for text in prepared), Unread())
    if unread != Unread():
        extras[_UNREAD_KEY] = vars(unread)
    if spec.keep_windows:
        runs = [run for request in prepared[0].requests for run, _ in request.runs()]
        windows = [(run.lead_in.tolist() + run.targets.tolist(), len(run.lead_in)) for run in runs]
        extras[_WINDOWS_KEY] = [windows, answered[0].values["loss"].tolist()]
    return extras


def take_windows(figures: Figures) -> list[tuple[Request, np.ndarray]]:
    """Remove what `keep_windows` added to a record's figures, and return it as requests with their losses."""
    windows, losses = figures.pop(_WINDOWS_KEY, ([], []))
    answered = []
    scored_count = 0
    for ids, first_target in windows:
        _, first_target_of_text = windows[0]
        start = max(first_target_of_text + scored_count - first_target, 0)  # its targets follow the last window's
        request = Request.next_tokens(np.array(ids), first_target, start)
        answered.append((request, np.array(losses[scored_count : scored_count + request.target_count])))
        scored_count += request.target_count
    return answered


def take_unread(figures: Figures) -> Unread:
    return Unread(**figures.pop(_UNREAD_KEY, {}))


def in_this_process(
    model: Model,
    spec: ScoreSpec,
    chunks: Iterable[Chunk],
    advance: progress.Advance,
    run_batches: RunBatches | None = None,
) -> ScoredChunks:
    """Score chunks in order. `advance` counts records."""
    for chunk, prepared in _prepared_ahead(model, spec, chunks):
        advance_by_tokens = _as_share_of_records(advance, len(chunk.records), answers.count_predictions(prepared.texts))
        figures = score(model, spec, prepared, advance_by_tokens, run_batches)
        advance_by_tokens(0)  # completes a chunk that had no token to score
        yield chunk, figures


def _prepared_ahead(model: Model, spec: ScoreSpec, chunks: Iterable[Chunk]) -> Iterator[tuple[Chunk, PreparedBundles]]:
    """Each chunk, tokenised. A thread works on the next one while the caller runs the model.

    The thread gets a copy of the caller's context, so that its notices reach the job.
    """
    with ThreadPoolExecutor(1) as thread:
        waiting: list[tuple[Chunk, Future[PreparedBundles]]] = []
        for chunk in chunks:
            if chunk.records:
                in_context = contextvars.copy_context().run
                waiting.append((chunk, thread.submit(in_context, prepare, model, spec, chunk.bundles)))
            while len(waiting) > (0 if chunk.ends_in_a_pause else 1):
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
