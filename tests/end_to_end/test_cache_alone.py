"""A cluster that has a cache and the transformer, and neither the footage nor the encoders."""

import itertools
import shutil
from pathlib import Path

import numpy as np
import pytest

from mindone_opensora.base import remote
from mindone_opensora.data.cache import Cache, store
from mindone_opensora.data.cache.entries import CacheKey, Entry
from mindone_opensora.data.cache.files import CacheFiles
from mindone_opensora.training.loop import Trainer
from tests.distributed.jobs import STEPS, assert_identical
from tests.made_clips import write_table
from tests.object_storage import KEY, SECRET
from tests.unit.test_data_cache import Project

pytestmark = pytest.mark.slow

JOB = "-c wan/2.1-t2v-1.3b-lora --image_size 16 16 --num_frames 5 --device_target CPU --num_parallel_workers 1"
TRAINING = f"{JOB} --train_steps {STEPS} --warmup_steps 0 --prefetch_size 1"


def test_the_run_is_the_same_from_a_copy_and_from_a_storage_server_that_restarts(
    script, storage, proxy, tmp_path, monkeypatch
):
    first, second, address = tmp_path / "first", tmp_path / "second", storage.new_folder()
    shutil.copytree(Path(__file__).parents[1] / "pipelines/wan", first / "wan")
    shutil.copytree(first / "wan", second / "wan", ignore=shutil.ignore_patterns("vae", "text_encoder", "tokenizer"))
    given = ["--model_path", first / "wan", "--csv_path", write_table(first, [12, 12, 20]), "--trigger_word", "sks"]
    script("train", TRAINING, *given, "--cache_folder", first / "cache", "--output_path", tmp_path / "usual")
    script("cache", JOB, *given, "--cache_folder", address, "--prune")
    shutil.move(first / "cache", second / "cache")
    shutil.rmtree(first)

    alone = ["--model_path", second / "wan", "--cache_folder"]
    script("train", TRAINING, *alone, second / "cache", "--output_path", tmp_path / "copied")
    assert_identical(tmp_path / "copied", tmp_path / "usual")
    assert "of 3 clips" in script("plan", "-c", tmp_path / "copied/config.yaml", "--device_target", "Ascend").out

    faults, train_once = itertools.cycle([None, 0.2, None, 503, None, "cut", None, "drop"]), Trainer.train_once
    proxy.fault = lambda method, path: next(faults)

    def restarting(trainer, *arguments):
        if trainer.progress.step == 0:
            storage.restart()
        return train_once(trainer, *arguments)

    monkeypatch.setattr(Trainer, "train_once", restarting)
    said = script("train", TRAINING, *alone, address, "--output_path", tmp_path / "remote").err
    assert_identical(tmp_path / "remote", tmp_path / "usual")
    proxy.fault = lambda method, path: None
    assert len(remote.list_files(address)) == 6 and not list(CacheFiles(address).on_disk.glob("*/*"))
    written = [path.read_bytes() for path in (tmp_path / "remote").rglob("*") if path.is_file()]
    assert not any(secret.encode() in text for secret in (KEY, SECRET) for text in (said.encode(), *written))

    error = script("train", TRAINING, *given[2:4], *alone[:2], "--output_path", tmp_path / "none", status=2).err
    assert "table.csv does not exist" in error


def test_a_shard_that_a_killed_job_never_uploaded_is_not_encoded_again(storage, tmp_path, monkeypatch):
    project = Project(tmp_path)
    project.cache = Cache(storage.new_folder())
    with monkeypatch.context() as patch:
        patch.setattr(store, "_publish", lambda *_: None)
        assert project.fill() == (3, 3)
    with store.ShardWriter(project.cache.files) as living:
        living.write(CacheKey("text", "of another job", "t5"), Entry(np.ones(4), {}))
        assert project.fill() == (0, 0) and len(project.cache.files.sizes("shards")) == 2
    project.check()
