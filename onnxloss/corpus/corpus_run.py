"""Score a corpus record by record: filter the results, and count them. corpus/resume.py sends them to a file."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from onnxloss import progress
from onnxloss.corpus import chunk_scoring, chunks
from onnxloss.corpus.chunk_scoring import ScoredChunks, Task
from onnxloss.corpus.chunks import Chunk
from onnxloss.corpus.figures import Figures, ScoredRecord
from onnxloss.corpus.reader import Reader, Record
from onnxloss.errors import OnnxLossError
from onnxloss.scoring.engine import RunBatches
from onnxloss.scoring.measure import LossObserver
from onnxloss.scoring.model import Model
from onnxloss.scoring.totals import warn_if_guessing
from onnxloss.scoring.unread import Unread


@dataclass(frozen=True)
class Filter:
    """Both fields are flags. Unfinished runs store them by name."""

    min_perplexity: float | None = None
    max_perplexity: float | None = None

    def __post_init__(self) -> None:
        if not self._lowest <= self._highest:  # NaN fails this too
            raise OnnxLossError("No perplexity lies between --min-perplexity and --max-perplexity.")

    @property
    def is_active(self) -> bool:
        return self.min_perplexity is not None or self.max_perplexity is not None

    def keeps(self, perplexity: float | None) -> bool:
        """A record with nothing to score has no perplexity, so any bound drops it."""
        if perplexity is None:
            return not self.is_active
        return self._lowest <= perplexity <= self._highest

    @property
    def _lowest(self) -> float:
        return self.min_perplexity or 0

    @property
    def _highest(self) -> float:
        return math.inf if self.max_perplexity is None else self.max_perplexity


@dataclass
class Summary:
    """What `score --json` prints."""

    rows: int = 0
    written: int = 0
    filtered: int = 0  # outside the bounds
    null_rows: int = 0  # with nothing to score
    bad_rows: int = 0  # skipped, since they could not be read
    tokens: int = 0
    nll: float = 0.0
    already_done: bool = False
    unknown_tokens: int = 0  # these two are as in `Unread`
    dropped_characters: int = 0

    def add(self, figures: Figures, unread: Unread, is_kept: bool) -> None:
        self.unknown_tokens += unread.unknown_tokens
        self.dropped_characters += unread.dropped_characters
        self.rows += 1
        self.tokens += figures["tokens"]
        self.nll += figures["nll"] or 0
        if not figures["tokens"]:
            self.null_rows += 1
        if is_kept:
            self.written += 1
        elif figures["tokens"]:
            self.filtered += 1


@dataclass(frozen=True)
class CorpusRun:
    model: Model
    reader: Reader
    task: Task
    filter: Filter
    ray_address: str | None = None
    observe: LossObserver | None = None  # needs `task.keep_windows`
    show_progress: bool = True

    def score(
        self, waiting: Iterable[Chunk], advance: progress.Advance, run_batches: RunBatches | None = None
    ) -> ScoredChunks:
        if self.ray_address is None:
            return chunk_scoring.in_this_process(self.model, self.task, waiting, advance, run_batches)
        from onnxloss.corpus import cluster

        return cluster.score(self.ray_address, self.model, self.task, waiting, advance)

    def kept_records(
        self, scored: Iterable[tuple[Record, Figures]], summary: Summary, observe: LossObserver | None
    ) -> Iterator[ScoredRecord]:
        """Those that pass the filter. Every record is counted in `summary`, and observed."""
        for record, figures in scored:
            for request, losses in chunk_scoring.take_windows(figures):
                if observe is not None:
                    observe(request, losses)
            is_kept = self.filter.keeps(figures["perplexity"])
            summary.add(figures, chunk_scoring.take_unread(figures), is_kept)
            if is_kept:
                yield ScoredRecord(record.fields, figures)

    def conclude(self, summary: Summary) -> None:
        """Complete the summary after the last record, and say what the user should know."""
        if not summary.tokens:
            found = f"all {summary.rows:,} rows are empty or a single token" if summary.rows else "there are no rows"
            raise OnnxLossError(f"Nothing to score: {found}. Check the input and --field; --bos scores a single token.")
        summary.bad_rows = self.reader.skipped_count
        self.reader.report_skipped()
        warn_if_guessing(summary.nll, summary.tokens, self.model.manifest.model.vocab_size)
        Unread(summary.unknown_tokens, summary.dropped_characters).warn(summary.tokens)


def to_stream(run: CorpusRun, emit: Callable[[ScoredRecord], None]) -> Summary:
    """Hand over each record as soon as its chunk is scored."""
    summary = Summary()
    with progress.bar("Scoring rows", None, run.show_progress) as advance:
        for chunk, figures in run.score(chunks.split(run.reader), advance):
            for record in run.kept_records(zip(chunk.records, figures, strict=True), summary, run.observe):
                emit(record)
    run.conclude(summary)
    return summary
