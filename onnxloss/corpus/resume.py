"""Score a corpus to a file that appears whole, in a run that can resume.

The figures go into the journal as they come, and the output is written from there at the end. The journal's facts:

    format        the journal's version
    identity      the model, the options and the input; a run resumes only while all three are the same
    may_replace   the digest of the file that --overwrite was given for, which a resumed run may still replace
    finished      the digest of the written output, and the summary
"""

import dataclasses
import hashlib
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from onnxloss import progress
from onnxloss.corpus import chunks, journal, writers
from onnxloss.corpus.chunks import Chunk
from onnxloss.corpus.corpus_run import CorpusRun, Summary
from onnxloss.corpus.journal import Journal
from onnxloss.corpus.reader import Reader
from onnxloss.corpus.sources import InputFile
from onnxloss.corpus.writers import Fields
from onnxloss.errors import OnnxLossError
from onnxloss.scoring.measure import LossObserver
from onnxloss.store import staging
from onnxloss.store.manifest import CORE_FILE, MODEL_FILE, TOKENIZER_FILE, WEIGHTS_FILE


def to_file(run: CorpusRun, output: Path, overwrite: bool) -> Summary:
    _refuse_to_overwrite_inputs(run.reader, output)
    staging.ensure_writable(output)
    if not overwrite and not journal.path_for(output).exists():
        _refuse_existing(output)
    with journal.opened(output, start_again=overwrite) as saved, tempfile.TemporaryDirectory() as scratch:
        run = dataclasses.replace(run, reader=_with_pipes_copied(run.reader, Path(scratch)))
        identity = _identity(run)
        earlier_summary = _check_earlier_run(saved, identity, output)
        if earlier_summary is not None:
            return earlier_summary
        _check_right_to_replace(saved, output, overwrite)

        record_count = _read_through(run.reader, output)
        saved.save_fact("format", journal.FORMAT_VERSION)
        saved.save_fact("identity", identity)
        with progress.bar("Scoring rows", record_count, run.show_progress) as advance:
            waiting = _unscored(chunks.split(run.reader), saved, advance)
            for chunk, figures in run.score(waiting, advance, saved.remembering(run.model.engine.runner.run)):
                saved.save_chunk(chunk.index, figures)
        if _input_digests(run.reader) != identity["input"]:
            raise OnnxLossError("The input changed while it was being scored. Run again with --overwrite.")
        return _write_output(run, saved, output)


def _check_earlier_run(saved: Journal, identity: dict[str, Any], output: Path) -> Summary | None:
    """The summary of a run that has finished already, or None if there is work to do."""
    earlier_identity, finished = saved.fact("identity"), saved.fact("finished")
    output_was_removed = finished and not output.exists() and not saved.has_chunk(0)
    if earlier_identity is None or output_was_removed:
        saved.clear()
        return None
    changed = [part for part in identity if identity[part] != earlier_identity.get(part)]
    if changed:
        raise OnnxLossError(
            f"{output} was begun before, and the {' and '.join(changed)} changed since. "
            "Pass --overwrite to start again, or choose another -o."
        )
    if not finished:
        progress.status.info("Resuming %s.", output)
    elif output.exists() and _file_digest(output) == finished["digest"]:
        return dataclasses.replace(Summary(**finished["summary"]), already_done=True)
    return None


def _check_right_to_replace(saved: Journal, output: Path, overwrite: bool) -> None:
    current_digest = _file_digest(output) if output.exists() else None
    if overwrite:
        saved.save_fact("may_replace", current_digest)
    elif current_digest != saved.fact("may_replace"):
        _refuse_existing(output)


def _read_through(reader: Reader, output: Path) -> int:
    """Count the records. That finds a bad one now, and not after hours of scoring."""
    count = sum(1 for _ in reader)
    if writers.format_for(output) == "parquet":
        writers.parquet_schema(record.fields for record in reader)
    return count


def _unscored(all_chunks: Iterable[Chunk], saved: Journal, advance: progress.Advance) -> Iterator[Chunk]:
    for chunk in all_chunks:
        if saved.has_chunk(chunk.index):
            advance(len(chunk.records))
        else:
            yield chunk


def _write_output(run: CorpusRun, saved: Journal, output: Path) -> Summary:
    def read_back(summary: Summary, observe: LossObserver | None = None) -> Iterator[Fields]:
        scored = ((chunk, saved.chunk_figures(chunk.index)) for chunk in chunks.split(run.reader))
        return run.kept_records(scored, summary, observe)

    summary = Summary()
    for _ in read_back(summary, run.observe):  # a pass of its own, since a writer may make two
        pass
    run.conclude(summary)
    with staging.staged_file(output, exclusive=True) as path:
        writers.write(path, output, lambda: read_back(Summary()))
        saved.save_fact("finished", {"digest": _file_digest(path), "summary": vars(summary)})
    saved.clear(keep_facts=True)
    return summary


def _refuse_to_overwrite_inputs(reader: Reader, output: Path) -> None:
    for file in reader.inputs:
        if file.path is not None and output.exists() and output.samefile(file.path):
            raise OnnxLossError(f"{output} is also an input, and is never overwritten. Choose another -o.")


def _refuse_existing(output: Path) -> None:
    if output.exists() and output.stat().st_size:
        raise OnnxLossError(f"{output} exists, and this run did not write it. Pass --overwrite, or choose another -o.")


def _identity(run: CorpusRun) -> dict[str, Any]:
    """All that the results depend on. Its keys are part of the journal's format."""
    runner = run.model.engine.runner
    model_files = [runner.folder / name for name in (MODEL_FILE, WEIGHTS_FILE, CORE_FILE, TOKENIZER_FILE)]
    return {
        "model": [_file_digest(file) for file in model_files if file.exists()],
        "options": {
            **vars(run.task.options),
            **vars(run.reader.options),
            **vars(run.filter),
            "html": run.task.keep_windows,
            "provider": runner.provider.name,
            "tf32": runner.options.tf32,
            "batch_tokens": runner.options.batch_tokens,
        },
        "input": _input_digests(run.reader),
    }


def _input_digests(reader: Reader) -> list[str]:
    try:
        return [_file_digest(file.path) for file in reader.inputs if file.path is not None]
    except OSError as error:
        raise OnnxLossError(f"Cannot read {error.filename}: {error.strerror}.") from error


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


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
