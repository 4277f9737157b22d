"""Two small charts as inline SVG."""

from collections.abc import Mapping, Sequence
from html import escape

import numpy as np

_WIDTH, _HEIGHT, _LEFT, _BOTTOM, _TOP = 860, 220, 72, 40, 22
_PLOT_WIDTH, _PLOT_HEIGHT = _WIDTH - _LEFT - 16, _HEIGHT - _BOTTOM - _TOP
_COLOURS = ("#2563a8", "#d1541f")


def lines(x: np.ndarray, series: Mapping[str, np.ndarray], x_label: str) -> str:
    top = max(float(values.max()) for values in series.values()) or 1.0
    right = max(float(x[-1]), 1.0)
    marks = []
    for index, (name, values) in enumerate(series.items()):
        points = " ".join(f"{_x(a / right):.1f},{_y(b / top):.1f}" for a, b in zip(x, values, strict=True))
        stroke = f'stroke="{_COLOURS[index]}" stroke-width="1.8"' + ' stroke-dasharray="5 4"' * index  # they overlap
        marks.append(f'<polyline points="{points}" fill="none" {stroke}/>')
        marks.append(_text(_WIDTH - 150 + 70 * index, 12, name, "start", _COLOURS[index]))
    ticks = [(share, f"{share * right:,.0f}") for share in (0, 0.25, 0.5, 0.75, 1)]
    return _frame(marks, ticks, top, x_label)


def bars(counts: np.ndarray, edges: Sequence[str], x_label: str) -> str:
    """`edges` labels the left edge of each bar, or is empty there."""
    top, width = float(counts.max()) or 1.0, _PLOT_WIDTH / len(counts)
    marks = [
        f'<rect x="{_x(index / len(counts)):.1f}" y="{_y(count / top):.1f}" width="{width - 1:.1f}" '
        f'height="{_PLOT_HEIGHT * count / top:.1f}" fill="{_COLOURS[0]}"><title>{count:,} tokens</title></rect>'
        for index, count in enumerate(counts.tolist())
    ]
    return _frame(marks, [(i / len(counts), edge) for i, edge in enumerate(edges) if edge], top, x_label)


def _frame(marks: list[str], ticks: list[tuple[float, str]], top: float, x_label: str) -> str:
    parts = []
    for share in (0, 0.5, 1):
        y = _y(share)
        parts.append(f'<line x1="{_LEFT}" x2="{_x(1)}" y1="{y}" y2="{y}" stroke="#ddd"/>')
        parts.append(_text(_LEFT - 6, y + 4, f"{share * top:,.{0 if top > 50 else 1}f}", "end"))
    parts += [_text(_x(share), _y(0) + 16, label) for share, label in ticks]
    parts.append(_text(_x(0.5), _HEIGHT - 4, x_label))
    return f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img">{"".join(parts + marks)}</svg>'


def _text(x: float, y: float, words: str, anchor: str = "middle", colour: str = "#555") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" font-size="12" fill="{colour}">{escape(words)}</text>'


def _x(share: float) -> float:
    return _LEFT + _PLOT_WIDTH * share


def _y(share: float) -> float:
    return _TOP + _PLOT_HEIGHT * (1 - share)
