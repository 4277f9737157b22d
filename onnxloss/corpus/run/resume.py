"""Score a corpus to files that appear whole, in a run that can resume.

The figures go into the journal as they come, and the outputs are written from there at the end. The figures then stay,
so that another filter needs no scoring. The journal's facts, where KEY is an `OutputFile.key`:

    format           the journal's version
    identity         the model, the options and the input, as corpus/run/run_identity.py gives them
    kernels          those that the first rows were scored with
    may_replaceKEY   the digest of a file that was found there and may go: our own, or one that --overwrite allows
    wroteKEY         the digest of the file that was last written for there
    finished         the filter and the summary, once every output is written
"""

import contextlib
import dataclasses
import functools
import itertools
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from onnxloss import grouping, notices, progress
from onnxloss.corpus.figures import ScoredRecord
from onnxloss.corpus.read import fields, sources
from onnxloss.corpus.read.records import Record
from onnxloss.corpus.read.sources import InputFile
from onnxloss.corpus.run import chunks, journal, journal_upgrades, run_identity
from onnxloss.corpus.run.chunks import Chunk
from onnxloss.corpus.run.corpus_run import CorpusRun, Emit
from onnxloss.corpus.run.journal import Journal
from onnxloss.corpus.run.run_identity import Identity
from onnxloss.corpus.run.selection import Filter, Standing, lacking_context
from onnxloss.corpus.run.summary import Summary, Tally
from onnxloss.corpus.write import writers
from onnxloss.corpus.write.outputs import Destination, OutputFile
from onnxloss.errors import OnnxLossError
from onnxloss.options.group import given
from onnxloss.store import cache, staging

Write = Callable[[Path, writers.ReadRecords, bool], None]  # the last says whether any row of the run has notices

_ROWS_WRITTEN_TOGETHER = 1000  # small shards share one entry in the journal, since each entry waits for the disk


def to_files(run: CorpusRun, destination: Destination, overwrite: bool) -> Summary:
    outputs = destination.files(run.reader.inputs)
    for output in outputs:
        staging.ensure_writable(output.path)
        if not overwrite and not destination.journal.exists():
            _refuse_existing(output.path)
    with _started(run, destination, overwrite) as (saved, tally):
        identity = run_identity.of(run)
        _check_earlier_run(saved, identity, destination, outputs)
        found_digests = [cache.file_digest(output.path) if output.path.exists() else None for output in outputs]
        if _is_done(saved, run.filter, outputs, found_digests):
            return _finished_before(saved)
        _claim(saved, outputs, found_digests, overwrite)

        destination.warn_of_other_files(outputs)
        _read_it_all(run)
        writes = {output: _choose_writer(run, output) for output in outputs}
        saved.save_facts({"format": journal.FORMAT_VERSION, "identity": identity, "finished": None})
        if not overwrite and not saved.has_chunk(0):
            _take_scores_of_a_neighbour(saved, identity, destination)
        _note_kernels(run, saved)
        cut = _score_and_count(run, saved, tally)
        _write_outputs(run, saved, writes, identity, cut, tally.has_notices)
        summary = tally.stop_the_clock()
        saved.save_facts({"finished": {"filter": _as_fact(run.filter), "summary": dataclasses.asdict(summary)}})
        is_as_large_as_the_output = run.spec.lists or run.spec.arrays
        if is_as_large_as_the_output and not run.filter.is_filtering:
            saved.clear(keep_facts=True)
        return summary


def to_stream_at_the_end(run: CorpusRun, emit: Emit) -> Summary:
    """For --keep-fraction, which needs every score before it can keep a row."""
    with (
        tempfile.TemporaryDirectory() as scratch,
        _started(run, Destination(Path(scratch), is_folder=True), overwrite=False) as (saved, tally),
    ):
        _read_it_all(run)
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
    earlier, finished = saved.fact("identity"), saved.fact("finished")
    is_outdated = earlier is not None and saved.fact("format") != journal.FORMAT_VERSION
    changed = (journal_upgrades if is_outdated else run_identity).changed_parts(identity, earlier or {})
    nothing_to_lose = (finished or is_outdated) and not any(output.path.exists() for output in outputs)
    if earlier is None or (changed and nothing_to_lose):
        saved.clear()
    elif changed:
        raise OnnxLossError(
            f"{destination.path} was begun before, and the {' and '.join(changed)} changed since. "
            "Pass --overwrite to start again, or choose another -o."
        )
    elif is_outdated:
        journal_upgrades.start_again(saved, identity)
    elif not finished:
        progress.status.info("Resuming %s.", destination.path)


def _is_done(saved: Journal, keeping: Filter, outputs: Sequence[OutputFile], found: Sequence[str | None]) -> bool:
    finished = saved.fact("finished")
    if not finished or finished["filter"] != _as_fact(keeping) or None in found:
        return False
    return list(found) == [saved.fact(f"wrote{output.key}") for output in outputs]


def _as_fact(keeping: Filter) -> dict[str, Any]:
    """With the rows that it ranks last, which --allow can change."""
    usual = {name: getattr(keeping, name) for name in ("min_perplexity", "max_perplexity", "keep_fraction")}
    return usual | given(keeping) | {"ranks_last": sorted(lacking_context()) if keeping.is_filtering else []}


def _finished_before(saved: Journal) -> Summary:
    """What that run told about its figures still holds."""
    summary = msgspec.convert(saved.fact("finished")["summary"], Summary)
    notices.repeat(notices.about_figures(summary.notices))
    return dataclasses.replace(summary, already_done=True, notices=notices.so_far())


def _claim(saved: Journal, outputs: Sequence[OutputFile], found: Sequence[str | None], overwrite: bool) -> None:
    """Refuse, unless the files that are there may be replaced."""
    claims = {}
    for output, digest in zip(outputs, found, strict=True):
        if digest is None:
            continue
        if overwrite or digest in (saved.fact(f"may_replace{output.key}"), saved.fact(f"wrote{output.key}")):
            claims[f"may_replace{output.key}"] = digest
        else:
            _refuse_existing(output.path)
    saved.save_facts(claims)


def _read_it_all(run: CorpusRun) -> None:
    """This counts the records, and finds a bad one now, and not after hours of scoring."""
    for _ in run.reader:
        pass


def _take_scores_of_a_neighbour(saved: Journal, identity: Identity, destination: Destination) -> None:
    for path in destination.neighbouring_journals():
        if saved.copy_chunks_from(path, identity):
            return


def _note_kernels(run: CorpusRun, saved: Journal) -> None:
    """They move only the last digits, which is no reason to score hours of text again."""
    if not saved.has_chunk(0):
        saved.save_facts({"kernels": run.model.kernels})
    elif run.ray_address is None and saved.fact("kernels") != run.model.kernels and _is_unfinished(run, saved):
        notices.tell(
            "mixed-kernels",
            "The run was begun with other CPU kernels, so its rows differ by rounding from those of an unbroken one.",
        )


def _is_unfinished(run: CorpusRun, saved: Journal) -> bool:
    return sum(1 for _ in saved.figures()) < run.reader.record_starts[-1]


def _choose_writer(run: CorpusRun, output: OutputFile) -> Write:
    """Fails now if the input's fields do not fit the output's format."""
    if output.format != "parquet":
        compression = sources.compression_of(output.path)
        first_fields = next((record.fields for record in _records(run, output.inputs)), {})
        header = list(fields.merge(first_fields, dict.fromkeys(run.spec.added_fields)))
        return functools.partial(
            writers.write_text, output_format=output.format, empty_header=header, compression=compression
        )
    from onnxloss.corpus.write import parquet_writer

    schema = parquet_writer.input_schema(record.fields for record in _records(run, output.inputs))
    parquet_writer.try_schema(schema, run.spec)
    return lambda path, read, has_notices: parquet_writer.write(path, read(), has_notices, schema, run.spec)


def _score_and_count(run: CorpusRun, saved: Journal, tally: Tally) -> Standing:
    """Returns the last standing that --keep-fraction admits."""
    record_count = run.reader.record_starts[-1]
    with progress.bar("Scoring rows", record_count, run.show_progress) as advance:
        waiting = _unscored(chunks.split(run.reader), saved, advance)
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


def _write_outputs(
    run: CorpusRun,
    saved: Journal,
    writes: dict[OutputFile, Write],
    identity: Identity,
    cut: Standing,
    has_notices: bool,
) -> None:
    """The journal knows a file's digest before the file takes its place."""

    def size(output: OutputFile) -> int:
        return len(run.reader.record_numbers(output.inputs)) or 1

    for together in grouping.by_size(writes, size, _ROWS_WRITTEN_TOGETHER):
        with contextlib.ExitStack() as staged:
            digests = {}
            for output in together:
                path = staged.enter_context(staging.staged_file(output.path, exclusive=True))
                writes[output](path, functools.partial(_read_back, run, saved, output.inputs, cut), has_notices)
                own = slice(output.inputs.start, output.inputs.stop)
                if run_identity.input_digests(run.reader.inputs[own]) != identity["input"][own]:
                    raise _input_changed(saved)
                digests[f"wrote{output.key}"] = cache.file_digest(path)
            saved.save_facts(digests)


def _read_back(run: CorpusRun, saved: Journal, inputs: range, cut: Standing) -> Iterator[ScoredRecord]:
    numbers = run.reader.record_numbers(inputs)
    first = numbers.start
    results = itertools.islice(saved.figures(first), len(numbers))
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
