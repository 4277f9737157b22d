"""One self-contained HTML page, with no script. Its size is bounded, however long the corpus."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from html import escape
from pathlib import Path

import numpy as np

from onnxloss.checks import charts
from onnxloss.scoring.request import Request
from onnxloss.scoring.tokenizer import Tokenizer
from onnxloss.store import staging

SHOWN_TOKENS = 20_000
SHADES = 8
_DARKEST = 12.0  # nats
_PASSAGE, _PASSAGES = 32, 8
_KL_DECADES = np.linspace(-8, 2, 41)
_SIGNATURE = '<meta name="generator" content="onnxloss">'
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 880px; margin: 2em auto; padding: 0 1em; color: #1c1c1c }
h1 { font-size: 1.5em; overflow-wrap: anywhere } h2 { font-size: 1.1em; margin: 1.4em 0 .4em }
td { padding: .1em 2em .1em 0; font-variant-numeric: tabular-nums } td:first-child, .note { color: #555 }
.text { font: 14px/1.7 ui-monospace, monospace; white-space: pre-wrap; overflow-wrap: anywhere; margin: 0 0 .7em }
.text span:hover { outline: 1px solid #000 } .context { color: #888 }
""" + "".join(f".s{n} {{ background: rgba(230, 90, 30, {0.75 * n / (SHADES - 1):.2f}) }}\n" for n in range(SHADES))


def shade(loss: float) -> int:
    return int(min(loss / _DARKEST, 1) * (SHADES - 1) + 0.5)


def refuse_overwrite(path: str | Path | None) -> None:
    if path is not None:
        staging.refuse_overwrite(Path(path), _SIGNATURE, "an onnxloss page")


@dataclass(order=True)
class _Passage:
    badness: float
    first_token: int
    ids: np.ndarray = field(compare=False)  # some context, then the scored tokens
    figures: np.ndarray = field(compare=False)  # [scored, 1] losses, or [scored, 3] with the other's and KL


class Page:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._tokens = 0
        self._shown: list[_Passage] = []
        self._worst: list[_Passage] = []
        self._by_position = np.zeros((0, 3))  # count, the sum of losses, the sum of the other model's
        self._kl_counts = np.zeros(len(_KL_DECADES) - 1, np.int64)

    def add(self, request: Request, losses: np.ndarray, *comparison: np.ndarray) -> None:
        """`comparison` is the other model's losses and the KL divergence."""
        figures = np.stack([losses, *comparison], axis=1)
        first, end = request.first, len(request.ids)
        if (room := SHOWN_TOKENS - self._tokens) > 0:
            ids = request.ids[0 if first == 1 else first : first + room]
            self._shown.append(_Passage(0, self._tokens, ids.copy(), figures[:room]))
        for start in range(0, len(figures), _PASSAGE):
            part = figures[start : start + _PASSAGE]
            ids = request.ids[max(first + start - 8, 0) : first + start + _PASSAGE].copy()
            badness = float(part[:, -1].sum() / max(len(part), _PASSAGE / 4))
            heapq.heappush(self._worst, _Passage(badness, self._tokens + start, ids, part.copy()))
            if len(self._worst) > _PASSAGES:
                heapq.heappop(self._worst)
        self._by_position = np.pad(self._by_position, ((0, max(end - len(self._by_position), 0)), (0, 0)))
        self._by_position[first:end, 0] += 1
        self._by_position[first:end, 1 : 1 + min(figures.shape[1], 2)] += figures[:, :2]
        if comparison:
            decades = np.log10(np.clip(comparison[1].astype(np.float64), 1.01e-8, 99))
            self._kl_counts += np.histogram(decades, _KL_DECADES)[0]
        self._tokens += len(figures)

    def write(self, path: Path, title: str, table: Sequence[Sequence[str]], notes: Sequence[str] = ()) -> None:
        rows = "".join("<tr>" + "".join(f"<td>{escape(cell)}</td>" for cell in row) + "</tr>" for row in table)
        parts = [
            "<!doctype html>",
            _SIGNATURE,
            '<meta charset="utf-8"><meta name="viewport" content="width=device-width">',
            "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">",
            f"<title>{escape(title)}</title><style>{_STYLE}</style>",
            f"<h1>{escape(title)}</h1><table>{rows}</table>",
            *(f"<p>{escape(note)}</p>" for note in notes),
            *(self._sections() if self._tokens else ()),
        ]
        staging.write_text(path, "\n".join(parts) + "\n")

    def _sections(self) -> list[str]:
        compared = bool(self._kl_counts.any())
        parts = ["<h2>Mean loss by position in the window (nats)</h2>", self._position_chart(compared)]
        if compared:
            edges = [f"1e{decade:.0f}" if decade.is_integer() else "" for decade in _KL_DECADES[:-1].tolist()]
            parts += ["<h2>Spread of KL divergence (tokens)</h2>", charts.bars(self._kl_counts, edges, "KL, nats")]
        parts.append(f"<h2>{'Worst' if compared else 'Most surprising'} passages</h2>")
        for passage in sorted(self._worst, reverse=True):
            mean = f"mean {'KL' if compared else 'loss'} {passage.figures[:, -1].mean():.3g}"
            parts.append(f'<div class="note">From token {passage.first_token + 1:,}, {mean}</div>')
            parts.append(f'<p class="text">{self._spans(passage)}</p>')
        extent = (
            f"The first {SHOWN_TOKENS:,} of {self._tokens:,} tokens" if self._tokens > SHOWN_TOKENS else "All tokens"
        )
        parts.append(f'<h2>The text</h2><p class="note">{extent}. Darker is more surprising; hover for figures.</p>')
        text = "".join(
            ("\n\n" if index and len(passage.ids) > len(passage.figures) else "") + self._spans(passage)
            for index, passage in enumerate(self._shown)
        )
        return [*parts, f'<p class="text">{text}</p>']

    def _position_chart(self, compared: bool) -> str:
        starts = np.arange(0, len(self._by_position), math.ceil(len(self._by_position) / 64))
        sums = np.add.reduceat(self._by_position, starts)
        starts, sums = starts[sums[:, 0] > 0], sums[sums[:, 0] > 0]
        names = ("base", "other") if compared else ("loss",)
        series = {name: np.minimum(sums[:, 1 + i] / sums[:, 0], 100) for i, name in enumerate(names)}
        return charts.lines(starts, series, "tokens of context")

    def _spans(self, passage: _Passage) -> str:
        pieces = self._tokenizer.pieces(passage.ids)
        context = len(pieces) - len(passage.figures)
        spans = [f'<span class="context">{escape("".join(pieces[:context]))}</span>'] if context else []
        for piece, (loss, *other) in zip(pieces[context:], passage.figures.tolist(), strict=True):
            hint = f"loss {loss:.2f}, p {math.exp(-loss):.2g}"
            hint += f"; other {other[0]:.2f}; KL {other[1]:.2g}" if other else ""
            spans.append(f'<span class="s{shade(loss)}" title="{hint}">{escape(piece)}</span>')
        return "".join(spans)
