"""Score a corpus to a file that appears whole, in a run that can resume.

The figures go into the journal as they come, and the output is written from there at the end. The journal's facts:

    format        the journal's version
    identity      the model, the options and the input, as corpus/run_identity.py gives them
    may_replace   the digest of the file that --overwrite was given for, which a resumed run may still replace
    finished      the digest of the written output, and the summary
"""

import dataclasses
import io
import itertools
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from onnxloss import progress
from onnxloss.corpus import chunks, journal, run_identity, writers
from onnxloss.corpus.chunks import Chunk
from onnxloss.corpus.corpus_run import CorpusRun, Summary
from onnxloss.corpus.figures import Figures, ScoredRecord
from onnxloss.corpus.journal import Journal
from onnxloss.corpus.reader import Reader, Record
from onnxloss.corpus.run_identity import Identity
from onnxloss.corpus.sources import InputFile
from onnxloss.errors import OnnxLossError, warn
from onnxloss.scoring.measure import LossObserver
from onnxloss.store import cache, staging

Write = Callable[[Path, writers.ReadRecords], None]


def to_file(run: CorpusRun, output: Path, overwrite: bool) -> Summary:
    _refuse_to_overwrite_inputs(run.reader, output)
    staging.ensure_writable(output)
    if not overwrite and not journal.path_for(output).exists():
        _refuse_existing(output)
    with journal.opened(output, start_again=overwrite) as saved, tempfile.TemporaryDirectory() as scratch:
        run = dataclasses.replace(run, reader=_with_pipes_copied(run.reader, Path(scratch)))
        identity = run_identity.of(run)
        _upgrade_format_1(saved, run, identity, output)
        earlier_summary = _check_earlier_run(saved, identity, output)
        if earlier_summary is not None:
            return earlier_summary
        _check_right_to_replace(saved, output, overwrite)

        # Reading it all finds a bad record now, and not after hours of scoring.
        record_count = sum(1 for _ in run.reader)
        write = _choose_writer(run, output)
        saved.save_fact("format", saved.fact("format") or journal.FORMAT_VERSION)
        saved.save_fact("identity", identity)
        _score_into_journal(run, saved, record_count)
        return _write_output(run, saved, output, write)


def _upgrade_format_1(saved: Journal, run: CorpusRun, identity: Identity, output: Path) -> None:
    """An unfinished run goes on in that format, unless its figures so far may be wrong. Then it starts again."""
    if saved.fact("format") != 1:
        return
    changed = run_identity.changed_parts(identity, saved.fact("identity") or {})
    may_be_wrong = not changed and run_identity.figures_differ_from_format_1(run)
    if saved.fact("finished") and not saved.has_chunk(0):
        if may_be_wrong and output.exists():
            warn(f"An earlier release wrote {output}, and may have got some rows wrong. Pass --overwrite to mend them.")
        return
    # The cache prepares a model again where an earlier release may have misread its tokenizer.
    was_prepared_again = changed == ["model"] and run.model.folder.is_relative_to(cache.root().resolve())
    if was_prepared_again or may_be_wrong:
        progress.status.info("An earlier release began this run, and its figures may differ. Scoring those rows again.")
        saved.clear(keep_facts=True)
        saved.save_fact("identity", identity)
        saved.save_fact("format", journal.FORMAT_VERSION)


def _check_earlier_run(saved: Journal, identity: Identity, output: Path) -> Summary | None:
    """The summary of a run that has finished already, or None if there is work to do."""
    earlier_identity, finished = saved.fact("identity"), saved.fact("finished")
    output_was_removed = finished and not output.exists() and not saved.has_chunk(0)
    if earlier_identity is None or output_was_removed:
        saved.clear()
        return None
    changed = run_identity.changed_parts(identity, earlier_identity)
    if changed:
        raise OnnxLossError(
            f"{output} was begun before, and the {' and '.join(changed)} changed since. "
            "Pass --overwrite to start again, or choose another -o."
        )
    if not finished:
        progress.status.info("Resuming %s.", output)
    elif output.exists() and cache.file_digest(output) == finished["digest"]:
        return dataclasses.replace(Summary(**finished["summary"]), already_done=True)
    return None


def _check_right_to_replace(saved: Journal, output: Path, overwrite: bool) -> None:
    current_digest = cache.file_digest(output) if output.exists() else None
    if overwrite:
        saved.save_fact("may_replace", current_digest)
    elif current_digest != saved.fact("may_replace"):
        _refuse_existing(output)


def _choose_writer(run: CorpusRun, output: Path) -> Write:
    """Fails now if the input's fields do not fit the output's format."""
    if writers.format_for(output) != "parquet":
        return lambda path, read_records: writers.write_text(path, output, read_records)
    from onnxloss.corpus import parquet_writer

    schema = parquet_writer.input_schema(record.fields for record in run.reader)
    parquet_writer.write(io.BytesIO(), [], schema, run.task.options)  # Parquet lacks a few of Arrow's types
    return lambda path, read_records: parquet_writer.write(path, read_records(), schema, run.task.options)


def _score_into_journal(run: CorpusRun, saved: Journal, record_count: int) -> None:
    with progress.bar("Scoring rows", record_count, run.show_progress) as advance:
        waiting = _unscored(chunks.split(run.reader, limit_bytes=saved.fact("format") > 1), saved, advance)
        for chunk, figures in run.score(waiting, advance, saved.remembering(run.model.engine.runner.run)):
            saved.save_chunk(chunk.index, figures)


def _unscored(all_chunks: Iterable[Chunk], saved: Journal, advance: progress.Advance) -> Iterator[Chunk]:
    for chunk in all_chunks:
        if saved.has_chunk(chunk.index):
            advance(len(chunk.records))
        else:
            yield chunk


def _write_output(run: CorpusRun, saved: Journal, output: Path, write: Write) -> Summary:
    def input_changed() -> OnnxLossError:
        saved.clear(keep_facts=True)  # some of its figures may be those of other rows
        return OnnxLossError("The input changed while it was being scored. Let it settle, then pass --overwrite.")

    def records_with_figures() -> Iterator[tuple[Record, Figures]]:
        for record, figures in itertools.zip_longest(run.reader, saved.figures()):
            if record is None or figures is None:
                raise input_changed()
            yield record, figures

    def read_back(summary: Summary, observe: LossObserver | None = None) -> Iterator[ScoredRecord]:
        return run.kept_records(records_with_figures(), summary, observe)

    summary = Summary()
    for _ in read_back(summary, run.observe):  # a pass of its own, since a writer may make two
        pass
    run.conclude(summary)
    with staging.staged_file(output, exclusive=True) as path:
        write(path, lambda: read_back(Summary()))
        if run_identity.input_digests(run.reader) != saved.fact("identity")["input"]:
            raise input_changed()
        saved.save_fact("finished", {"digest": cache.file_digest(path), "summary": vars(summary)})
    saved.clear(keep_facts=True)
    return summary


def _refuse_to_overwrite_inputs(reader: Reader, output: Path) -> None:
    for file in reader.inputs:
        if file.path is not None and output.exists() and output.samefile(file.path):
            raise OnnxLossError(f"{output} is also an input, and is never overwritten. Choose another -o.")


def _refuse_existing(output: Path) -> None:
    if output.exists() and output.stat().st_size:
        raise OnnxLossError(f"{output} exists, and this run did not write it. Pass --overwrite, or choose another -o.")


def _with_pipes_copied(reader: Reader, folder: Path) -> Reader:
    """The input is read several times, so what can be read only once is copied into `folder`."""
    inputs = []
    for number, file in enumerate(reader.inputs):
        if not file.can_be_read_twice:
            copy_path = folder / str(number)
            with sys.stdin.buffer if file.path is None else file.path.open("rb") as pipe, copy_path.open("wb") as copy:
                shutil.copyfileobj(pipe, copy)
            file = InputFile(file.name, copy_path)
        inputs.append(file)
    return Reader(inputs, reader.options)
