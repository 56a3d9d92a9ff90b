"""`report`: one page about a run, which needs no other file. It only reads, so the run may still be going."""

import logging
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from mindone_opensora.base.errors import UserError
from mindone_opensora.config.yaml_file import read_yaml
from mindone_opensora.reports.charts import Series, chart, embedded, rank_chart
from mindone_opensora.reports.curves import Curve
from mindone_opensora.reports.pages import is_ours_or_free, write_page
from mindone_opensora.reports.stragglers import Delays
from mindone_opensora.reports.summary import Bucket, Rows, Summary
from mindone_opensora.training.best import read_best
from mindone_opensora.training.metrics import FILE, SKIPPED_FILE, VALIDATION_FILE, each_entry
from mindone_opensora.weights.places import told_apart, without_folders

log = logging.getLogger(__name__)

_KIND = "report"
PREVIEW_BYTES = 30 << 20
_MEDIA_TYPES = {".mp4": "video/mp4", ".png": "image/png"}
_TITLES = {"loss": "Loss", "grad_norm": "Gradient norm, before clipping", "lr": "Learning rate"}
_TIMES = {"step_s": "whole update", "data_wait_s": "waiting for data", "slowest_delay_s": "slowest rank's delay"}
_RATES = {
    "tokens_per_s": "Tokens a second",
    "utilisation": "Utilisation, as a share of the cards' peak rate",
    "peak_gib": "Peak memory of any rank, GiB",
}


def _charts(charts: Mapping[str, Series], unit: str = "") -> dict[str, str]:
    return {title: embedded(chart(series, unit), "image/svg+xml") for title, series in charts.items()}


def _training(curves: Series) -> dict[str, str]:
    names = [*(name for name in _TITLES if name in curves), *(name for name in curves if name not in _TITLES)]
    return _charts({_TITLES.get(name, name): {"": curves[name]} for name in names})


def _waiting_share(buckets: Collection[Bucket]) -> str:
    return f"{sum(bucket.waited for bucket in buckets) / sum(bucket.total for bucket in buckets):.1%}"


def _speed(summary: Summary) -> dict[str, Any] | None:
    if not summary.buckets:
        return None
    rows = [
        (name, f"{own.seconds.count:,}", f"{own.seconds.value:.4g}", f"{own.rate.value:.4g}", _waiting_share([own]))
        for name, own in sorted(summary.buckets.items(), key=lambda item: -item[1].total)
    ]
    curves = summary.speed
    times = {title: curves[name] for name, title in _TIMES.items() if name in curves}
    rates = {title: {"": curves[name]} for name, title in _RATES.items() if name in curves}
    charts = _charts({"Time of an update": times}, "seconds") | _charts(rates)
    return {"waiting": _waiting_share(summary.buckets.values()), "rows": rows, "charts": charts}


def _ranks(delays: Delays) -> dict[str, Any] | None:
    if not delays.whole.updates:
        return None
    recent = delays.recent()
    now = recent.stragglers()
    earlier = [each for each in delays.whole.stragglers() if each.rank not in {other.rank for other in now}]
    drawn = rank_chart(*delays.grid(), [each.rank for each in (*now, *earlier)][:1])
    return {
        "stragglers": [(each, "holds", f"the last {recent.updates:,}") for each in now]
        + [(each, "held", f"all {delays.whole.updates:,}") for each in earlier],
        "rows": [(each.rank, f"{each.slowest_in:.1%}", f"{each.cost:.1%}") for each in delays.whole.ranking()[:8]],
        "charts": {"Delay that each rank caused": embedded(drawn, "image/svg+xml")},
    }


def _validation(curves: Series) -> dict[str, Any]:
    charts: dict[str, dict[str, Curve]] = defaultdict(dict)
    for name, curve in curves.items():
        charts[name.replace("val_ema_", "val_")]["EMA" if name.startswith("val_ema_") else "plain"] = curve
    latest = [(name, f"{curve.last[1]:.5g}", int(curve.last[0])) for name, curve in curves.items()]
    return {"rows": latest, "charts": _charts(charts)}


def _skipped_clips(path: Path) -> Rows:
    rows = Rows()
    for clip in each_entry(path):
        rows.add((clip["step"] or "left out", *(without_folders(str(clip.get(key))) for key in ("clip", "reason"))))
    return rows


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


def _overlaid(summaries: Sequence[Summary]) -> dict[str, str]:
    """Legends hold numbers, since a run's name may have characters that the charts' font lacks."""
    charts: dict[str, dict[str, Curve]] = defaultdict(dict)
    for number, summary in enumerate(summaries, 1):
        for name, curve in summary.curves.items():
            charts[_TITLES.get(name, name)][f"#{number}"] = curve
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
    summaries = [Summary(run / FILE) for run in runs]
    steps = [summary.last_step or 0 for summary in summaries]
    write_page(
        page,
        "comparison",
        title="Runs compared",
        runs=[(f"#{place + 1}", names[place], f"{steps[place]:,}", _best(run)) for place, run in enumerate(runs)],
        training=_overlaid(summaries),
        validation=_overlaid([Summary(run / VALIDATION_FILE) for run in runs]),
        differences=[list(map(without_folders, row)) for row in rows if len(set(row[1:])) > 1],
    )
    log.info("Wrote %s", page)
    return page


def report(run: Path, page: Path | None = None) -> Path:
    page = _free_page([run], page or run / "report.html", _KIND)
    summary, config = Summary(run / FILE), run / "config.yaml"
    previews, previews_left_out = _previews(run / "previews")
    write_page(
        page,
        _KIND,
        title=run.resolve().name,
        summary=summary,
        checkpoints=sorted(path.name for path in run.glob("checkpoints/step-*")),
        best=_best(run),
        training=_training(summary.curves),
        speed=_speed(summary),
        ranks=_ranks(summary.delays),
        validation=_validation(Summary(run / VALIDATION_FILE).curves),
        skipped_clips=_skipped_clips(run / SKIPPED_FILE),
        previews=previews,
        previews_left_out=previews_left_out,
        settings=without_folders(config.read_text("utf-8", "replace")) if config.is_file() else None,
        metrics_file=FILE,
        skipped_file=SKIPPED_FILE,
    )
    log.info("Wrote %s", page)
    return page
