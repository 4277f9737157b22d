"""Score a corpus record by record, and hand on those that are kept. corpus/run/resume.py sends them to files."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from onnxloss import progress
from onnxloss.corpus import figures
from onnxloss.corpus.figures import Figures, ScoredRecord
from onnxloss.corpus.read.reader import Reader
from onnxloss.corpus.read.records import Record
from onnxloss.corpus.run import chunk_scoring, chunks, pauses
from onnxloss.corpus.run.chunk_scoring import ScoredChunks
from onnxloss.corpus.run.chunks import Chunk
from onnxloss.corpus.run.selection import NO_CUT, Filter, Standing
from onnxloss.corpus.run.summary import Summary, Tally, count_tokens
from onnxloss.corpus.spec import ScoreSpec
from onnxloss.errors import OnnxLossError
from onnxloss.notices import warn
from onnxloss.scoring.chat.conversations import NO_TURNS
from onnxloss.scoring.engine import RunBatches
from onnxloss.scoring.model import Model
from onnxloss.scoring.perplexity.measure import LossObserver
from onnxloss.scoring.perplexity.totals import warn_if_guessing
from onnxloss.scoring.text.token_ids import NO_LABELS

Emit = Callable[[ScoredRecord], None]

_LONG_FOR_FLAT_ROWS = 10_000  # characters


@dataclass(frozen=True)
class CorpusRun:
    model: Model
    reader: Reader
    spec: ScoreSpec
    filter: Filter
    ray_address: str | None = None
    observe: LossObserver | None = None  # needs `spec.keep_windows`
    show_progress: bool = True

    def score(
        self, waiting: Iterable[Chunk], tally: Tally, advance: progress.Advance, run_batches: RunBatches | None = None
    ) -> ScoredChunks:
        if self.ray_address is None:
            scored = chunk_scoring.in_this_process(self.model, self.spec, waiting, advance, run_batches)
        else:
            from onnxloss.corpus.run import cluster

            scored = cluster.score(self.ray_address, self.model, self.spec, waiting, advance)
        for chunk, results in scored:
            tally.new_tokens += sum(map(count_tokens, results))
            yield chunk, results

    def count(self, result: Figures, tally: Tally) -> None:
        """Once for every record, kept or not."""
        for request, losses in chunk_scoring.take_windows(result):
            if self.observe is not None:
                self.observe(request, losses)
        tally.add(result, chunk_scoring.take_unread(result))

    def output_rows(
        self, record: Record, result: Figures, number: int, cut: Standing = NO_CUT
    ) -> Iterator[ScoredRecord]:
        """None for a record that the filter drops, and several for one that is cut into words or tokens."""
        if not self.filter.keeps(result, number, cut):
            return
        place = self.reader.place_of(number)
        scored = ScoredRecord(record.fields, {name: value for name, value in result.items() if name[0] != "_"}, place)
        if self.spec.rows is None:
            yield scored
            return
        if record.characters > _LONG_FOR_FLAT_ROWS:
            item = self.spec.rows
            warn(f"--rows repeats a text beside each {item}, and some texts are long. --per-{item} writes far less.")
        yield from figures.flattened(scored, self.spec)

    def conclude(self, tally: Tally) -> Standing:
        """After the last record, say what the user should know. Returns the cut for --keep-fraction."""
        summary = tally.summary
        if not summary.tokens:
            raise OnnxLossError(f"Nothing to score: {self._why_nothing(summary.rows)}")
        summary.task = self.spec.task
        summary.kernels = self.model.kernels if self.ray_address is None and tally.new_tokens else None
        summary.bad_rows = self.reader.skipped_count
        self.reader.report_skipped()
        predicts_text = self.model.engine.task.predicts_text
        if predicts_text:
            warn_if_guessing(summary.nll, summary.tokens, self.model.manifest.model.vocab_size)
        return tally.finish_and_cut(has_perplexities=predicts_text and not self.spec.has_choices)

    def _why_nothing(self, row_count: int) -> str:
        if self.reader.options.chat and row_count:
            return NO_TURNS
        if self.reader.options.ids and row_count:
            return NO_LABELS
        if self.spec.label and row_count:
            return f"all {row_count:,} rows are empty. Check the input and --field."
        found = f"all {row_count:,} rows are empty or a single token" if row_count else "there are no rows"
        return f"{found}. Check the input and --field; --bos scores a single token."


def to_stream(run: CorpusRun, emit: Emit) -> Summary:
    """Hand over each record as soon as its chunk is scored."""
    may_pause = run.ray_address is None and not all(file.can_be_read_twice for file in run.reader.inputs)
    records = pauses.with_pauses(run.reader) if may_pause else run.reader
    with contextlib.closing(Tally(run.filter)) as tally:
        with progress.bar("Scoring rows", None, run.show_progress) as advance:
            for chunk, results in run.score(chunks.split(records), tally, advance):
                for record, result in zip(chunk.records, results, strict=True):
                    for row in run.output_rows(record, result, number=tally.summary.rows):
                        emit(row)
                    run.count(result, tally)
        run.conclude(tally)
        return tally.stop_the_clock()
