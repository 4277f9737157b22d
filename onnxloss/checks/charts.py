"""The page's two charts, as SVG that goes inside the HTML."""

import contextlib
import io
from collections.abc import Iterator, Mapping

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

_SIZE_INCHES = (8.8, 2.3)
_STYLE = {
    "axes.prop_cycle": "cycler(color=['#2563a8', '#d1541f'], linestyle=['-', '--'])",  # the two lines overlap
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "grid.color": "#dddddd",
    "font.size": 9,
    "legend.frameon": False,
    "svg.fonttype": "none",  # text stays text
    "svg.hashsalt": "onnxloss",  # the same figures give the same bytes
}
_NO_METADATA = dict.fromkeys(("Creator", "Date", "Format", "Type"))


def lines(x: np.ndarray, series: Mapping[str, np.ndarray], x_label: str) -> str:
    with _new_axes(x_label) as axes:
        for name, values in series.items():
            axes.plot(x, values, label=name, marker="." if len(x) == 1 else None)
        axes.set_xlim(left=0)
        axes.set_ylim(bottom=0)
        axes.legend(ncols=len(series))
        return _to_svg(axes)


def histogram(counts: np.ndarray, bin_edges: np.ndarray, x_label: str) -> str:
    """On a logarithmic x axis."""
    with _new_axes(x_label) as axes:
        axes.stairs(counts, bin_edges, fill=True)
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
        return _to_svg(axes)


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
