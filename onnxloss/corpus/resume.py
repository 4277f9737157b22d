"""Score a corpus to a file that appears whole, in a run that can resume."""

import dataclasses
import logging
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from onnxloss import progress
from onnxloss.corpus import chunks, journal, run, writers
from onnxloss.corpus.chunks import Chunk
from onnxloss.corpus.files import Input
from onnxloss.corpus.journal import Journal
from onnxloss.corpus.reader import Reader
from onnxloss.corpus.run import Job, Summary
from onnxloss.corpus.writers import Record
from onnxloss.errors import OnnxLossError
from onnxloss.scoring.perplexity import Observer
from onnxloss.store import manifest, staging

status = logging.getLogger("onnxloss.status")


def to_file(job: Job, output: Path, overwrite: bool) -> Summary:
    writers.format_for(output)
    for source in job.reader.inputs:
        if source.path is not None and output.exists() and output.samefile(source.path):
            raise OnnxLossError(f"{output} is also an input, and is never overwritten. Choose another -o.")
    staging.ensure_writable(output)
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
            yield from run.records(job, chunk, done.figures(chunk.index), summary, observe)

    if _input_digests(job) != identity["input"]:
        raise OnnxLossError("The input changed while it was being scored. Run again with --overwrite.")
    summary = Summary()
    for _ in records(summary, job.observe):
        pass
    run.conclude(job, summary)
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
    folder, options = job.model.folder, job.model.engine.runner.options
    parts = (manifest.MODEL, manifest.WEIGHTS, manifest.CORE, manifest.TOKENIZER)
    return {
        "model": [journal.file_digest(folder / name) for name in parts if (folder / name).exists()],
        "options": {
            **vars(job.task.options),
            **vars(job.reader.options),
            **vars(job.filter),
            "html": job.task.traced,
            "provider": options.kind,
            "tf32": options.tf32,
            "batch_tokens": options.batch_tokens,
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
    with spool.open("wb") as file, sys.stdin.buffer if source.path is None else source.path.open("rb") as stream:
        shutil.copyfileobj(stream, file)
    return Input(source.name, spool)


def _unscored(source: Iterable[Chunk], done: Journal, advance: progress.Advance) -> Iterator[Chunk]:
    for chunk in source:
        if done.has(chunk.index):
            advance(len(chunk.rows))
        else:
            yield chunk
