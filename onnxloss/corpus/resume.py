"""Score a corpus to files that appear whole, in a run that can resume.

The figures go into the journal as they come, and the outputs are written from there at the end. The figures then stay,
so that another filter needs no scoring. The journal's facts, where KEY is an `OutputFile.key`:

    format           the journal's version
    identity         the model, the options and the input, as corpus/run_identity.py gives them
    may_replaceKEY   the digest of a file that was found there and may go: our own, or one that --overwrite allows
    wroteKEY         the digest of the file that was last written for there
    finished         the filter and the summary, once every output is written
"""

import contextlib
import dataclasses
import io
import itertools
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from onnxloss import progress
from onnxloss.corpus import chunks, fields, journal, journal_upgrades, run_identity, sources, writers
from onnxloss.corpus.chunks import Chunk
from onnxloss.corpus.corpus_run import CorpusRun, Emit
from onnxloss.corpus.figures import ScoredRecord
from onnxloss.corpus.journal import Journal
from onnxloss.corpus.outputs import Destination, OutputFile
from onnxloss.corpus.records import Record
from onnxloss.corpus.run_identity import Identity
from onnxloss.corpus.selection import Filter, Rank
from onnxloss.corpus.sources import InputFile
from onnxloss.corpus.summary import Summary, Tally
from onnxloss.errors import OnnxLossError
from onnxloss.store import cache, staging

Write = Callable[[Path, writers.ReadRecords], None]


def to_files(run: CorpusRun, destination: Destination, overwrite: bool) -> Summary:
    outputs = destination.files(run.reader.inputs)
    for output in outputs:
        staging.ensure_writable(output.path)
        if not overwrite and not destination.journal.exists():
            _refuse_existing(output.path)
    with _started(run, destination, overwrite) as (saved, tally):
        identity = run_identity.of(run)
        journal_upgrades.upgrade(saved, run, identity, destination)
        _check_earlier_run(saved, identity, destination, outputs)
        found_digests = [cache.file_digest(output.path) if output.path.exists() else None for output in outputs]
        if _is_done(saved, run.filter, outputs, found_digests):
            return dataclasses.replace(Summary(**saved.fact("finished")["summary"]), already_done=True)
        for output, digest in zip(outputs, found_digests, strict=True):
            _claim(saved, output, digest, overwrite)

        destination.warn_of_other_files(outputs)
        _read_it_all(run)
        writes = [_choose_writer(run, output) for output in outputs]
        saved.save_fact("finished", None)
        saved.save_fact("identity", identity)
        if not saved.has_chunk(0):
            saved.save_fact("format", journal.FORMAT_VERSION)
            if not overwrite:
                _take_scores_of_a_neighbour(saved, identity, destination)
        cut = _score_and_count(run, saved, tally)
        for output, write in zip(outputs, writes, strict=True):
            _write_output(run, saved, output, write, cut)
        summary = tally.stop_the_clock()
        saved.save_fact("finished", {"filter": vars(run.filter), "summary": vars(summary)})
        if run.task.lists and not run.filter.is_active:  # they would take as much room as the output again
            saved.clear(keep_facts=True)
        return summary


def to_stream_at_the_end(run: CorpusRun, emit: Emit) -> Summary:
    """For --keep-fraction, which needs every score before it can keep a row."""
    with (
        tempfile.TemporaryDirectory() as scratch,
        _started(run, Destination(Path(scratch), is_folder=True), overwrite=False) as (saved, tally),
    ):
        _read_it_all(run)
        saved.save_fact("format", journal.FORMAT_VERSION)
        cut = _score_and_count(run, saved, tally)
        for row in _read_back(run, saved, range(len(run.reader.inputs)), cut):
            emit(row)
        return tally.stop_the_clock()


@contextlib.contextmanager
def _started(run: CorpusRun, destination: Destination, overwrite: bool) -> Iterator[tuple[Journal, Tally]]:
    with (
        journal.opened(destination, start_again=overwrite) as saved,
        tempfile.TemporaryDirectory() as scratch,
        contextlib.closing(Tally(run.filter)) as tally,
    ):
        run.reader.inputs = _with_pipes_copied(run.reader.inputs, Path(scratch))
        yield saved, tally


def _check_earlier_run(
    saved: Journal, identity: Identity, destination: Destination, outputs: Sequence[OutputFile]
) -> None:
    earlier_identity, finished = saved.fact("identity"), saved.fact("finished")
    changed = run_identity.changed_parts(identity, earlier_identity or {})
    outputs_were_removed = finished and not any(output.path.exists() for output in outputs)
    if earlier_identity is None or (changed and outputs_were_removed):
        saved.clear()
    elif changed:
        raise OnnxLossError(
            f"{destination.path} was begun before, and the {' and '.join(changed)} changed since. "
            "Pass --overwrite to start again, or choose another -o."
        )
    elif not finished:
        progress.status.info("Resuming %s.", destination.path)


def _is_done(saved: Journal, keeping: Filter, outputs: Sequence[OutputFile], found: Sequence[str | None]) -> bool:
    finished = saved.fact("finished")
    if not finished or Filter(**finished["filter"]) != keeping or None in found:
        return False
    return list(found) == [saved.fact(f"wrote{output.key}") for output in outputs]


def _claim(saved: Journal, output: OutputFile, found_digest: str | None, overwrite: bool) -> None:
    """Refuse, unless the file that is there may be replaced."""
    if found_digest is None:
        return
    if overwrite or found_digest in (saved.fact(f"may_replace{output.key}"), saved.fact(f"wrote{output.key}")):
        saved.save_fact(f"may_replace{output.key}", found_digest)
    else:
        _refuse_existing(output.path)


def _read_it_all(run: CorpusRun) -> None:
    """This counts the records, and finds a bad one now, and not after hours of scoring."""
    for _ in run.reader:
        pass


def _take_scores_of_a_neighbour(saved: Journal, identity: Identity, destination: Destination) -> None:
    for path in destination.neighbouring_journals():
        if saved.copy_chunks_from(path, identity):
            return


def _choose_writer(run: CorpusRun, output: OutputFile) -> Write:
    """Fails now if the input's fields do not fit the output's format."""
    if output.format != "parquet":
        compression = sources.compression_of(output.path)
        first_fields = next((record.fields for record in _records(run, output.inputs)), {})
        header = list(fields.merge(first_fields, dict.fromkeys(run.task.added_fields)))
        return lambda path, read_records: writers.write_text(path, output.format, compression, read_records, header)
    from onnxloss.corpus import parquet_writer

    schema = parquet_writer.input_schema(record.fields for record in _records(run, output.inputs))
    parquet_writer.write(io.BytesIO(), [], schema, run.task)  # Parquet lacks a few of Arrow's types
    return lambda path, read_records: parquet_writer.write(path, read_records(), schema, run.task)


def _score_and_count(run: CorpusRun, saved: Journal, tally: Tally) -> Rank:
    """Returns the last rank that --keep-fraction admits."""
    record_count = sum(run.reader.record_counts)
    with progress.bar("Scoring rows", record_count, run.show_progress) as advance:
        waiting = _unscored(chunks.split(run.reader, limit_bytes=saved.fact("format") > 1), saved, advance)
        for chunk, results in run.score(waiting, tally, advance, saved.remembering(run.model.engine.runner.run)):
            saved.save_chunk(chunk.index, results)
    for result in saved.figures():
        run.count(result, tally)
    if tally.summary.rows != record_count:
        raise _input_changed(saved)
    return run.conclude(tally)


def _unscored(all_chunks: Iterable[Chunk], saved: Journal, advance: progress.Advance) -> Iterator[Chunk]:
    for chunk in all_chunks:
        if saved.has_chunk(chunk.index):
            advance(len(chunk.records))
        else:
            yield chunk


def _write_output(run: CorpusRun, saved: Journal, output: OutputFile, write: Write, cut: Rank) -> None:
    own = slice(output.inputs.start, output.inputs.stop)
    with staging.staged_file(output.path, exclusive=True) as path:
        write(path, lambda: _read_back(run, saved, output.inputs, cut))
        if run_identity.input_digests(run.reader.inputs[own]) != saved.fact("identity")["input"][own]:
            raise _input_changed(saved)
        saved.save_fact(f"wrote{output.key}", cache.file_digest(path))


def _read_back(run: CorpusRun, saved: Journal, inputs: range, cut: Rank) -> Iterator[ScoredRecord]:
    counts = run.reader.record_counts
    first, count = sum(counts[: inputs.start]), sum(counts[inputs.start : inputs.stop])
    results = itertools.islice(saved.figures(first), count)
    for number, (record, result) in enumerate(itertools.zip_longest(_records(run, inputs), results), start=first):
        if record is None or result is None:
            raise _input_changed(saved)
        yield from run.output_rows(record, result, number, cut)


def _records(run: CorpusRun, inputs: range) -> Iterator[Record]:
    for index in inputs:
        yield from run.reader.records_in(run.reader.inputs[index])


def _input_changed(saved: Journal) -> OnnxLossError:
    saved.clear(keep_facts=True)  # some of its figures may be those of other rows
    return OnnxLossError("The input changed while it was being scored. Let it settle, then pass --overwrite.")


def _refuse_existing(output: Path) -> None:
    if output.exists() and output.stat().st_size:
        raise OnnxLossError(f"{output} exists, and this run did not write it. Pass --overwrite, or choose another -o.")


def _with_pipes_copied(inputs: Sequence[InputFile], folder: Path) -> list[InputFile]:
    """The input is read several times, so what can be read only once is copied into `folder`."""
    readable = []
    for number, file in enumerate(inputs):
        if not file.can_be_read_twice:
            copy_path = folder / str(number)
            with sys.stdin.buffer if file.path is None else file.path.open("rb") as pipe, copy_path.open("wb") as copy:
                shutil.copyfileobj(pipe, copy)
            file = InputFile(file.name, copy_path)
        readable.append(file)
    return readable
