"""`report`: one page about a run, which needs no other file. It only reads, so the run may still be going."""

import logging
import math
import statistics
from base64 import b64encode
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mindone_opensora.base.errors import UserError
from mindone_opensora.reports.charts import Series, chart
from mindone_opensora.reports.pages import escaped, is_ours_or_free, media, write_page
from mindone_opensora.training.metrics import FILE, SKIPPED_FILE, VALIDATION_FILE, read_metrics

log = logging.getLogger(__name__)

Entries = Sequence[dict[str, Any]]
_KIND = "report"
_MOST_ROWS = 200
PREVIEW_BYTES = 30 << 20
_MEDIA_TYPES = {".mp4": "video/mp4", ".png": "image/png"}
_BOOKKEEPING = {"step", "epoch", "samples", "samples_per_s", "step_s", "data_wait_s"}
_TITLES = {"loss": "Loss", "grad_norm": "Gradient norm, before clipping", "lr": "Learning rate"}


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def _series(entries: Entries) -> dict[str, np.ndarray]:
    points = defaultdict(list)
    for entry in entries:
        for name, value in entry.items():
            if name not in _BOOKKEEPING and _is_number(value):
                points[name].append((entry["step"], value))
    return {name: np.array(pairs, float) for name, pairs in points.items()}


def _embedded(content: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{b64encode(content).decode()}"


def _charts(charts: dict[str, Series], unit: str = "") -> str:
    figures = (
        f'<figure><figcaption>{escaped(title)}</figcaption><img alt="{escaped(title)}, by step" '
        f'src="{_embedded(chart(series, unit), "image/svg+xml")}"></figure>'
        for title, series in charts.items()
    )
    return f'<div class="grid charts">{"".join(figures)}</div>'


def _table(columns: Sequence[str], rows: Sequence[Iterable[object]], rest_is_in: str = FILE) -> str:
    def row(cells: Iterable[object], tag: str = "td") -> str:
        return f"<tr>{''.join(f'<{tag}>{escaped(cell)}</{tag}>' for cell in cells)}</tr>\n"

    rest = f"<p>{len(rows) - _MOST_ROWS:,} more are in {rest_is_in}.</p>" if len(rows) > _MOST_ROWS else ""
    return f"<table>{row(columns, 'th')}{''.join(map(row, rows[:_MOST_ROWS]))}</table>{rest}"


def _training(entries: Entries) -> str:
    series = _series(entries)
    names = [*(name for name in _TITLES if name in series), *(name for name in series if name not in _TITLES)]
    return _charts({_TITLES.get(name, name): {"": series[name]} for name in names})


def _waiting_share(entries: Entries) -> str:
    return f"{sum(entry['data_wait_s'] for entry in entries) / sum(entry['step_s'] for entry in entries):.1%}"


def _speed(entries: Entries) -> str:
    keys = ("step_s", "data_wait_s", "samples_per_s")
    timed = [e for e in entries if all(_is_number(e.get(key)) for key in keys) and e["step_s"] > 0 and e["step"] > 1]
    if not timed:
        return "<p>No update after the first has been logged.</p>"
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
    return (
        f"<p>Rank 0 waited for data during {_waiting_share(timed)} of the logged updates' time. Buckets are rank 0's, "
        "as frames x height x width. The first update, which compiles, is left out.</p>"
        + _table(("Bucket", "Logged updates", "Median seconds", "Median samples/s", "Waiting for data"), rows)
        + _charts({"Time of an update": times}, "seconds")
    )


def _validation(entries: Entries) -> str:
    series = _series(entries)
    if not series:
        return "<p>None so far. <code>val_csv_path</code> names the held-out clips.</p>"
    charts: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
    for name, points in series.items():
        charts[name.replace("val_ema_", "val_")]["EMA" if name.startswith("val_ema_") else "plain"] = points
    latest = [(name, f"{points[-1, 1]:.5g}", int(points[-1, 0])) for name, points in series.items()]
    return _table(("Measure", "Latest", "Step"), latest) + _charts(dict(charts))


def _skipped(clips: Entries, entries: Entries) -> str:
    rows = [(entry["step"] or "left out", entry.get("clip"), entry.get("reason")) for entry in clips]
    updates = [(entry["step"], ", ".join(map(str, entry.get("clips", ())))) for entry in entries if "skipped" in entry]
    text = _table(("Step", "Clip", "Reason"), rows, SKIPPED_FILE) if rows else "<p>Every clip could be read.</p>"
    if updates:
        text += "<p>These updates were skipped, as their gradient was not finite.</p>"
        text += _table(("Step", "Clips"), updates)
    return text


def _preview(path: Path, step_folder: Path) -> str:
    prompt = path.with_suffix(".txt")
    caption = prompt.read_text("utf-8", "replace") if prompt.is_file() else path.name
    if path.parent != step_folder:
        caption = f"{path.parent.name.upper()}: {caption}"
    shown = media(_embedded(path.read_bytes(), _MEDIA_TYPES[path.suffix]), path.suffix)
    return f"<figure>{shown}<figcaption>{escaped(caption)}</figcaption></figure>"


def _previews(folder: Path) -> str:
    """The newest first, for as long as they fit the page."""
    parts, room, left_out = [], PREVIEW_BYTES, 0
    for step_folder in sorted(folder.glob("step-*"), reverse=True):
        figures = []
        for path in sorted(step_folder.rglob("[!.]*")):
            if path.suffix in _MEDIA_TYPES and path.is_file():
                room -= path.stat().st_size
                left_out += room < 0
                figures += [_preview(path, step_folder)] if room >= 0 else []
        if figures:
            step = escaped(step_folder.name.removeprefix("step-").lstrip("0"))
            parts.append(f'<h3>Step {step}</h3><div class="grid">{"".join(figures)}</div>')
    if left_out:
        parts.append(f"<p>{left_out:,} more are in previews/, and would make this page too large.</p>")
    return "".join(parts) or "<p>None so far.</p>"


def _no_run(run: Path) -> UserError:
    inner = sorted(path.parent for path in run.glob(f"*/{FILE}"))
    remedy = f"Did you mean {inner[-1]}?" if inner else "Name the output_path of a training run."
    return UserError(f"{run} holds no {FILE}.", remedy)


def report(run: Path, page: Path | None = None) -> Path:
    if not (run / FILE).is_file():
        raise _no_run(run)
    page = page or run / "report.html"
    if not is_ours_or_free(page, _KIND):
        raise UserError(f"{page} exists, and is not a report.", "Name another file with --output_path.")
    entries, name, config = read_metrics(run / FILE), run.resolve().name, run / "config.yaml"
    saved = ", ".join(path.name for path in sorted(run.glob("checkpoints/step-*"))) or "none"
    extent = f"Logged up to step {entries[-1]['step']:,}." if entries else "No update has been logged."
    if any(entry.get("device") == "virtual card" for entry in entries):
        extent += " Updates ran on the virtual card, so their times are not those of any hardware."
    sections = {
        "Training": _training(entries),
        "Speed": _speed(entries),
        "Validation": _validation(read_metrics(run / VALIDATION_FILE)),
        "Skipped clips": _skipped(read_metrics(run / SKIPPED_FILE), entries),
        "Previews": _previews(run / "previews"),
    }
    if config.is_file():
        settings = escaped(config.read_text("utf-8", "replace"))
        sections["Settings"] = f"<details><summary>config.yaml</summary><pre>{settings}</pre></details>"
    body = "".join(f"<h2>{title}</h2>\n{content}\n" for title, content in sections.items())
    write_page(page, _KIND, name, f"<h1>{escaped(name)}</h1>\n<p>{extent} Checkpoints: {escaped(saved)}.</p>\n{body}")
    log.info("Wrote %s", page)
    return page
