"""The pages' charts, as SVG."""

import io
from base64 import b64encode
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter, MaxNLocator, PercentFormatter

from mindone_opensora.reports.curves import Curve

Series = Mapping[str, Curve]
_FEW_POINTS = 40
_MOST_ROWS = 128  # more would be thinner than a pixel
_DARKEST_SHARE = 0.25  # at least, so that the small delays of a sound run stay pale


def embedded(content: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{b64encode(content).decode()}"


def _colour(name: str) -> str | None:
    """A numbered series has its colour in every chart."""
    return f"C{int(name[1:]) - 1}" if name.startswith("#") else None


def _svg(figure: Figure) -> bytes:
    stream = io.BytesIO()
    figure.savefig(stream, format="svg", dpi=200, metadata={"Date": None})
    return stream.getvalue()


def chart(series: Series, unit: str = "", along: str = "step") -> bytes:
    """Draw the series. A long one is the means of stretches, in a band of their extremes, so no spike is lost."""
    figure = Figure(figsize=(5.4, 2.7), layout="constrained")
    axes, extremes = figure.subplots(), []
    for name, curve in series.items():
        steps, means, low, high = curve.outline()
        style = "o-" if len(steps) <= _FEW_POINTS else "-"
        (line,) = axes.plot(steps, means, style, lw=1.2, ms=3, label=name, color=_colour(name))
        if curve.stretch_length > 1:
            axes.fill_between(steps, low, high, color=line.get_color(), alpha=0.2, lw=0)
        extremes += [low.min(), high.max()]
    if min(extremes) > 0 and max(extremes) > 30 * min(extremes):
        axes.set_yscale("log")
        axes.yaxis.set_minor_formatter(LogFormatter(minor_thresholds=(0, 0)))
    if len(series) > 1 or next(iter(series)).startswith("#"):
        axes.legend(frameon=False, ncols=-(-len(series) // 6))
    axes.set(xlabel=along, ylabel=unit)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=along == "step", min_n_ticks=1))
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    return _svg(figure)


def rank_chart(edges: Sequence[int], shares: np.ndarray, named: Sequence[int]) -> bytes:
    """Draw [ranks, columns] shares of an update. The columns lie between the steps in `edges`."""
    figure = Figure(figsize=(5.4, 3.2), layout="constrained")
    axes, firsts = figure.subplots(), np.arange(0, len(shares), -(-len(shares) // _MOST_ROWS))
    rows, bounds = np.add.reduceat(shares, firsts), np.append(firsts, len(shares)) - 0.5
    darkest = max(rows.max(), _DARKEST_SHARE)
    mesh = axes.pcolormesh(np.array(edges) - 0.5, bounds, rows, cmap="Reds", vmin=0, vmax=darkest, rasterized=True)
    figure.colorbar(mesh, format=PercentFormatter(1, 0), label="delay, of an update's time")
    for rank in named:  # beside the rows, which it must not hide
        axes.annotate(f"◀ {rank}", (1, rank), xycoords=("axes fraction", "data"), va="center", weight="bold")
    axes.set(xlabel="step", ylabel="rank")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    axes.yaxis.set_major_locator(MaxNLocator(8, integer=True, steps=[1, 2, 4, 8, 10]))
    return _svg(figure)
