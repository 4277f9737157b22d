"""Score a corpus to a stream, or to a file that appears whole and whose run can resume."""

import dataclasses
import logging
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from onnxloss import progress
from onnxloss.corpus import chunks, journal, writers
from onnxloss.corpus.chunks import Chunk, Figures, Task
from onnxloss.corpus.files import Input
from onnxloss.corpus.journal import Journal
from onnxloss.corpus.reader import Reader
from onnxloss.corpus.writers import Record
from onnxloss.errors import OnnxLossError
from onnxloss.scoring.engine import RunBatch
from onnxloss.scoring.model import Model
from onnxloss.scoring.perplexity import Observer
from onnxloss.scoring.request import Request
from onnxloss.scoring.totals import warn_if_guessing
from onnxloss.store import manifest, staging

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
            for record in _records(job, chunk, figures, summary, job.observe):
                emit(record)
    return _conclude(job, summary)


def to_file(job: Job, output: Path, overwrite: bool) -> Summary:
    writers.format_for(output)
    for source in job.reader.inputs:
        if source.path is not None and output.exists() and output.samefile(source.path):
            raise OnnxLossError(f"{output} is also an input, and is never overwritten. Choose another -o.")
    if output.is_dir():
        raise OnnxLossError(f"{output} is a folder. Give -o a file name.")
    if not overwrite and not journal.path_for(output).exists():
        _refuse_existing(output)
    with journal.opened(output, overwrite) as done, tempfile.TemporaryDirectory() as scratch:
        inputs = [_rereadable(source, Path(scratch) / str(n)) for n, source in enumerate(job.reader.inputs)]
        job = dataclasses.replace(job, reader=Reader(inputs, job.reader.options))
        identity = _identity(job)
        if (finished := _resume(done, identity, output, overwrite)) is not None:
            return finished

        # Reading everything first finds a bad row now, not after hours of scoring.
        total = sum(1 for _ in job.reader)
        if writers.format_for(output) == "parquet":
            writers.parquet_schema(row.fields for row in job.reader)
        done.note("format", journal.FORMAT)
        done.note("identity", identity)
        with progress.bar("Scoring rows", total, job.show_progress) as advance:
            waiting = _unscored(chunks.split(job.reader), done, advance)
            for chunk, figures in job.score(waiting, advance, done.replaying(job.model.engine.runner.run)):
                done.record(chunk.index, figures)
        return _write(job, done, identity, output)


def _write(job: Job, done: Journal, identity: dict[str, Any], output: Path) -> Summary:
    def records(summary: Summary, observe: Observer | None = None) -> Iterator[Record]:
        for chunk in chunks.split(job.reader):
            yield from _records(job, chunk, done.figures(chunk.index), summary, observe)

    if _input_digests(job) != identity["input"]:
        raise OnnxLossError("The input changed while it was being scored. Run again with --overwrite.")
    summary = Summary()
    for _ in records(summary, job.observe):
        pass
    _conclude(job, summary)
    with staging.staged_file(output, exclusive=True) as path:
        writers.write(path, output, lambda: records(Summary()))
        done.note("finished", {"digest": journal.file_digest(path), "summary": vars(summary)})
    done.clear("chunks", "batches")
    return summary


def _resume(done: Journal, identity: dict[str, Any], output: Path, overwrite: bool) -> Summary | None:
    """The summary of a finished run, or None if there is work to do."""
    before, finished = done.fact("identity"), done.fact("finished")
    if before is None or (finished and not output.exists() and not done.has(0)):
        done.clear()
    elif changed := [part for part in identity if identity[part] != before.get(part)]:
        raise OnnxLossError(
            f"{output} was begun before, and the {' and '.join(changed)} changed since. "
            "Pass --overwrite to start again, or choose another -o."
        )
    elif finished and output.exists() and journal.file_digest(output) == finished["digest"]:
        return Summary(**finished["summary"] | {"already_done": True})
    elif not finished:
        status.info("Resuming %s.", output)
    if overwrite:
        done.note("may_replace", journal.file_digest(output) if output.exists() else None)
    elif output.exists() and done.fact("may_replace") != journal.file_digest(output):
        _refuse_existing(output)
    return None


def _refuse_existing(output: Path) -> None:
    if output.exists() and output.stat().st_size:
        raise OnnxLossError(f"{output} exists, and this run did not write it. Pass --overwrite, or choose another -o.")


def _identity(job: Job) -> dict[str, Any]:
    folder, run = job.model.folder, job.model.engine.runner.options
    parts = (manifest.MODEL, manifest.WEIGHTS, manifest.CORE, manifest.TOKENIZER)
    return {
        "model": [journal.file_digest(folder / name) for name in parts if (folder / name).exists()],
        "options": {
            **vars(job.task.options),
            **vars(job.reader.options),
            **vars(job.filter),
            "html": job.task.traced,
            "provider": run.kind,
            "tf32": run.tf32,
            "batch_tokens": run.batch_tokens,
        },
        "input": _input_digests(job),
    }


def _input_digests(job: Job) -> list[str]:
    try:
        return [journal.file_digest(source.path) for source in job.reader.inputs if source.path is not None]
    except OSError as error:
        raise OnnxLossError(f"Cannot read {error.filename}: {error.strerror}.") from error


def _rereadable(source: Input, spool: Path) -> Input:
    if source.rereadable:
        return source
    with (
        spool.open("wb") as file,
        sys.stdin.buffer if source.path is None else source.path.open("rb") as stream,
    ):
        shutil.copyfileobj(stream, file)
    return Input(source.name, spool)


def _unscored(source: Iterable[Chunk], done: Journal, advance: progress.Advance) -> Iterator[Chunk]:
    for chunk in source:
        if done.has(chunk.index):
            advance(len(chunk.rows))
        else:
            yield chunk


def _records(job: Job, chunk: Chunk, figures: Figures, summary: Summary, observe: Observer | None) -> Iterator[Record]:
    for row, ours in zip(chunk.rows, figures, strict=True):
        windows, losses = ours.pop(chunks.WINDOWS, ([], []))
        for ids, first in windows if observe else ():
            request = Request(np.array(ids), first)
            observe(request, np.array(losses[: request.count]))  # type: ignore[misc]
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


def _conclude(job: Job, summary: Summary) -> Summary:
    if not summary.tokens:
        found = f"all {summary.rows:,} rows are empty or a single token" if summary.rows else "there are no rows"
        raise OnnxLossError(f"Nothing to score: {found}. Check the input and --field; --bos scores a single token.")
    summary.bad_rows = job.reader.skipped
    if job.reader.report:
        status.warning(job.reader.report)
    warn_if_guessing(summary.nll, summary.tokens, job.model.manifest.model.vocab_size)
    return summary
