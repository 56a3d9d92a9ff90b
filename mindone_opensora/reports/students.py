"""The page, the JSON file and the printed table with which `evaluate` sets students beside their teachers."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mindone_opensora.base.files import write_json
from mindone_opensora.reports.evaluation import FORMAT_VERSION, KIND
from mindone_opensora.reports.pages import write_page
from mindone_opensora.weights.places import told_apart

log = logging.getLogger(__name__)

SCORES = ("motion", "saturation", "variety")


class OfPrompt(NamedTuple):
    prompt: str
    files: Sequence[str]  # a video for each noise
    motion: float
    saturation: float
    variety: float


class Column(NamedTuple):
    run: str
    step: int  # 0 for a teacher
    teacher: int  # the place of its column
    passes: int  # of the network, for a video
    prompts: Sequence[OfPrompt]

    def mean(self, score: str) -> float:
        return float(np.mean([getattr(each, score) for each in self.prompts]))


def _title(run: str, step: int) -> str:
    return f"{run}, step {step}" if step else f"{run}, teacher"


def _row(column: Column, teacher: Column) -> dict[str, Any]:
    shares = {name: column.mean(name) / teacher.mean(name) if teacher.mean(name) else None for name in SCORES}
    return {
        "title": _title(column.run, column.step),
        **column._asdict(),
        **{name: column.mean(name) for name in SCORES},
        "share_of_teacher": shares if column.step else dict.fromkeys(SCORES),
        "prompts": [each._asdict() for each in column.prompts],
    }


def _cell(row: dict[str, Any], score: str) -> str:
    share = row["share_of_teacher"][score]
    return f"{row[score]:.2f}" + ("" if share is None else f" ({share:.0%})")


def write_comparison(folder: Path, columns: Sequence[Column], facts: dict[str, Any]) -> None:
    rows = [_row(column, columns[column.teacher]) for column in columns]
    stored = {"format_version": FORMAT_VERSION, "objective": "distillation", **facts, "results": rows}
    write_json(folder / "evaluation.json", stored)
    names = told_apart([column.run for column in columns])  # the page is passed on, so it names no folder
    shown = [
        row | {"title": _title(name, row["step"]), "cells": [_cell(row, score) for score in SCORES]}
        for row, name in zip(rows, names, strict=True)
    ]
    seen = facts["prompts_trained_on"]
    caveat = f"A student has learnt from {seen} of these prompts, so they flatter it." if seen else ""
    write_page(
        folder / "index.html",
        KIND,
        template="students",
        title="Student and teacher",
        rows=shown,
        facts=facts,
        caveat=caveat,
    )
    line = "{:>6}  {:>14}  {:>14}  {:>14}  {}".format
    print(line("passes", *SCORES, "weights"))
    for row in rows:
        print(line(row["passes"], *(_cell(row, score) for score in SCORES), row["title"]))
    if caveat:
        log.warning("%s", caveat)
    log.info("See the samples in %s", folder / "index.html")
