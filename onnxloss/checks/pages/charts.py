"""The page's charts, as SVG that goes inside the HTML."""

import contextlib
import io
from collections.abc import Iterator, Sequence
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

Series = Sequence[tuple[str, np.ndarray]]  # a name, and its values

_COLOURS = ("#2563a8", "#d1541f", "#1a7f37", "#8250df", "#9a6700", "#57606a")  # the first is the base's
_DASHES = ("-", "--", ":", "-.")  # the lines overlap
_MARKERS = "osD^v"
_ROUND_STEPS = [1, 2, 5, 10]
_SIZE_INCHES = (8.8, 2.2)
_STYLE = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "grid.color": "#dddddd",
    "font.size": 9,
    "legend.frameon": False,
    "text.parse_math": False,  # a model's name may hold a $
    "svg.fonttype": "none",  # text stays text
    "svg.hashsalt": "onnxloss",  # the same figures give the same bytes
}
_NO_METADATA = dict.fromkeys(("Creator", "Date", "Format", "Type"))


def lines(series: Series, x_label: str) -> str:
    """The values of each are [2, points]: x and y."""
    with _new_axes(x_label) as axes:
        for number, (_, (x, y)) in enumerate(series):
            axes.plot(x, y, marker="." if len(x) == 1 else None, **_pen(number))
        axes.set_xlim(left=0)
        axes.set_ylim(bottom=0)
        axes.xaxis.set_major_locator(MaxNLocator(steps=_ROUND_STEPS, integer=True))
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=_ROUND_STEPS))
        _add_legend(axes, axes.lines, series)
        return _to_svg(axes)


def histograms(series: Series, bin_edges: np.ndarray, x_label: str) -> str:
    """On a logarithmic x axis, over the powers of ten that hold the counts. They have the colours of `lines`."""
    with _new_axes(x_label) as axes:
        for number, (_, counts) in enumerate(series, start=1):
            axes.stairs(counts, bin_edges, fill=True, alpha=0.55, color=_pen(number)["color"])
        used = np.flatnonzero(sum(counts for _, counts in series))
        lowest, highest = np.log10(bin_edges[[used[0], used[-1] + 1]]).round(6)
        powers = 10 ** np.arange(np.floor(lowest), np.ceil(highest) + 1)
        axes.set_xscale("log")
        axes.set_xlim(powers[0], powers[-1])
        axes.set_xticks(powers, [np.format_float_positional(power, precision=12, trim="-") for power in powers])
        axes.minorticks_off()
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=_ROUND_STEPS, integer=True))
        axes.yaxis.set_major_formatter("{x:,.0f}")
        _add_legend(axes, axes.patches, series)
        return _to_svg(axes)


def points(series: Series, x_label: str, y_label: str) -> str:
    """The values of each are one x and one y. The first is the base, so they have the colours of `lines`."""
    with _new_axes(x_label) as axes:
        for number, (_, (x, y)) in enumerate(series):
            axes.plot(x, y, _MARKERS[number % len(_MARKERS)], color=_pen(number)["color"], clip_on=False)
        axes.set_ylabel(y_label)
        axes.margins(y=0.25)  # or the highest point would seem to be part of the legend
        axes.set_xlim(left=0)
        axes.set_ylim(bottom=0)
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=_ROUND_STEPS))
        _add_legend(axes, axes.lines, series)
        return _to_svg(axes)


def _pen(number: int) -> dict[str, Any]:
    return {"color": _COLOURS[number % len(_COLOURS)], "linestyle": _DASHES[number % len(_DASHES)]}


def _add_legend(axes: Axes, drawn: Any, series: Series) -> None:
    """Above the chart, where it hides nothing."""
    names = [name for name, _ in series]
    axes.legend(list(drawn), names, ncols=min(len(names), 4), loc="lower left", bbox_to_anchor=(0, 1), borderaxespad=0)


@contextlib.contextmanager
def _new_axes(x_label: str) -> Iterator[Axes]:
    with matplotlib.style.context(["default", _STYLE]):  # whatever the user's own settings are
        axes = Figure(_SIZE_INCHES, layout="constrained").subplots()
        axes.set_xlabel(x_label)
        yield axes


def _to_svg(axes: Axes) -> str:
    file = io.StringIO()
    figure = axes.get_figure()
    assert isinstance(figure, Figure)
    figure.savefig(file, format="svg", metadata=_NO_METADATA)
    document = file.getvalue()
    return document[document.index("<svg") :]  # without the XML declaration
