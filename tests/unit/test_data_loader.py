"""Loading planned batches: repeatable, bounded, and proof against bad clips and lost workers."""

import itertools
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from mindone_opensora import UserError
from mindone_opensora.config.data import DataConfig
from mindone_opensora.data.batching import Batcher, Cursor, MicroBatch
from mindone_opensora.data.dataset import Companion
from mindone_opensora.data.inspection import load_dataset
from mindone_opensora.data.loader import Loader
from mindone_opensora.data.workers import WorkerPool
from mindone_opensora.media.source import BadClip
from mindone_opensora.media.video import probe_clip
from tests.made_clips import FOOTAGE, frame_numbers, red_corners, write_table

TINY = {"32": {1: (1.0, 4), 5: (1.0, 2), 17: (1.0, 2)}}
SHAPE = (5, 48, 64)


def planned(dataset, config, count):
    updates = itertools.islice(Batcher(dataset, config, 0, 1).updates(Cursor()), count)
    return [update.micro_batches[0] for update in updates]


def declared(folder, lengths, **options):
    """A table that claims 20 frames for every clip, so that nothing is probed."""
    table = write_table(folder, lengths, "path,text,num_frames,height,width", ",20,48,64")
    options = {"image_size": SHAPE[1:], "num_frames": SHAPE[0], "batch_size": 2, "num_parallel_workers": 1} | options
    options.setdefault("max_lost_share", 1)
    config = DataConfig(csv_path=table, **options)
    return load_dataset(config, state_folder=folder / "state"), config


def test_an_epoch_of_the_footage(tmp_path, caplog):
    config = DataConfig(csv_path=str(FOOTAGE / "all.csv"), bucket_config=TINY, short_clips="repeat_last")
    dataset = load_dataset(config, state_folder=tmp_path)
    micros = planned(dataset, config, Batcher(dataset, config, 0, 1).updates_in_epoch(0))
    with Loader(dataset, config, 0) as loader:
        batches = list(loader.load(micros))
    assert [batch.micro for batch in batches] == micros
    assert sorted(name for batch in batches for name in batch.names) == sorted(dataset.names)
    for batch in batches:
        assert batch.pixels.shape == (len(batch.clips), *batch.micro.bucket, 3)
        assert batch.captions == [dataset.caption(clip) for clip in batch.micro.clips]
        assert all(red_corners(clip[-1]) == ["top left"] for clip in batch.pixels)
        assert ((batch.fps == 120) == (batch.micro.bucket[0] == 1)).all()
        assert (batch.moments, batch.text, batch.failures) == (None, None, [])
    assert [caplog.text.count(f"clips/{name}.mp4") for name in ("cut_off", "empty", "error_page", "missing")] == [1] * 4


@pytest.mark.parametrize(("views", "starts"), [(None, set(range(10))), (1, {5}), (2, {2, 7})])
def test_windows_of_a_fixed_bucket(tmp_path, views, starts):
    dataset, config = declared(tmp_path, [20], frame_stride=2, views_per_clip=views)
    with Loader(dataset, config, 0) as loader:
        batches = list(loader.load(MicroBatch(epoch, 0, SHAPE, (0, 0)) for epoch in range(30)))
    windows = np.array([frame_numbers(clip) for batch in batches for clip in batch.pixels])
    assert set(windows[:, 0]) == starts
    assert (windows - windows[:, :1] == [0, 2, 4, 6, 9]).all()
    assert (batches[0].fps.dtype, batches[0].fps.tolist()) == (np.float32, [12, 12])


@pytest.mark.parametrize("frames", [16, 17, 18])
def test_frames_out_match_the_bucket_whatever_the_clip_has(tmp_path, frames):
    config = DataConfig(
        csv_path=write_table(tmp_path, [frames]), image_size=(48, 64), num_frames=17, short_clips="repeat_last"
    )
    dataset = load_dataset(config, state_folder=tmp_path)
    with Loader(dataset, config, 0) as loader:
        (batch,) = loader.load(planned(dataset, config, 1))
    assert frame_numbers(batch.pixels[0]) == [min(number, frames - 1) for number in range(17)]


def test_bad_clips_are_replaced_repeatably_and_named_once(tmp_path, caplog):
    dataset, config = declared(tmp_path, [20, 20, 3, 8, 20, 20], num_parallel_workers=2)
    (tmp_path / "1.mp4").write_bytes(b"")
    micros = planned(dataset, config, 9)
    with Loader(dataset, config, 0) as loader:
        batches = list(loader.load(micros))
    assert dict(f for batch in batches for f in batch.failures) == {
        "1.mp4": "the file is empty",
        "2.mp4": "it has 3 frames, not the table's 20",
    }
    assert [caplog.text.count(f"Replacing {n}.mp4") for n in range(4)] == [0, 1, 1, 0]
    assert {clip for batch in batches for clip in batch.clips} == {0, 3, 4, 5}
    assert {batch.pixels.shape for batch in batches} == {(2, *SHAPE, 3)}
    with Loader(dataset, config.model_copy(update={"num_parallel_workers": 1, "prefetch_size": 1}), 0) as resumed:
        for again, first in zip(resumed.load(micros[:3:-1]), batches[:3:-1], strict=True):
            assert (again.clips, again.failures) == (first.clips, first.failures)
            assert np.array_equal(again.pixels, first.pixels)


def test_a_replacement_comes_from_the_same_bucket_while_there_is_one(tmp_path):
    write_table(tmp_path, [20] * 4)
    rows = ["gone.mp4,x,6,48,64", "1.mp4,x,6,48,64", "lost.png,x,1,48,64", "2.mp4,x,20,48,64", "3.mp4,x,20,48,64"]
    (tmp_path / "table.csv").write_text("\n".join(["path,text,num_frames,height,width", *rows]))
    config = DataConfig(csv_path=str(tmp_path / "table.csv"), bucket_config=TINY, max_lost_share=1)
    with Loader(load_dataset(config), config, 0) as loader:
        same, other = loader.load([MicroBatch(0, 0, (5, 24, 40), (0,)), MicroBatch(0, 1, (1, 24, 40), (2,))])
    assert same.names == ["1.mp4"]
    assert other.pixels.shape[1:4] == other.micro.bucket != (1, 24, 40)


@pytest.mark.parametrize(("limit", "bad", "message"), [(1, 2, "max_bad_clips is 1"), (10, 4, "No clip")])
def test_too_many_bad_clips_stop_the_run(tmp_path, limit, bad, message):
    dataset, config = declared(tmp_path, [20] * 4, max_bad_clips=limit)
    for index in range(bad):
        (tmp_path / f"{index}.mp4").unlink()
    with Loader(dataset, config, 0) as loader, pytest.raises(UserError, match=f"{message}.*does not exist"):
        list(loader.load(planned(dataset, config, 4)))


def test_prefetching_is_bounded_and_loading_can_start_again(tmp_path):
    dataset, config = declared(tmp_path, [20], prefetch_size=3)
    counter = itertools.count()
    with Loader(dataset, config, 0) as loader:
        first = next(loader.load(MicroBatch(0, index, SHAPE, (0,)) for index in counter))
        assert next(counter) == 4
        assert np.array_equal(next(loader.load([first.micro])).pixels, first.pixels)
        (worker,) = loader.pool.process_ids
    assert not is_running(worker)


@pytest.mark.parametrize(
    ("signal_number", "report"), [(signal.SIGKILL, "killed by SIGKILL"), (signal.SIGSTOP, "no progress for 1 s")]
)
def test_a_lost_worker_is_reported_and_the_batch_is_unchanged(tmp_path, caplog, signal_number, report):
    dataset, config = declared(tmp_path, [20], decode_timeout=1)
    micro = MicroBatch(0, 0, SHAPE, (0,))
    with Loader(dataset, config, 0) as loader:
        (before,) = loader.load([micro])
        (worker,) = loader.pool.process_ids
        os.kill(worker, signal_number)
        (after,) = loader.load([micro])
        assert not is_running(worker)
    assert any(report in line and "0.mp4" in line for line in caplog.messages)
    assert np.array_equal(after.pixels, before.pixels)


def test_a_clip_that_always_hangs_or_crashes_becomes_a_bad_clip():
    with WorkerPool(2, timeout=0.5) as pool:
        hung = pool.submit("hung.mp4", time.sleep, 3600)
        crashed = pool.submit("crash.mp4", signal.raise_signal, signal.SIGKILL)
        assert isinstance(hung.result(), BadClip)
        assert "decode_timeout" in hung.result().reason
        assert "SIGKILL" in crashed.result().reason
        assert pool.submit("fine", abs, -3).result() == 3
        with pytest.raises(RuntimeError, match="TypeError"):
            pool.submit("a bug is no bad clip", abs, "x").result()


def test_decord_gives_the_same_frames_or_a_reason(tmp_path):
    if subprocess.run([sys.executable, "-c", "import decord"], capture_output=True).returncode:
        pytest.skip("decord is not installed")
    dataset, config = declared(tmp_path, [20], video_backend="decord", views_per_clip=1)
    with Loader(dataset, config, 0) as loader:
        (batch,) = loader.load([MicroBatch(0, 0, SHAPE, (0,))])
        rotated = loader.pool.submit("phone", probe_clip, FOOTAGE / "clips/phone.mp4", True, "decord").result()
    assert frame_numbers(batch.pixels[0]) == [7, 8, 9, 10, 11]
    assert "video_backend" in rotated.reason


def is_running(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


JOB = """
import os, signal, sys, time
from mindone_opensora import read_clip
from mindone_opensora.data.workers import WorkerPool
from mindone_opensora.media.video import open_clip, probe_clip
from dataclasses import replace
from pathlib import Path

print("main script runs", flush=True)
clip = Path(sys.argv[1])
reader = open_clip(clip).frames([0, 1])
next(reader)  # a decoder with threads is open before the workers start
pool = WorkerPool(1, timeout=3600)
worker = pool.submit("", os.getpid).result()
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, lambda *_: None)
    os.killpg(0, number)
    os.kill(worker, number)
assert pool.submit("", probe_clip, clip).result().num_frames == 60
assert pool.submit("", os.getpid).result() == worker
assert "mindspore" not in pool.submit("", eval, "list(__import__('sys').modules)").result()
pool.submit("", exec, f"open({sys.argv[2]!r}, 'w').close(); __import__('time').sleep(3600)")
while not os.path.exists(sys.argv[2]):
    time.sleep(0.01)
print(worker, flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux signals a child when its parent dies")
def test_workers_outlive_the_jobs_signals_but_not_the_job(tmp_path):
    (tmp_path / "numpy.py").write_text("raise SystemExit('a file in the working folder was imported')")
    script = tmp_path / "scripts/job.py"
    script.parent.mkdir()
    script.write_text(JOB)
    command = [sys.executable, script, FOOTAGE / "clips/plain.mp4", tmp_path / "busy"]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    # The worker shares the job's stderr, so this returns only once the worker has gone as well.
    job = subprocess.run(
        command, capture_output=True, text=True, cwd=tmp_path, env=environment, start_new_session=True, timeout=300
    )
    assert (job.returncode, job.stderr) == (-signal.SIGKILL, "")
    assert job.stdout.count("main script runs") == 1


def test_start_images_are_decoded_with_the_batch_and_a_bad_one_is_replaced(tmp_path):
    dataset, config = declared(tmp_path, [20] * 3, transform_name="stretch")
    files = replace(dataset, names=["2.mp4", "gone.png", "1.mp4"])
    images = Companion(files, lambda view: view._replace(shape=(1, *SHAPE[1:])), is_cached=False)
    with Loader(replace(dataset, companions={"start_image": images}), config, 0) as loader:
        (batch,) = loader.load([MicroBatch(0, 0, SHAPE, (0, 1))])
    assert batch.names == ["0.mp4", "2.mp4"] and [name for name, _ in batch.failures] == ["1.mp4"]
    assert frame_numbers(batch.conditions["start_image"][:, 0]) == [2, 1]


def test_a_batch_can_be_loaded_as_if_a_clip_had_failed(tmp_path):
    dataset, config = declared(tmp_path, [20] * 6)
    micro = MicroBatch(0, 0, SHAPE, (0, 1))
    with Loader(dataset, config, 0) as loader:
        imitated = loader.load_without(micro, {"1.mp4": "it timed out elsewhere"})
        (tmp_path / "1.mp4").unlink()
        (real,) = loader.load([micro])
    assert "1.mp4" not in real.names and imitated.names == real.names and np.array_equal(imitated.pixels, real.pixels)
