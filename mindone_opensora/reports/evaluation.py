"""The page, the JSON file and the printed table of `evaluate`."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import write_json
from mindone_opensora.reports.charts import chart, embedded
from mindone_opensora.reports.curves import Curve
from mindone_opensora.reports.pages import is_ours_or_free, write_page
from mindone_opensora.weights.places import for_display, told_apart

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
KIND = "evaluation"
INCOMPARABLE = (
    "These weights differ in their network, expert, encoders or noising, so losses compare only within a group."
)


class Result(NamedTuple):
    run: str
    step: int  # 0 for the starting weights
    is_marked_best: bool
    group: int  # of the results whose losses are of the same inputs
    loss_by_level: list[float]  # from data to noise
    samples: list[dict[str, Any]]  # of a run of two experts, they are the pair's
    expert: str | None = None  # whose side of the boundary the loss is of

    @property
    def loss(self) -> float:
        return float(np.mean(self.loss_by_level))

    @property
    def title(self) -> str:
        return f"{self.run}, " + (f"step {self.step}" if self.step else "starting weights")

    @property
    def whole_title(self) -> str:
        return f"{self.title}, {self.expert}-noise expert" if self.expert else self.title

    def mean(self, score: str) -> float:
        return float(np.mean([sample[score] for sample in self.samples]))


def claim_folder(folder: Path) -> None:
    if not is_ours_or_free(folder / "index.html", KIND):
        raise UserError(
            f"{folder / 'index.html'} exists, and is no evaluation.", "Name another folder in --output_path."
        )


def _rows(results: Sequence[Result]) -> list[dict[str, Any]]:
    """Return them from the lowest loss to the highest, within each group."""
    starts = {(result.run, result.expert): result.loss for result in results if not result.step}
    rows: list[dict[str, Any]] = []
    for number, result in sorted(
        enumerate(results, 1), key=lambda each: (each[1].group, math.isnan(each[1].loss), each[1].loss)
    ):
        rank = 1 + sum(row["group"] == result.group for row in rows)
        rows.append(
            {"rank": rank, "number": number, "title": result.whole_title, **result._asdict(), "loss": result.loss}
            | {
                "change": result.loss / start - 1 if (start := starts.get((result.run, result.expert))) else None,
                "motion": result.mean("motion"),
                "flicker": result.mean("flicker"),
            }
        )
    return rows


def write_evaluation(folder: Path, results: Sequence[Result], facts: dict[str, Any]) -> None:
    rows, has_groups = _rows(results), any(result.group for result in results)
    write_json(folder / "evaluation.json", {"format_version": FORMAT_VERSION, **facts, "results": rows})
    levels = (np.arange(len(results[0].loss_by_level)) + 0.5) / len(results[0].loss_by_level)
    in_order = sorted(rows, key=lambda row: row["number"])
    curves = {
        f"#{row['number']}": Curve(zip(levels, np.nan_to_num(row["loss_by_level"]), strict=True)) for row in in_order
    }
    picture = embedded(chart(curves, "held-out loss", "noise level, from data (0) to noise (1)"), "image/svg+xml")
    caveat = INCOMPARABLE if has_groups else ""
    names = told_apart([result.run for result in results])  # the page is passed on, so it names no folder
    named = [result._replace(run=name) for result, name in zip(results, names, strict=True)]
    ranked = [row | {"title": named[row["number"] - 1].whole_title} for row in rows]
    by_samples = {row["samples"][0]["file"]: row for row in reversed(in_order)}  # two experts make them together
    columns = [row | {"title": named[row["number"] - 1].title} for row in reversed(by_samples.values())]
    shown = {"rows": ranked, "columns": columns, "levels": levels, "chart": picture, "caveat": caveat}
    write_page(folder / "index.html", KIND, title="Evaluation", facts=for_display(facts), **shown)
    print(f"{'rank':>4}  {'loss':>9}  {'change':>7}  {'motion':>6}  {'flicker':>7}  weights")
    for row in rows:
        change = "" if row["change"] is None else f"{row['change']:+.1%}"
        scores = f"{row['loss']:9.4g}  {change:>7}  {row['motion']:6.2f}  {row['flicker']:7.2f}"
        print(f"{row['rank']:4d}  {scores}  {row['title']}" + (f" (group {row['group'] + 1})" if has_groups else ""))
    if caveat:
        log.warning("%s", caveat)
    log.info("See the samples in %s", folder / "index.html")
