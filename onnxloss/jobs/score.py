"""A result for each record of a corpus, to a stream or to a file."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxloss.checks.page import Page, refuse_overwrite
from onnxloss.corpus import corpus_run, journal, resume, sources, wikitext, writers
from onnxloss.corpus.chunk_scoring import Task
from onnxloss.corpus.corpus_run import CorpusRun, Filter, Summary
from onnxloss.corpus.figures import ScoredRecord
from onnxloss.corpus.reader import Reader, ReadOptions
from onnxloss.errors import OnnxLossError, warn
from onnxloss.jobs.load import LoadOptions, load_model
from onnxloss.scoring import protocols
from onnxloss.scoring.texts import ScoreOptions
from onnxloss.store import staging


@dataclass(frozen=True)
class ScoreJob:
    options: ScoreOptions
    reading: ReadOptions
    filter: Filter
    output: Path | None = None
    overwrite: bool = False
    html: Path | None = None
    ray_address: str | None = None
    show_progress: bool = True


def run(
    model: Any, names: Sequence[str], job: ScoreJob, loading: LoadOptions, emit: Callable[[ScoredRecord], None]
) -> Summary:
    """Score the files that `names` stand for. Without `job.output`, each scored record goes to `emit`."""
    _refuse_early(job, loading)
    reader = _reader(names, job)
    loaded = load_model(model, loading, runs_elsewhere=job.ray_address is not None)
    protocols.SLIDING.windowing(loaded.manifest.model.context_length, job.options.window, job.options.stride)

    page = Page(loaded.tokenizer)
    has_page = job.html is not None
    scoring = CorpusRun(
        model=loaded,
        reader=reader,
        task=Task(job.options, keep_windows=has_page),
        filter=job.filter,
        ray_address=job.ray_address,
        observe=page.add if has_page else None,
        show_progress=job.show_progress,
    )
    if job.output is None:
        summary = corpus_run.to_stream(scoring, emit)
    else:
        summary = resume.to_file(scoring, job.output, job.overwrite)
    if job.html is not None and summary.already_done:
        message = f"{job.output} was finished before, so {job.html} is not written now. Pass --overwrite for both."
        if not job.html.exists():
            raise OnnxLossError(message)
        warn(message)
    elif job.html is not None:
        page.write(job.html, f"Scores by {model}", [("Rows", f"{summary.rows:,}"), ("Tokens", f"{summary.tokens:,}")])
    return summary


def _refuse_early(job: ScoreJob, loading: LoadOptions) -> None:
    if job.output is not None:
        writers.format_for(job.output)
    staging.refuse_clashes(inputs=[], outputs=[job.output, job.html])
    refuse_overwrite(job.html)
    if job.reading.context_field is not None and job.options.stride is not None:
        raise OnnxLossError("A continuation keeps as much context as fits, so it has no stride. Leave out --stride.")
    if job.ray_address is not None and ":" in loading.run.provider:
        raise OnnxLossError("Ray gives each worker its own GPU. Pass --provider cuda, with no number.")
    if job.overwrite and job.output is None:
        warn("--overwrite has no effect without -o.")


def _reader(names: Sequence[str], job: ScoreJob) -> Reader:
    reading = dataclasses.replace(job.reading, for_score=True)
    if wikitext.is_chosen(names):
        return Reader([wikitext.fetch()], reading)
    # A folder or a pattern must not take in what an earlier run of this command wrote there.
    was_begun = job.output is not None and journal.path_for(job.output).exists()
    return Reader(sources.expand(names, leave_out=job.output if was_begun else None), reading)
