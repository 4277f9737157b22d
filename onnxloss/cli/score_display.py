"""What `score` shows to a person: tables on a terminal, and the summary of a run."""

import functools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from rich.cells import cell_len

from onnxloss.cli import terminal
from onnxloss.corpus.figures import ScoredRecord
from onnxloss.corpus.read import fields
from onnxloss.corpus.run.summary import Summary
from onnxloss.corpus.spec import CHOICE_FIGURES
from onnxloss.corpus.write.outputs import Destination
from onnxloss.options.jobs import ScoreJob
from onnxloss.options.reading import ReadOptions
from onnxloss.options.scoring import TOTALS
from onnxloss.scoring import tasks

Display = Callable[[ScoredRecord], Iterable[str]]  # the lines to print for one record
_Line = dict[str, Any]  # a table's values, by the names of its columns

# Rows are printed as they come, so a column's width cannot depend on its values. A longer value pushes the rest aside.
_NUMBER_WIDTH, _TEXT_WIDTH, _LONG_TEXT_WIDTH = 7, 14, 28
_QUANTILE_NAMES = {"0": "lowest", "0.5": "median", "1": "highest"}
_NOT_SHOWN = ("index", "start", "end", "task", "notices")


def for_terminal(job: ScoreJob) -> Display | None:
    """None where no table would hold all that was asked for. Then JSON Lines are printed."""
    options = job.scoring
    if options.arrays or options.measures:
        return None
    if job.choices:
        return _Table(lambda record: [{"row": record.number} | {name: record.figures[name] for name in CHOICE_FIGURES}])
    if job.rows is not None:
        return _Table(lambda record: [_item_line(record.figures, job.group_fields, record)])
    if options.lists_words and options.per_token:
        return None
    if options.lists_words:
        return _Table(functools.partial(_listed_items, "per_word", job.group_fields))
    if options.rank or options.entropy or options.top_k is not None:
        return _Table(functools.partial(_listed_items, "per_token", job.group_fields))
    if options.per_token:
        return _shaded
    if job.group_by:
        return _Table(functools.partial(_region, job.part(ReadOptions).text_field, job.group_fields))
    return None


class _Table:
    """It prints its header before the first line."""

    def __init__(self, to_lines: Callable[[ScoredRecord], Iterable[_Line]]) -> None:
        self._to_lines = to_lines
        self._columns: list[tuple[int, bool]] = []  # the width of each, and whether it holds text

    def __call__(self, record: ScoredRecord) -> Iterator[str]:
        for line in self._to_lines(record):
            if not self._columns:
                self._columns = [_column(name, value) for name, value in line.items()]
                yield self._aligned(line)
            yield self._aligned(_cell(name, value) for name, value in line.items())

    def _aligned(self, cells: Iterable[str]) -> str:
        padded = []
        for cell, (width, is_text) in zip(map(_on_one_line, cells), self._columns, strict=True):
            padding = " " * (width - cell_len(cell))
            padded.append(cell + padding if is_text else padding + cell)
        return "  ".join(padded).rstrip()


def _listed_items(list_name: str, group_by: Sequence[str], record: ScoredRecord) -> Iterator[_Line]:
    for item in json.loads(record.figures[list_name]):
        yield _item_line({"row": record.number, **item}, group_by, record)


def _item_line(item: Mapping[str, Any], group_by: Sequence[str], record: ScoredRecord) -> _Line:
    own = {name: value for name, value in item.items() if name not in _NOT_SHOWN}
    return _after_group_fields(group_by, record, own)


def _region(text_field: str, group_by: Sequence[str], record: ScoredRecord) -> list[_Line]:
    own = {"region": fields.find(record.fields, text_field)} | {name: record.figures[name] for name in TOTALS}
    return [_after_group_fields(group_by, record, own)]


def _after_group_fields(group_by: Sequence[str], record: ScoredRecord, own: _Line) -> _Line:
    return fields.merge({name: fields.find(record.fields, name) for name in group_by}, own)


def _column(name: str, first_value: Any) -> tuple[int, bool]:
    is_text = name == "top" or isinstance(first_value, str | list)
    if name in ("region", "choice_nll"):
        return _LONG_TEXT_WIDTH, is_text
    return max(cell_len(name), _TEXT_WIDTH if is_text else _NUMBER_WIDTH), is_text


def _cell(name: str, value: Any) -> str:
    if value is None:
        return "-"
    if name == "token":  # in quotes, since its spaces matter
        return repr(value)
    if name == "top" and isinstance(value, list):
        return ", ".join(f"{other['token']!r} {other['logprob']:.2f}" for other in value)
    if isinstance(value, list):
        return ", ".join(_cell("", item) for item in value)
    return f"{value:.3f}" if isinstance(value, float) else str(value)


def _on_one_line(text: str) -> str:
    return terminal.as_text(text).replace("\n", "\\n").replace("\t", "\\t")


def _shaded(record: ScoredRecord) -> list[str]:
    """Its perplexity, then its text."""
    tokens = [(token["token"], token["loss"]) for token in json.loads(record.figures["per_token"])]
    perplexity = record.figures["perplexity"]
    figure = "-" if perplexity is None else f"{perplexity:.1f}"
    return [f"{figure:>9}  {terminal.shaded(tokens)}"]


def describe(summary: Summary, output: Destination | None, job: ScoreJob) -> str:
    if summary.already_done and output is not None:
        held = ("" if job.rows is None else f"the {job.rows}s of ") + _counted(summary.written, "row")
        return f"Already finished: {output.path} holds {held}. Pass --overwrite to score them again."
    parts = [f"Scored {_counted(summary.rows, 'row')} ({_counted(summary.tokens, 'token')})"]
    ranked_by = tasks.named(summary.task).results.ranked_by if job.keep_by is None else job.ranked_field
    if summary.last_kept is not None and (job.keep_highest or ranked_by != "perplexity"):
        limit = f"{'down' if job.keep_highest else 'up'} to {summary.last_kept:,.4g}"
        parts.append(f"kept {summary.written:,} by {ranked_by}, {limit}, and dropped {summary.filtered:,}")
    elif summary.highest_kept_perplexity is not None:
        limit = f"{summary.highest_kept_perplexity:,.1f}"
        figure = tasks.named(summary.task).figure_name("perplexity")
        parts.append(f"kept {summary.written:,}, up to a {figure} of {limit}, and dropped {summary.filtered:,}")
    elif job.is_filtering:
        parts.append(f"kept {summary.written:,}, dropped {summary.filtered:,} outside the bounds")
    if summary.null_rows:
        parts.append(f"{summary.null_rows:,} with nothing to score" + (" were dropped" if job.is_filtering else ""))
    if output is not None:
        parts.append(f"wrote {output.path}")
    about_task = filter(None, [tasks.named(summary.task).caution])
    return "\n".join(
        ["; ".join(parts) + ".", *about_task, *_about_labels(summary), *_about_quantiles(summary), _about_time(summary)]
    )


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _about_labels(summary: Summary) -> list[str]:
    if not summary.labels:
        return []
    accuracy = "" if summary.accuracy is None else f"; accuracy {summary.accuracy:.2%}"
    return [f"Mean loss {summary.loss:.4f} over {_counted(summary.labels, 'label')}{accuracy}."]


def _about_quantiles(summary: Summary) -> list[str]:
    if summary.perplexity_quantiles is None or summary.rows - summary.null_rows < 2:
        return []
    cells = [
        f"{_QUANTILE_NAMES.get(share, f'{float(share):.0%}')} {perplexity:,.1f}"
        for share, perplexity in summary.perplexity_quantiles.items()
    ]
    return [f"{tasks.named(summary.task).figure_name('Perplexity')}: {' | '.join(cells)}"]


def _about_time(summary: Summary) -> str:
    parts = [f"Took {summary.seconds:,.1f} s"]
    if summary.tokens_per_second is not None:
        parts.append(f"at {summary.tokens_per_second:,.0f} tokens a second")
    if summary.reused_tokens:
        parts.append(f"with the stored scores of {summary.reused_tokens:,} tokens")
    return ", ".join(parts) + "."
