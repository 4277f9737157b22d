"""A result for each record of a corpus, to a stream or to files."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxloss.checks.pages import page
from onnxloss.checks.pages.passages import Passages
from onnxloss.corpus.read import sources, wikitext
from onnxloss.corpus.read.reader import Reader
from onnxloss.corpus.read.sources import InputFile
from onnxloss.corpus.run import corpus_run, resume
from onnxloss.corpus.run.corpus_run import CorpusRun, Emit
from onnxloss.corpus.run.selection import Filter
from onnxloss.corpus.run.summary import Summary
from onnxloss.corpus.spec import ScoreSpec
from onnxloss.corpus.write.outputs import Destination
from onnxloss.errors import OnnxLossError
from onnxloss.jobs import inputs
from onnxloss.jobs.load import load_model
from onnxloss.notices import warn
from onnxloss.options.group import given, keywords_of
from onnxloss.options.jobs import ScoreJob
from onnxloss.options.models import LoadOptions
from onnxloss.options.reading import ReadOptions
from onnxloss.scoring.model import Model
from onnxloss.scoring.perplexity.measure import LossObserver
from onnxloss.store import staging


@dataclass
class ScoredCorpus(Summary):
    """What `onnxloss.score` returns."""

    output: Path | None = None
    results: list[dict[str, Any]] | None = None  # the rows, if there is no output


@dataclass(frozen=True)
class _ScoreCall(ScoreJob):
    model: Any
    data: Any
    output: str | Path | None = None


@keywords_of(_ScoreCall)
def score(call: _ScoreCall) -> ScoredCorpus:
    """The `score` command.

    `data` is the name of a file, a folder or a pattern, or a list of those. Or it holds the rows themselves: a
    DataFrame, a `datasets.Dataset`, or any dicts. Files are streamed, and rows are held in memory.
    """
    if isinstance(call.model, Model) and (unused := given(call.part(LoadOptions))):
        warn(f"The model is loaded already, so these keywords have no effect: {', '.join(unused)}.")
    results: list[dict[str, Any]] = []
    output = None if call.output is None else Destination.named(call.output)
    summary = run(call.model, *_names_or_rows(call.data), output, call, lambda row: results.append(row.as_dict()))
    if call.output is None:
        return ScoredCorpus(**vars(summary), results=results)
    return ScoredCorpus(**vars(summary), output=Path(call.output))


def run(
    model: Any, names: Sequence[str], given_rows: Sequence[Any], output: Destination | None, job: ScoreJob, emit: Emit
) -> Summary:
    """Score `given_rows`, then the files that `names` stand for. Without `output`, each result goes to `emit`."""
    html = None if job.html is None else Path(job.html)
    staging.refuse_clashes(inputs=[], outputs=[None if output is None else output.path, html])
    page.refuse_overwrite(html)
    if job.overwrite and output is None:
        warn("--overwrite has no effect without -o.")
    files = [InputFile("the input", None, rows=given_rows)] if given_rows else []
    files += _files(names, output, html)
    is_loaded = isinstance(model, Model)
    loaded = model if is_loaded else load_model(model, job.part(LoadOptions), runs_elsewhere=job.ray is not None)
    passages = Passages()
    with loaded.gathering():
        scoring = _corpus_run(loaded, files, job, None if html is None else passages.add)
        if output is not None:
            summary = resume.to_files(scoring, output, job.overwrite)
        elif job.keep_fraction is not None:
            summary = resume.to_stream_at_the_end(scoring, emit)
        else:
            summary = corpus_run.to_stream(scoring, emit)

    if html is not None and output is not None and summary.already_done:
        message = f"{output.path} was finished before, so {html} is not written now. Pass --overwrite for both."
        if not html.exists():
            raise OnnxLossError(message)
        warn(message)
    elif html is not None:
        table = [("Rows", f"{summary.rows:,}"), ("Tokens", f"{summary.tokens:,}"), ("Task", loaded.task)]
        title = f"Scores by {loaded.folder.name if is_loaded else model}"
        page.write_for_one_model(html, title, table, summary.notices, passages, loaded.tokenizer)
    return summary


def _corpus_run(model: Model, files: list[InputFile], job: ScoreJob, observe: LossObserver | None) -> CorpusRun:
    task = model.engine.task
    reading = inputs.reading_for(task, job.part(ReadOptions, for_score=True))
    task.refuse({"--group-by": job.group_by}, "Give each target a row of its own, with its source")
    task.refuse_given(job, "label_field", "choices", "separator", "rows", "html", "min_perplexity", "max_perplexity")
    task.refuse_for_score(job.scoring, job.chat, has_contexts=job.context_field is not None)
    task.prepare(model.tokenizer, [], job.scoring)  # refuses a window or a stride that does not fit
    if task.needs_contexts:  # a target does not go on from its source, so no space is missing between the two
        reading = dataclasses.replace(reading, separator=job.separator or "")
    reader = Reader(files, reading, inputs.validator(task, model.tokenizer, job.scoring))
    spec = ScoreSpec.of(job, model.manifest.model)
    return CorpusRun(model, reader, spec, _filter(job, spec), job.ray, observe, job.progress)


def _filter(job: ScoreJob, spec: ScoreSpec) -> Filter:
    keeping = job.part(Filter)
    if keeping.is_filtering and keeping.keep_by is None and keeping.ranked_field != spec.results.ranked_by:
        keeping = dataclasses.replace(keeping, keep_by=spec.results.ranked_by)
    if keeping.is_filtering and keeping.ranked_field not in spec.numbers:
        names = ", ".join(spec.numbers[:10]) or "nothing"
        loss = "" if "loss" in spec.numbers else " With --label-field, they also have a loss."
        raise OnnxLossError(f"These rows have no number called {keeping.ranked_field}. --keep-by takes {names}.{loss}")
    return keeping


def _files(names: Sequence[str], output: Destination | None, html: Path | None) -> list[InputFile]:
    if wikitext.is_chosen(names):
        return [wikitext.fetch()]
    # A folder or a pattern must not take in what an earlier run of this command wrote there.
    earlier_output = output.path if output is not None and output.journal.exists() else None
    return sources.expand(names, leave_out=[path for path in (earlier_output, html) if path is not None])


def _names_or_rows(data: Any) -> tuple[list[str], list[Any]]:
    if isinstance(data, str | Path):
        return [str(data)], []
    if hasattr(data, "iterrows"):  # to go through a DataFrame gives the names of its columns
        data = _rows_of_frame(data)
    if isinstance(data, Mapping) or not isinstance(data, Iterable):
        raise OnnxLossError(f"Expected files, a table or a list of dicts, and got {type(data).__name__}.")
    items = list(data)
    if all(isinstance(item, str | Path) for item in items):
        return list(map(str, items)), []
    return [], items


def _rows_of_frame(frame: Any) -> list[dict[Any, Any]]:
    """A named index becomes a field, a missing value None, and an array a list."""
    if any(name is not None and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index()
    rows = frame.astype(object).where(frame.notna(), None).to_dict("records")
    return [{name: cell.tolist() if hasattr(cell, "tolist") else cell for name, cell in row.items()} for row in rows]
