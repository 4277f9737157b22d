"""A result for each record of a corpus, to a stream or to files."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxloss import notices
from onnxloss.checks.pages import page
from onnxloss.checks.pages.passages import Passages
from onnxloss.corpus.read import sources, wikitext
from onnxloss.corpus.read.read_options import ReadOptions, field_names
from onnxloss.corpus.read.reader import Reader
from onnxloss.corpus.read.sources import InputFile
from onnxloss.corpus.run import corpus_run, resume
from onnxloss.corpus.run.corpus_run import CorpusRun, Emit
from onnxloss.corpus.run.selection import Filter
from onnxloss.corpus.run.summary import Summary
from onnxloss.corpus.spec import Task
from onnxloss.corpus.write.outputs import Destination
from onnxloss.errors import OnnxLossError, check_choice
from onnxloss.jobs.load import LoadOptions, load_model
from onnxloss.notices import warn
from onnxloss.scoring import tasks
from onnxloss.scoring.chat.conversations import turns_to_score
from onnxloss.scoring.model import Model
from onnxloss.scoring.rows.texts import ScoreOptions
from onnxloss.store import staging
from onnxloss.store.manifest import SEQ2SEQ, not_for_task


@dataclass(frozen=True)
class ScoreJob:
    options: ScoreOptions
    reading: ReadOptions
    filter: Filter
    rows: str | None = None
    output: Destination | None = None
    overwrite: bool = False
    html: Path | None = None
    ray_address: str | None = None
    show_progress: bool = True

    @property
    def task(self) -> Task:
        """--rows asks for its own list."""
        options = self.options
        if self.rows is not None:
            options = dataclasses.replace(options, per_word=self.rows == "word", per_token=self.rows == "token")
        return Task(options, self.html is not None, bool(self.reading.choices), bool(self.reading.group_by), self.rows)


@dataclass
class ScoredCorpus(Summary):
    """What `onnxloss.score` returns."""

    output: Path | None = None
    results: list[dict[str, Any]] | None = None  # the rows, if there is no output


@notices.gathers
def score(
    model: Any,
    data: Any,
    output: str | Path | None = None,
    *,
    chat: bool = False,
    turns: str | None = None,
    choices: str | Sequence[str] = (),
    group_by: str | Sequence[str] = (),
    rows: str | None = None,
    overwrite: bool = False,
    html: str | Path | None = None,
    ray: str | None = None,
    progress: bool = False,
    allow: notices.Words = None,
    **keywords: Any,
) -> ScoredCorpus:
    """The `score` command. Its other flags are keywords too.

    `data` is the name of a file, a folder or a pattern, or a list of those. Or it holds the rows themselves: a
    DataFrame, a `datasets.Dataset`, or any dicts. Files are streamed, and rows are held in memory.
    """

    def take(options_type: Any) -> dict[str, Any]:
        return {
            field.name: keywords.pop(field.name) for field in dataclasses.fields(options_type) if field.name in keywords
        }

    turns = turns_to_score(chat, turns, has_context=keywords.get("context_field") is not None)
    job = ScoreJob(
        options=ScoreOptions(**take(ScoreOptions), turns=turns),
        reading=ReadOptions(
            **take(ReadOptions), chat=chat, choices=field_names(choices), group_by=field_names(group_by)
        ),
        filter=Filter(**take(Filter)),
        rows=rows,
        output=None if output is None else Destination.named(output),
        overwrite=overwrite,
        html=None if html is None else Path(html),
        ray_address=ray,
        show_progress=progress,
    )
    loading = LoadOptions.from_keywords(**keywords)
    if isinstance(model, Model) and keywords:
        warn(f"The model is loaded already, so these keywords have no effect: {', '.join(keywords)}.")
    results: list[dict[str, Any]] = []
    names, given_rows = _names_or_rows(data)
    summary = run(model, names, given_rows, job, loading, lambda row: results.append(row.as_dict()))
    if output is None:
        return ScoredCorpus(**vars(summary), results=results)
    return ScoredCorpus(**vars(summary), output=Path(output))


def run(
    model: Any, names: Sequence[str], given_rows: Sequence[Any], job: ScoreJob, loading: LoadOptions, emit: Emit
) -> Summary:
    """Score `given_rows`, then the files that `names` stand for. Without `job.output`, each result goes to `emit`."""
    _refuse_early(job, loading)
    reader = _reader(names, given_rows, job)
    is_loaded = isinstance(model, Model)
    loaded = model if is_loaded else load_model(model, loading, runs_elsewhere=job.ray_address is not None)
    with loaded.gathering():
        return _score(loaded, loaded.folder.name if is_loaded else str(model), reader, job, emit)


def _score(loaded: Model, name: str, reader: Reader, job: ScoreJob, emit: Emit) -> Summary:
    if loaded.task == SEQ2SEQ and job.reading.group_by:
        raise not_for_task("--group-by", SEQ2SEQ, "Give each target a row of its own, with its source")
    tasks.refuse_for_score(loaded.task, job.options, job.reading.chat, job.reading.context_field is not None)
    tasks.prepare(loaded.tokenizer, [], job.options)  # refuses a window or a stride that does not fit
    reader.try_conversations_on(loaded.tokenizer, job.options.turns)
    if loaded.task == SEQ2SEQ:
        reader.try_pairs_on(loaded.tokenizer, job.options.window)

    passages = Passages()
    observe = None if job.html is None else passages.add
    task = dataclasses.replace(job.task, model_task=loaded.task)
    scoring = CorpusRun(loaded, reader, task, job.filter, job.ray_address, observe, job.show_progress)
    if job.output is not None:
        summary = resume.to_files(scoring, job.output, job.overwrite)
    elif job.filter.keep_fraction is not None:
        summary = resume.to_stream_at_the_end(scoring, emit)
    else:
        summary = corpus_run.to_stream(scoring, emit)

    if job.html is not None and job.output is not None and summary.already_done:
        message = f"{job.output.path} was finished before, so {job.html} is not written now. Pass --overwrite for both."
        if not job.html.exists():
            raise OnnxLossError(message)
        warn(message)
    elif job.html is not None:
        table = [("Rows", f"{summary.rows:,}"), ("Tokens", f"{summary.tokens:,}"), ("Task", loaded.task)]
        page.write_for_one_model(job.html, f"Scores by {name}", table, summary.notices, passages, loaded.tokenizer)
    return summary


def _refuse_early(job: ScoreJob, loading: LoadOptions) -> None:
    staging.refuse_clashes(inputs=[], outputs=[None if job.output is None else job.output.path, job.html])
    page.refuse_overwrite(job.html)
    options, reading = job.options, job.reading
    if job.rows is not None:
        check_choice("rows", job.rows, ("word", "token"))
        asks_for_the_other = options.per_token if job.rows == "word" else options.lists_words
        if asks_for_the_other:
            raise OnnxLossError("--rows lists either words or tokens. Leave out the flags for the other, or run twice.")
    if reading.chat:
        job.task.options.refuse_for_chat()
    if reading.choices and (job.task.lists or job.filter.is_active or job.html is not None):
        raise OnnxLossError(
            "--choices gives one sum for each choice, and no tokens, words, page or perplexity to filter by. "
            "For those, score one choice at a time with --field."
        )
    if reading.context_field is not None and options.stride is not None:
        raise OnnxLossError("A continuation keeps as much context as fits, so it has no stride. Leave out --stride.")
    if job.ray_address is not None and ":" in loading.run.provider:
        raise OnnxLossError("Ray gives each worker its own GPU. Pass --provider cuda, with no number.")
    if job.overwrite and job.output is None:
        warn("--overwrite has no effect without -o.")


def _reader(names: Sequence[str], given_rows: Sequence[Any], job: ScoreJob) -> Reader:
    reading = dataclasses.replace(job.reading, for_score=True)
    inputs = [InputFile("the input", None, rows=given_rows)] if given_rows else []
    if wikitext.is_chosen(names):
        return Reader([*inputs, wikitext.fetch()], reading)
    # A folder or a pattern must not take in what an earlier run of this command wrote there.
    earlier_output = job.output.path if job.output is not None and job.output.journal.exists() else None
    files = sources.expand(names, leave_out=[path for path in (earlier_output, job.html) if path is not None])
    return Reader(inputs + files, reading)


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
