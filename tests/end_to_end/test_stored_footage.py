"""A folder, tar shards and object storage give the same run, whatever the storage server goes through."""

import itertools
import json
import os
import subprocess
import sys
import threading

import pytest
from safetensors.numpy import load_file

from mindone_opensora.base import remote
from mindone_opensora.training.metrics import read_metrics
from mindone_opensora.weights.run import checkpoint_step, list_checkpoints
from tests.made_shards import pack
from tests.object_storage import KEY, SECRET
from tests.unit.test_datasets import fill_folder

pytestmark = [pytest.mark.slow, pytest.mark.long]
STEPS, SHARDS = 16, 3
SETTINGS = "-c opensora-v1-2/tiny --depth 1 --image_size 32 32 --num_frames 5 --prefetch_size 1 --resume auto"


def start(csv_path, output, steps=STEPS, **environment):
    command = [sys.executable, "-m", "mindone_opensora", "train", *SETTINGS.split(), "--max_bad_clips", "0"]
    command += ["--csv_path", str(csv_path), "--output_path", str(output), "--train_steps", str(steps)]
    with output.with_suffix(".log").open("a") as log:
        return subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | environment)


def finish(process, output, status=0):
    found, said = process.wait(), output.with_suffix(".log").read_text()
    assert found == status, said
    return said


def results(output):
    losses = [(entry["step"], entry["loss"], entry["grad_norm"]) for entry in read_metrics(output / "metrics.jsonl")]
    last = list_checkpoints(output)[-1]
    files = {str(path.relative_to(last)): load_file(path) for path in last.rglob("*.safetensors")}
    return losses, {(file, name): values.tobytes() for file, own in files.items() for name, values in own.items()}


@pytest.fixture(scope="module")
def footage(tmp_path_factory):
    """The folder, the shards' pattern, and the results of the folder's run."""
    folder = tmp_path_factory.mktemp("footage")
    fill_folder(folder / "clips", lengths := [9, 11, 30, 7, 14, 21], "clip {}")
    for number, length in enumerate(lengths):
        (folder / f"clips/{number}.json").write_text(json.dumps({"num_frames": length, "height": 48, "width": 64}))
    pattern = pack(folder / "clips", folder / "shards", len(lengths) // SHARDS)
    finish(start(folder / "clips", folder / "run"), folder / "run")
    losses, tensors = expected = results(folder / "run")
    assert len({loss for _, loss, _ in losses}) == STEPS and tensors
    return folder, pattern, expected


def test_shards_give_the_folders_run_also_when_it_is_resumed(footage, tmp_path):
    folder, pattern, expected = footage
    for steps in (7, STEPS):
        finish(start(folder / "shards" / pattern, tmp_path / "run", steps), tmp_path / "run")
    assert results(tmp_path / "run") == expected


def stop_the_server_at(clip, process, proxy, storage, faults):
    """A decoder asks once for the status of each clip's shard, and so does the table for every shard."""
    asked, is_due, is_stopped = itertools.count(-SHARDS), threading.Event(), threading.Event()

    def fault(method, path):
        if own := next(faults):
            return own
        if method == "HEAD" and next(asked) == clip:
            is_due.set()
            is_stopped.wait()

    proxy.fault = fault
    while not is_due.wait(0.1):
        assert process.poll() is None
    storage.stop()
    is_stopped.set()


def test_a_bucket_gives_the_folders_run_through_an_outage_faults_and_a_restart(footage, storage, proxy, tmp_path):
    folder, pattern, expected = footage
    address, output = f"{storage.put(folder / 'shards')}/{pattern}", tmp_path / "run"

    process = start(address, output, **{remote.TIMEOUT: "8"})
    stop_the_server_at(5, process, proxy, storage, itertools.repeat(None))
    said = finish(process, output, status=2)
    assert "Waiting for the storage" in said and f"The storage at {proxy.endpoint} has not served" in said
    stopped_at = checkpoint_step(list_checkpoints(output)[-1])
    assert 0 < stopped_at <= 5

    storage.start()
    remote.list_files(address.rpartition("/")[0])
    process = start(address, output, OPENSORA_LOCAL_CACHE=str(tmp_path / "another host"))
    stop_the_server_at(3, process, proxy, storage, itertools.cycle([503, None, "drop", None, 500, None, 0.3]))
    storage.start()
    assert "Replacing" not in finish(process, output)

    losses, tensors = results(output)
    assert (losses, tensors) == expected
    print(f"{len(losses)} losses and {len(tensors)} tensors are equal; the outage ended the run at step {stopped_at}.")
    for file in (file for file in tmp_path.rglob("*") if file.is_file()):
        assert KEY.encode() not in file.read_bytes() and SECRET.encode() not in file.read_bytes(), file
