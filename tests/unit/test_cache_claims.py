"""Pruning a cache that several jobs share."""

import shutil

import pytest

from mindone_opensora import UserError
from tests.unit.test_data_cache import Project


@pytest.fixture
def jobs(tmp_path):
    """Two tables with other captions and sizes, and one cache."""
    for name in "ab":
        (tmp_path / name).mkdir()
    first, second = Project(tmp_path / "a"), Project(tmp_path / "b")
    second.cache = first.cache
    second.options["image_size"] = (24, 24)
    second.edit_table("clip", "film")
    assert first.fill() == second.fill() == (3, 3)
    return first, second


def prune(project):
    return project.cache.prune(*project.data)[0]


def test_only_entries_that_no_table_uses_go(jobs):
    first, second = jobs
    assert prune(first) == 0
    first.edit_table("clip 1", "another caption")
    first.fill()
    assert prune(second) == 1
    first.check()
    second.check()


def test_one_table_keeps_its_entries_for_each_config(jobs):
    first, _ = jobs
    first.options["num_frames"] = 9
    first.fill()
    assert prune(first) == 0
    first.options["num_frames"] = 5
    first.check()


def test_a_job_that_only_reads_the_cache_is_spared_too(jobs, tmp_path):
    first, second = jobs
    shutil.copy(first.folder / "table.csv", first.folder / "copy.csv")
    second.options = first.options | {"csv_path": str(first.folder / "copy.csv")}
    second.check()
    first.edit_table("clip", "shot")
    first.fill()
    prune(first)
    second.check()


def test_a_deleted_table_gives_up_its_entries_but_one_that_is_out_of_reach_does_not(jobs, tmp_path):
    first, second = jobs
    second.folder.rename(tmp_path / "away")
    assert prune(first) == 0
    (tmp_path / "away").rename(second.folder)
    (second.folder / "table.csv").unlink()
    assert prune(first) == 6


def test_what_an_earlier_release_stored_stays_until_it_is_given_up(jobs, caplog):
    first, second = jobs
    shutil.rmtree(first.cache.folder / "claims")
    caplog.set_level("INFO")
    assert prune(first) == prune(first) == 0 and "unclaimed.txt" in caplog.text
    (first.cache.folder / "unclaimed.txt").unlink()
    assert prune(first) == 6
    with pytest.raises(UserError, match="missing"):
        second.check()


def test_a_damaged_claim_stops_the_pruning(jobs):
    first, second = jobs
    (first.cache.folder / "claims/other.txt").write_text("")
    with pytest.raises(UserError, match=r"other\.txt is not a claim.*Nothing was deleted"):
        prune(first)
    second.check()
