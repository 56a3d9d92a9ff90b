"""A folder in format 1 goes on whole. Release 081169c wrote this one with a mock model, between two rounds of edits."""

# ruff: noqa: F811

import shutil
from pathlib import Path

import pytest

from mindone_opensora.base.files import value_digest
from tests.unit.test_prepare import rows
from tests.unit.test_prepare_edits import all_cores, decoded, model, out, texts  # noqa: F401

STORED = Path(__file__).parents[1] / "inputs/prepared-in-format-1"


@pytest.mark.parametrize("name", ["in", "renamed"])
def test_its_edits_split_and_captions_are_kept(script, out, model, name):
    shutil.copytree(STORED, out, ignore=shutil.ignore_patterns("replies"), dirs_exist_ok=True)
    for replies in (STORED / "replies").iterdir():  # whose folders were named by the files' times
        status = (out.parent / "in" / replies.name).stat()
        key = value_digest([1, replies.name, status.st_size, status.st_mtime_ns, 10])[:24]
        shutil.copytree(replies, out / "analysis" / key)
    folder = out.with_name("in").rename(out.with_name(name))
    script("prepare", "", folder, "--output_path", out)
    assert texts(out / "train.csv") == ["Mine", "", "", "Added"]  # an error value and JSON were no captions
    script("prepare", f"{model.flags} --val_fraction 0.1", folder, "--output_path", out)
    assert len(model.requests) == 1
    assert [list(row.values()) for row in rows(out / "train.csv") + rows(out / "val.csv")] == [
        [f"../{name}/a.mp4", "0.0000", "1.2000", "Mine", "[0, 64, 0, 72]", "edited", "good"],
        [f"../{name}/a.mp4", "1.2000", "3.0400", "'- A taxi.", "", "model:vlm", ""],
        [f"../{name}/a.mp4", "3.0400", "5.4800", "A street.", "", "model:vlm", ""],
        [f"../{name}/a.mp4", "0.0000", "0.5", "Added", "", "model:vlm", ""],
        [f"../{name}/b.mp4", "0.0000", "2.0000", "A wall.", "", "model:vlm", ""],
    ]
    assert len(rows(out / "val.csv")) == 1 and [row["reason"] for row in rows(out / "dropped.csv")] == ["deleted"]
