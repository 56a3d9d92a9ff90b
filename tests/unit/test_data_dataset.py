"""Probing, remembering and `scan`."""

import json
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest

from mindone_opensora import UserError
from mindone_opensora.commands.scan import scan
from mindone_opensora.config.data import DataConfig
from mindone_opensora.data.inspection import load_dataset
from mindone_opensora.data.workers import WorkerPool
from mindone_opensora.families.opensora.options import OpenSoraConfig
from tests.made_clips import FOOTAGE, numbered_frames, write_table, write_video


@pytest.fixture(autouse=True)
def user_cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("user_cache")
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder))
    return folder


@pytest.fixture
def probed(monkeypatch):
    names, submit = [], WorkerPool.submit
    monkeypatch.setattr(WorkerPool, "submit", lambda pool, name, *call: names.append(name) or submit(pool, name, *call))
    return names


def test_missing_sizes_are_probed_once_and_again_only_for_a_changed_file(tmp_path, probed, user_cache):
    config = DataConfig(csv_path=write_table(tmp_path, [6, 7], "path,text,num_frames", ",99"), num_parallel_workers=1)
    before = set(tmp_path.iterdir())
    with ProcessPoolExecutor(3, get_context("spawn")) as ranks:
        datasets = list(ranks.map(load_dataset, [config] * 3))
    assert [dataset.sizes.tolist() for dataset in datasets] == [[[6, 48, 64], [7, 48, 64]]] * 3
    (journal,) = user_cache.rglob("*.jsonl")  # each probe adds a line
    assert re.findall(r"\d\.mp4", journal.read_text()) == ["0.mp4", "1.mp4"]
    assert set(tmp_path.iterdir()) == before

    journal.write_bytes(journal.read_bytes() + b'\n["a line cut sho')
    write_video(tmp_path / "1.mp4", numbered_frames(9))
    assert load_dataset(config).sizes[:, 0].tolist() == [6, 9]
    assert load_dataset(config).digest != datasets[0].digest
    assert probed == ["1.mp4"]


def test_a_state_folder_that_cannot_be_written_only_warns(tmp_path, caplog):
    table = write_table(tmp_path, [6])
    assert len(load_dataset(DataConfig(csv_path=table), state_folder=tmp_path / "0.mp4/state")) == 1
    assert "next run repeats" in caplog.text


def test_complete_rows_are_believed_unless_filter_data_is_set(tmp_path, probed):
    table = write_table(tmp_path, [6, 7], "path,text,num_frames,height,width", ",50,64,48")
    (tmp_path / "1.mp4").unlink()
    assert (load_dataset(DataConfig(csv_path=table)).sizes.tolist(), probed) == ([[50, 64, 48]] * 2, [])
    assert load_dataset(DataConfig(csv_path=table, filter_data=True)).sizes.tolist() == [[6, 48, 64]]


def test_the_digest_follows_the_rows_but_not_their_folder(tmp_path):
    def digest(folder, rows):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / "t.csv").write_text(f"path,text,num_frames,height,width\n{rows}")
        return load_dataset(DataConfig(csv_path=str(tmp_path / folder / "t.csv"))).digest

    assert digest("here", "a,bc,1,2,3") == digest("there", "a,bc,1,2,3")
    variants = ["a,bc,1,2,3", "ab,c,1,2,3", "a,bd,1,2,3", "a,bc,1,3,2", "a,bc,1,2,3\na,bc,1,2,3"]
    assert len({digest("here", rows) for rows in variants}) == len(variants)


def test_a_wrong_root_is_one_message(tmp_path, caplog):
    shutil.copy(FOOTAGE / "all.csv", tmp_path)
    with pytest.raises(UserError, match=r"None of the 18 clips.*does not exist.*video_folder"):
        load_dataset(DataConfig(csv_path=str(tmp_path / "all.csv")))
    assert not caplog.messages


def test_captions_are_needed_only_when_asked_for(tmp_path):
    (tmp_path / "t.csv").write_text("path,text,num_frames,height,width\na,,1,2,3\nb,x,1,2,3\n,x,1,2,3")
    config = DataConfig(csv_path=str(tmp_path / "t.csv"))
    assert load_dataset(config).rejected == [("a", "it has no caption"), ("", "the row has no path")]
    assert load_dataset(config, need_captions=False).names == ["a", "b"]


def test_scan_of_the_footage(capsys):
    config = DataConfig(csv_path=str(FOOTAGE / "all.csv"), bucket_config={"48": {17: (1.0, 4)}}, short_clips="drop")
    scan(OpenSoraConfig(data=config, run={"seed": 0}), with_buckets=False, as_json=True)
    report = json.loads(capsys.readouterr().out)
    expected = json.loads((FOOTAGE / "expected.json").read_text(encoding="utf-8"))
    assert list(report) == ["clips"]
    assert [clip["path"] for clip in report["clips"]] == list(expected)
    for number, clip in enumerate(report["clips"]):
        assert list(clip) == ["path", "usable", "num_frames", "height", "width", "caption", "reason"]
        assert all(clip[key] == expected[clip["path"]].get(key) for key in list(clip)[1:5])
        assert clip["caption"] == f"a red corner on grey, clip {number}"
        assert (clip["reason"] is None) == clip["usable"]

    scan(OpenSoraConfig(data=config, run={"seed": 0}), with_buckets=True, as_json=False)
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {"14 of 18 clips are usable.", "48 17 40 56 4 10 3", "48 17 56 40 4 1 1"} <= set(lines)
    assert any(line.startswith("Dropped 3: shorter") for line in lines)


def test_scan_reports_wrong_sizes_and_an_empty_plan_and_prints_no_escapes(tmp_path, capsys):
    write_table(tmp_path, [6])
    (tmp_path / "t.csv").write_text("path,text,num_frames\n0.mp4,x,50\n\x1b[2J.mp4,x,1")
    data = DataConfig(csv_path=str(tmp_path / "t.csv"), image_size=(8, 8), short_clips="drop")
    scan(
        OpenSoraConfig(data=data, run={"seed": 0}),
        with_buckets=True,
        as_json=False,
    )
    output = capsys.readouterr().out
    assert "0.mp4 is 6x48x64" in output
    assert "nothing to train on" in output
    assert "\\x1b[2J.mp4: the file does not exist" in output


def test_scan_under_an_ascii_locale(tmp_path):
    shutil.copy(FOOTAGE / "clips/short.mp4", tmp_path / "海边.mp4")
    (tmp_path / "t.csv").write_text("path,text\n海边.mp4,x\n日落.mp4,x\n", encoding="utf-8")
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-m", "mindone_opensora", "scan", tmp_path / "t.csv"]
    assert b"1 of 2 clips are usable" in subprocess.check_output(command, env=environment)


def test_scan_succeeds_when_no_clip_is_usable(tmp_path, capsys):
    (tmp_path / "t.csv").write_text("path,text\n")
    scan(
        OpenSoraConfig(data=DataConfig(csv_path=str(tmp_path / "t.csv"), image_size=(8, 8)), run={"seed": 0}),
        with_buckets=True,
        as_json=True,
    )
    assert json.loads(capsys.readouterr().out)["clips"] == []
