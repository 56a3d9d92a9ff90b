"""The page, the JSON file and the printed table with which `evaluate` sets int8 and sparsity beside exact sampling."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mindone_opensora.base.files import write_json
from mindone_opensora.reports.evaluation import FORMAT_VERSION, KIND
from mindone_opensora.reports.pages import write_page

log = logging.getLogger(__name__)

_COLUMNS = ("Sampling", "Mean PSNR", "Lowest PSNR", "Motion")


class Likeness(NamedTuple):
    prompt: str
    file: str
    psnr: float | None  # against the exact video; None for that one
    motion: float


class Way(NamedTuple):
    name: str
    options: Mapping[str, Any]  # of `sample`
    videos: Sequence[Likeness]

    def cells(self) -> list[str]:
        values = [video.psnr for video in self.videos if video.psnr is not None]
        likeness = [f"{np.mean(values):.1f}", f"{min(values):.1f}"] if values else ["-", "-"]
        return [self.name, *likeness, f"{np.mean([video.motion for video in self.videos]):.2f}"]


def write_shortcuts(folder: Path, ways: Sequence[Way], facts: Mapping[str, Any]) -> None:
    results = [way._asdict() | {"videos": [video._asdict() for video in way.videos]} for way in ways]
    stored = {"format_version": FORMAT_VERSION, "objective": "shortcuts", **facts, "results": results}
    write_json(folder / "evaluation.json", stored)
    rows = [way.cells() for way in ways]
    shown = {"title": "Shortcuts in sampling", "columns": _COLUMNS, "rows": rows, "ways": ways, "facts": facts}
    write_page(folder / "index.html", KIND, template="shortcuts", **shown)
    for row in (_COLUMNS, *rows):
        print("{:<12}  {:>11}  {:>11}  {:>8}".format(*row))
    log.info("See the samples in %s", folder / "index.html")
