"""`report`: one page about a run, which needs no other file. It only reads, so the run may still be going."""

import io
import logging
import math
import statistics
from base64 import b64encode
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter, MaxNLocator

from mindone_opensora.base.errors import UserError
from mindone_opensora.config.yaml_file import read_yaml
from mindone_opensora.reports.pages import is_ours_or_free, write_page
from mindone_opensora.training.best import read_best
from mindone_opensora.training.metrics import FILE, SKIPPED_FILE, VALIDATION_FILE, read_metrics
from mindone_opensora.weights.places import told_apart, without_folders

log = logging.getLogger(__name__)

Entries = Sequence[dict[str, Any]]
Series = Mapping[str, np.ndarray]  # each [points, 2]: step and value
_MOST_POINTS = 400
_FEW_POINTS = 40
_KIND = "report"
PREVIEW_BYTES = 30 << 20
_MEDIA_TYPES = {".mp4": "video/mp4", ".png": "image/png"}
_BOOKKEEPING = {"step", "epoch", "samples", "samples_per_s", "step_s", "data_wait_s"}
_TITLES = {"loss": "Loss", "grad_norm": "Gradient norm, before clipping", "lr": "Learning rate"}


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


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def _series(entries: Entries) -> dict[str, np.ndarray]:
    points = defaultdict(list)
    for entry in entries:
        for name, value in entry.items():
            if name not in _BOOKKEEPING and _is_number(value):
                points[name].append((entry["step"], value))
    return {name: np.array(pairs, float) for name, pairs in points.items()}


def _charts(charts: Mapping[str, Series], unit: str = "") -> dict[str, str]:
    return {title: embedded(chart(series, unit), "image/svg+xml") for title, series in charts.items()}


def _training(entries: Entries) -> dict[str, str]:
    series = _series(entries)
    names = [*(name for name in _TITLES if name in series), *(name for name in series if name not in _TITLES)]
    return _charts({_TITLES.get(name, name): {"": series[name]} for name in names})


def _waiting_share(entries: Entries) -> str:
    return f"{sum(entry['data_wait_s'] for entry in entries) / sum(entry['step_s'] for entry in entries):.1%}"


def _speed(entries: Entries) -> dict[str, Any] | None:
    keys = ("step_s", "data_wait_s", "samples_per_s")
    timed = [e for e in entries if all(_is_number(e.get(key)) for key in keys) and e["step_s"] > 0 and e["step"] > 1]
    if not timed:
        return None
    buckets = defaultdict(list)
    for entry in timed:
        buckets[str(entry.get("bucket"))].append(entry)
    rows = []
    for bucket, own in sorted(buckets.items(), key=lambda item: -sum(entry["step_s"] for entry in item[1])):
        medians = (f"{statistics.median(entry[key] for entry in own):.4g}" for key in ("step_s", "samples_per_s"))
        rows.append((bucket, f"{len(own):,}", *medians, _waiting_share(own)))
    times = {
        title: np.array([(entry["step"], entry[key]) for entry in timed])
        for title, key in (("whole update", "step_s"), ("waiting for data", "data_wait_s"))
    }
    return {"waiting": _waiting_share(timed), "rows": rows, "charts": _charts({"Time of an update": times}, "seconds")}


def _validation(entries: Entries) -> dict[str, Any]:
    series = _series(entries)
    charts: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
    for name, points in series.items():
        charts[name.replace("val_ema_", "val_")]["EMA" if name.startswith("val_ema_") else "plain"] = points
    latest = [(name, f"{points[-1, 1]:.5g}", int(points[-1, 0])) for name, points in series.items()]
    return {"rows": latest, "charts": _charts(charts)}


def _preview(path: Path, step_folder: Path) -> dict[str, str]:
    prompt = path.with_suffix(".txt")
    caption = prompt.read_text("utf-8", "replace") if prompt.is_file() else path.name
    if path.parent != step_folder:
        caption = f"{path.parent.name.upper()}: {caption}"
    source = embedded(path.read_bytes(), _MEDIA_TYPES[path.suffix])
    return {"source": source, "suffix": path.suffix, "caption": caption}


def _previews(folder: Path) -> tuple[dict[str, list[dict[str, str]]], int]:
    """Each step's previews, the newest first, for as long as they fit the page; and how many did not."""
    steps, room, left_out = defaultdict(list), PREVIEW_BYTES, 0
    for step_folder in sorted(folder.glob("step-*"), reverse=True):
        for path in sorted(step_folder.rglob("[!.]*")):
            if path.suffix in _MEDIA_TYPES and path.is_file():
                room -= path.stat().st_size
                if room < 0:
                    left_out += 1
                else:
                    steps[step_folder.name.removeprefix("step-").lstrip("0") or "0"].append(_preview(path, step_folder))
    return steps, left_out


def _no_run(run: Path) -> UserError:
    inner = sorted(path.parent for path in run.glob(f"*/{FILE}"))
    remedy = f"Did you mean {inner[-1]}?" if inner else "Name the output_path of a training run."
    return UserError(f"{run} holds no {FILE}.", remedy)


def _best(run: Path) -> str:
    best = read_best(run)
    return f"step {best.step:,}, with {best.measure} {best.value:.5g}" if best else ""


def _settings(run: Path) -> dict[str, Any]:
    stored = read_yaml(run / "config.yaml") if (run / "config.yaml").is_file() else {}
    sections = [part if isinstance(part, dict) else {name: part} for name, part in stored.items()]
    return {name: value for part in sections for name, value in part.items()}


def _overlaid(runs: Sequence[Path], file: str) -> dict[str, str]:
    """Legends hold numbers, since a run's name may have characters that the charts' font lacks."""
    charts: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
    for number, run in enumerate(runs, 1):
        for name, points in _series(read_metrics(run / file)).items():
            charts[_TITLES.get(name, name)][f"#{number}"] = points
    return _charts(charts)


def _free_page(runs: Sequence[Path], page: Path, kind: str) -> Path:
    for run in runs:
        if not (run / FILE).is_file():
            raise _no_run(run)
    if not is_ours_or_free(page, kind):
        raise UserError(f"{page} exists, and is not a {kind}.", "Name another file with --output_path.")
    return page


def compare(runs: Sequence[Path], page: Path | None = None) -> Path:
    page, settings = _free_page(runs, page or runs[0] / "comparison.html", "comparison"), list(map(_settings, runs))
    rows = [[name, *(str(each.get(name, "")) for each in settings)] for name in dict.fromkeys(chain(*settings))]
    names = told_apart(list(map(str, runs)))
    steps = [max((entry["step"] for entry in read_metrics(run / FILE)), default=0) for run in runs]
    write_page(
        page,
        "comparison",
        title="Runs compared",
        runs=[(f"#{place + 1}", names[place], f"{steps[place]:,}", _best(run)) for place, run in enumerate(runs)],
        training=_overlaid(runs, FILE),
        validation=_overlaid(runs, VALIDATION_FILE),
        differences=[list(map(without_folders, row)) for row in rows if len(set(row[1:])) > 1],
    )
    log.info("Wrote %s", page)
    return page


def report(run: Path, page: Path | None = None) -> Path:
    page = _free_page([run], page or run / "report.html", _KIND)
    entries, clips, config = read_metrics(run / FILE), read_metrics(run / SKIPPED_FILE), run / "config.yaml"
    previews, previews_left_out = _previews(run / "previews")
    write_page(
        page,
        _KIND,
        title=run.resolve().name,
        entries=entries,
        checkpoints=sorted(path.name for path in run.glob("checkpoints/step-*")),
        best=_best(run),
        training=_training(entries),
        speed=_speed(entries),
        validation=_validation(read_metrics(run / VALIDATION_FILE)),
        skipped_clips=[
            (clip["step"] or "left out", *(without_folders(str(clip.get(key))) for key in ("clip", "reason")))
            for clip in clips
        ],
        skipped_updates=[
            (e["step"], ", ".join(without_folders(str(clip)) for clip in e.get("clips", ())))
            for e in entries
            if "skipped" in e
        ],
        previews=previews,
        previews_left_out=previews_left_out,
        settings=without_folders(config.read_text("utf-8", "replace")) if config.is_file() else None,
        metrics_file=FILE,
        skipped_file=SKIPPED_FILE,
    )
    log.info("Wrote %s", page)
    return page
