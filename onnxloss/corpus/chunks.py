"""A corpus in chunks: the unit that is packed together, recorded, and sent to a worker.

Chunks depend only on the input, so a resumed or distributed run makes the very same batches.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from onnxloss import progress
from onnxloss.corpus.reader import Row
from onnxloss.scoring import rows
from onnxloss.scoring.engine import RunBatch
from onnxloss.scoring.model import Model
from onnxloss.scoring.rows import Prepared, ScoreOptions

Figures = list[dict[str, Any]]  # for each row of a chunk, our fields, as JSON would hold them
WINDOWS = "_windows"  # with `traced`: each request's ids, first target and losses, for a picture

_FIRST_CHARACTERS = 2**12  # chunks start small, so that the first rows come out soon
_MOST_CHARACTERS = 2**17
_MOST_ROWS = 4096


@dataclass(frozen=True)
class Chunk:
    index: int
    rows: list[Row]

    @property
    def pairs(self) -> list[tuple[str | None, str]]:
        return [(row.context, row.text) for row in self.rows]


@dataclass(frozen=True)
class Task:
    options: ScoreOptions
    traced: bool = False


def split(source: Iterable[Row]) -> Iterator[Chunk]:
    chunk, size, limit = Chunk(0, []), 0, _FIRST_CHARACTERS
    for row in source:
        chunk.rows.append(row)
        size += len(row.text) + len(row.context or "")
        if size >= limit or len(chunk.rows) == _MOST_ROWS:
            yield chunk
            chunk, size, limit = Chunk(chunk.index + 1, []), 0, min(4 * limit, _MOST_CHARACTERS)
    if chunk.rows:
        yield chunk


def score(
    model: Model,
    task: Task,
    prepared: list[Prepared],
    advance: progress.Advance = progress.ignore,
    run_batch: RunBatch | None = None,
) -> Figures:
    figures = []
    answers = rows.answer(model.engine, prepared, task.options.want, advance, run_batch)
    for row, answer in zip(prepared, answers, strict=True):
        record = dataclasses.asdict(rows.to_score(model.tokenizer, row, answer, task.options))
        for name in ("per_token", "per_word"):
            if record[name] is None:
                del record[name]
        for token in record.get("per_token", ()):
            for name in ("rank", "entropy"):
                if not getattr(task.options, name):
                    del token[name]
        if task.traced:
            record[WINDOWS] = [[(r.ids.tolist(), r.first) for r in row.requests], answer["loss"].tolist()]
        figures.append(record)
    return figures


def score_here(
    model: Model, task: Task, source: Iterable[Chunk], advance: progress.Advance, run_batch: RunBatch | None = None
) -> Iterator[tuple[Chunk, Figures]]:
    """Score chunks in order, tokenising the next while the model runs. `advance` counts rows."""

    def finish(chunk: Chunk, prepared: Future[list[Prepared]]) -> tuple[Chunk, Figures]:
        step = _rows_by_tokens(advance, len(chunk.rows), rows.targets(prepared.result()))
        figures = score(model, task, prepared.result(), step, run_batch)
        step(0)
        return chunk, figures

    limit = model.manifest.model.context
    with ThreadPoolExecutor(1) as pool:
        waiting = None
        for chunk in source:
            following = chunk, pool.submit(rows.prepare, model.tokenizer, limit, chunk.pairs, task.options)
            if waiting is not None:
                yield finish(*waiting)
            waiting = following
        if waiting is not None:
            yield finish(*waiting)


def _rows_by_tokens(advance: progress.Advance, count: int, tokens: int) -> Callable[[int], None]:
    """Batches finish in no order of rows, so report rows in step with tokens."""
    seen = shown = 0

    def step(amount: int) -> None:
        nonlocal seen, shown
        seen += amount
        due = count * seen // tokens if tokens else count
        advance(due - shown)
        shown = due

    return step
