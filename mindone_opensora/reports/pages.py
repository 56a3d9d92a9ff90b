"""Writes the HTML pages from `templates/`, and their charts. They hold no script, and Jinja escapes every text."""

import io
from base64 import b64encode
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter, MaxNLocator

from mindone_opensora.base.files import write_text

_TEMPLATES = Environment(
    loader=PackageLoader("mindone_opensora.reports"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
)
Series = Mapping[str, np.ndarray]  # each [points, 2]: step and value
_MOST_POINTS = 400
_FEW_POINTS = 40


def _mark(kind: str) -> str:
    return f'<!doctype html>\n<meta charset="utf-8">\n<meta name="generator" content="mindone-opensora {kind}">\n'


def is_ours_or_free(page: Path, kind: str) -> bool:
    if not page.is_file():
        return not page.exists()
    with page.open("rb") as file:
        return file.read(len(_mark(kind))) == _mark(kind).encode()


def write_page(page: Path, kind: str, **values: object) -> None:
    write_text(page, _mark(kind) + _TEMPLATES.get_template(f"{kind}.html").render(values))


def _colour(name: str) -> str | None:
    """A numbered series has its colour in every chart."""
    return f"C{int(name[1:]) - 1}" if name.startswith("#") else None


def embedded(content: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{b64encode(content).decode()}"


def chart(series: Series, unit: str = "", along: str = "step") -> bytes:
    """Draw the series. A long one is the means of stretches, in a band of their extremes, so no spike is lost."""
    figure = Figure(figsize=(5.4, 2.7), layout="constrained")
    axes = figure.subplots()
    for name, points in series.items():
        stretches = np.array_split(points, min(len(points), _MOST_POINTS))
        steps, means = np.array([stretch.mean(0) for stretch in stretches]).T
        (line,) = axes.plot(
            steps, means, "o-" if len(points) <= _FEW_POINTS else "-", lw=1.2, ms=3, label=name, color=_colour(name)
        )
        if len(points) > _MOST_POINTS:
            low, high = ([extreme(stretch[:, 1]) for stretch in stretches] for extreme in (np.min, np.max))
            axes.fill_between(steps, low, high, color=line.get_color(), alpha=0.2, lw=0)
    values = np.concatenate([points[:, 1] for points in series.values()])
    if values.min() > 0 and values.max() > 30 * values.min():
        axes.set_yscale("log")
        axes.yaxis.set_minor_formatter(LogFormatter(minor_thresholds=(0, 0)))
    if len(series) > 1 or next(iter(series)).startswith("#"):
        axes.legend(frameon=False, ncols=-(-len(series) // 6))
    axes.set(xlabel=along, ylabel=unit)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=along == "step", min_n_ticks=1))
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    stream = io.BytesIO()
    figure.savefig(stream, format="svg", metadata={"Date": None})
    return stream.getvalue()
