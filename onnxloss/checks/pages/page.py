"""One self-contained HTML page, with no script. page.html.jinja lays it out."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from onnxloss.checks.compare.comparison import Comparison
from onnxloss.checks.pages.passages import KL_BIN_EDGES, SHOWN_TOKENS, Passage, Passages
from onnxloss.notices import Notice
from onnxloss.scoring import tasks
from onnxloss.scoring.text.tokenizer import Tokenizer
from onnxloss.store import staging

SHADE_COUNT = 8
_DARKEST_LOSS = 12.0  # nats
_LEAST_DARKEST_KL = 0.001  # or the rounding between two equal models would look like damage
_SIGNATURE = '<meta name="generator" content="onnxloss">'  # the template's second line


@dataclass(frozen=True)
class _ShownToken:
    spelling: str
    shade: int
    hint: str


@dataclass(frozen=True)
class _ShownPassage:
    first_token: int
    mean: float  # of the figure that passages are ranked and shaded by
    lead_in: str | None  # None where there is none; the first bytes of a character give ""
    tokens: list[_ShownToken]


@dataclass(frozen=True)
class _Section:
    """The shaded passages of one model."""

    name: str
    darkest: float  # the figure from which on a token has the darkest shade
    passages: list[_ShownPassage]


def shade(figure: float, darkest: float = _DARKEST_LOSS) -> int:
    """From 0, for a figure of 0, to SHADE_COUNT - 1."""
    return int(min(figure / darkest, 1) * (SHADE_COUNT - 1) + 0.5)


def refuse_overwrite(path: str | Path | None) -> None:
    if path is not None:
        staging.refuse_overwrite(Path(path), _SIGNATURE, "an onnxloss page")


def write_for_one_model(
    path: Path,
    title: str,
    table: Sequence[Sequence[str]],
    notices: Sequence[Notice],
    passages: Passages,
    tokenizer: Tokenizer,
) -> None:
    """Tokens are shaded by their loss."""
    from onnxloss.checks.pages import charts

    _write(
        path,
        title=title,
        table=table,
        remarks=[notice.message for notice in notices],
        position_chart=charts.lines([("loss", passages.mean_loss_by_position())], _position_label(tokenizer)),
        worst=[_section("", passages.worst, _DARKEST_LOSS, tokenizer)],
        text=_section("", passages.beginning, _DARKEST_LOSS, tokenizer),
        token_count=passages.token_count,
    )


def write_for_comparison(
    path: Path, comparison: Comparison, passages_by_model: Mapping[int, Passages], tokenizer: Tokenizer
) -> None:
    """Tokens are shaded by KL divergence. The keys index `comparison.each_model`; other vocabularies have no entry."""
    from onnxloss.checks.pages import charts

    names = ", ".join(variant.other_name for variant in comparison.each_model)
    content: dict[str, Any] = {"title": f"{names} against {comparison.base_name}", "table": comparison.table()}
    shown = [(comparison.each_model[index], passages) for index, passages in passages_by_model.items()]
    if shown:
        worst_first = sorted(shown, key=lambda pair: -(pair[0].kl_mean or 0))
        most_changed, its_passages = worst_first[0]
        widest = max(shown, key=lambda pair: pair[0].window)[1]
        losses = [(variant.other_name, passages.mean_loss_by_position(1)) for variant, passages in shown]
        kl_counts = [(variant.other_name, passages.kl_counts) for variant, passages in shown]
        sizes = [(own.other_name, np.array([own.other_bytes / 1e6, own.kl_mean])) for own, _ in shown]
        base_size = (comparison.base_name, np.array([comparison.base_bytes / 1e6, 0]))
        content |= {
            "size_chart": charts.points([base_size, *sizes], "size, MB", "mean KL, nats"),
            "position_chart": charts.lines(
                [(comparison.base_name, widest.mean_loss_by_position()), *losses], _position_label(tokenizer)
            ),
            "kl_chart": charts.histograms(kl_counts, KL_BIN_EDGES, "KL divergence, nats"),
            "worst": [
                _section(variant.other_name, own.worst, _darkest_kl(variant), tokenizer) for variant, own in worst_first
            ],
            "text": _section(most_changed.other_name, its_passages.beginning, _darkest_kl(most_changed), tokenizer),
            "token_count": its_passages.token_count,
        }
    _write(path, comparison=comparison, remarks=[*comparison.notes, comparison.method], **content)


def _write(path: Path, **content: Any) -> None:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("onnxloss.checks.pages", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        keep_trailing_newline=True,
    )
    template = environment.get_template("page.html.jinja")
    staging.write_text(path, template.render(content, shade_count=SHADE_COUNT, most_shown=SHOWN_TOKENS))


def _position_label(tokenizer: Tokenizer) -> str:
    return tasks.named(tokenizer.facts.task).position_label


def _darkest_kl(comparison: Comparison) -> float:
    """The first of 0.001, 0.002, 0.005, 0.01, ... that 99% of the tokens stay below."""
    wanted = min(max(comparison.kl_p99 or 0, _LEAST_DARKEST_KL), KL_BIN_EDGES[-1])
    power = 10.0 ** math.floor(math.log10(wanted))
    return next(step * power for step in (1, 2, 5, 10) if step * power >= wanted)


def _section(name: str, passages: Sequence[Passage], darkest: float, tokenizer: Tokenizer) -> _Section:
    return _Section(name, darkest, [_show(passage, darkest, tokenizer) for passage in passages])


def _show(passage: Passage, darkest: float, tokenizer: Tokenizer) -> _ShownPassage:
    """The last figure decides the shade: the loss, or in a comparison the KL divergence."""
    spellings = tokenizer.spellings(passage.ids)
    first_target = len(spellings) - len(passage.figures)
    tokens = []
    for spelling, figures in zip(spellings[first_target:], passage.figures.tolist(), strict=True):
        loss, *compared = figures
        hint = f"loss {loss:.2f}, p {math.exp(-loss):.2g}"
        if compared:
            other_loss, kl = compared
            hint += f"; other {other_loss:.2f}; KL {kl:.2g}"
        tokens.append(_ShownToken(spelling, shade(figures[-1], darkest), hint))
    mean = float(passage.figures[:, -1].mean())
    lead_in = "".join(spellings[:first_target]) if first_target else None
    return _ShownPassage(passage.first_token, mean, lead_in, tokens)
