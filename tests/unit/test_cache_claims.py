"""Pruning a cache that several jobs share."""

import json
import shutil

import pytest

from mindone_opensora import UserError
from mindone_opensora.data.cache import Contents
from mindone_opensora.data.cache.entries import pack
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


def test_a_recorded_table_keeps_its_entries_when_its_file_is_gone_until_its_claim_is_deleted(jobs):
    first, second = jobs
    (second.folder / "table.csv").unlink()
    assert prune(first) == 0
    (claim,) = (path for path in first.folder.glob("cache/claims/*.json") if str(second.folder) in path.read_text())
    claim.unlink()
    size = sum(path.stat().st_size for path in first.shards())
    count, freed = first.cache.prune(*first.data)
    assert count == 6 and sum(path.stat().st_size for path in first.shards()) == size - freed
    first.check()


def into_format_1(jobs, with_claims):
    """Each entry in a file of its own, and each claim a list of their names."""
    folder, contents = jobs[0].cache.files.on_disk, [Contents(job.cache, *job.data) for job in jobs]
    stored = [
        {key: c.store.read(key) for key in (*c.keys.text_keys(), *(key for *_, key in c.keys.views()))}
        for c in contents
    ]
    for name in ("shards", "claims"):
        shutil.rmtree(folder / name)
    for job, entries in zip(jobs, stored, strict=True):
        for key, entry in entries.items():
            path = folder / key.kind / key.digest[:2] / f"{key.digest}.safetensors"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(pack(key, entry, may_round=False).data)
        if with_claims:
            heading = json.dumps({"version": 1, "table": job.options["csv_path"]})
            (folder / "claims").mkdir(exist_ok=True)
            (folder / f"claims/{job.folder.name}.txt").write_text("\n".join([heading, *(k.digest for k in entries)]))


def test_in_format_1_a_deleted_table_gives_up_its_entries_but_one_out_of_reach_does_not(jobs, tmp_path):
    first, second = jobs
    into_format_1(jobs, with_claims=True)
    second.folder.rename(tmp_path / "away")
    assert prune(first) == 0
    (tmp_path / "away").rename(second.folder)
    (second.folder / "table.csv").unlink()
    assert prune(first) == 6


def test_what_an_earlier_release_stored_stays_until_it_is_given_up(jobs, caplog):
    first, second = jobs
    into_format_1(jobs, with_claims=False)
    caplog.set_level("INFO")
    assert prune(first) == prune(first) == 0 and "unclaimed.txt" in caplog.text
    (first.folder / "cache/unclaimed.txt").unlink()
    assert prune(first) == 6
    with pytest.raises(UserError, match="missing"):
        second.check()


def test_a_job_goes_on_reading_while_another_prunes(jobs):
    first, second = jobs
    into_format_1(jobs, with_claims=False)
    running = Contents(second.cache, *second.data)
    views = [(clip, view) for clip, view, _ in running.keys.views()]
    before = [running.window(*each).values.tobytes() for each in views]
    prune(first)
    assert not list(first.folder.glob("cache/*/*/*.safetensors"))
    assert [running.window(*each).values.tobytes() for each in views] == before


@pytest.mark.parametrize("name", ["other.txt", "other.json"])
def test_a_damaged_claim_stops_the_pruning(jobs, name):
    first, second = jobs
    (first.folder / "cache/claims" / name).write_text("")
    with pytest.raises(UserError, match=rf"{name} is not a claim.*Nothing was deleted"):
        prune(first)
    second.check()
