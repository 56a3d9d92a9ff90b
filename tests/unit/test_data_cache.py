"""Caches feed what the encoders would, and redo exactly what has changed."""

import itertools
import os
import shutil

import numpy as np
import pytest

from mindone_opensora import UserError
from mindone_opensora.config.data import DataConfig
from mindone_opensora.data.batching import Batcher, Cursor, MicroBatch
from mindone_opensora.data.cache import Cache, Encoder
from mindone_opensora.data.cache.filling import fill_cache
from mindone_opensora.data.inspection import load_dataset
from mindone_opensora.data.loader import Loader
from tests.made_clips import numbered_frames, write_table, write_video


def embed(captions):
    return [np.outer(list(caption.encode()), [1 / 3, 1 / 7]).astype(np.float32) for caption in captions]


def compress(pixels):
    return np.moveaxis(pixels[:, ::2, ::8, ::8, :2], -1, 1) / np.float32(7)


class Project:
    """Three clips in one fixed bucket, and their cache."""

    def __init__(self, folder):
        self.folder, self.cache = folder, Cache(folder / "cache")
        table = write_table(folder, [20, 20, 20], "path,text,num_frames,height,width", ",20,48,64")
        self.options = {"csv_path": table, "image_size": (16, 24), "num_frames": 5, "num_parallel_workers": 1}
        self.options |= {"views_per_clip": 1, "cache_dtype": "fp32"}
        self.text, self.video = Encoder("t5", {"channels": 2}, embed), Encoder("vae", {}, compress)

    @property
    def data(self):
        config = DataConfig(**self.options)
        return load_dataset(config, state_folder=self.folder / "state"), config

    def fill(self, **share):
        summary = fill_cache(*self.data, self.cache, text=self.text, video=self.video, **share)
        return summary.texts_written, summary.latents_written

    def check(self):
        self.cache.check(*self.data)

    def batches(self, count, cached):
        updates = itertools.islice(Batcher(*self.data, 0, 1).updates(Cursor()), count)
        with Loader(*self.data, 0, self.cache if cached else None) as loader:
            return list(loader.load(update.micro_batches[0] for update in updates))

    def shards(self):
        return sorted(self.cache.files.on_disk.glob("shards/*.data"))

    def edit_table(self, old, new):
        (self.folder / "table.csv").write_text((self.folder / "table.csv").read_text().replace(old, new))


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def test_cached_and_uncached_batches_are_identical_in_every_epoch(project):
    buckets = {"48": {17: ((0.5, 0.5), 1), 5: (0.5, 2)}, "32": {9: (1.0, 2)}}
    project.options |= {"image_size": None, "bucket_config": buckets, "views_per_clip": 3, "max_bad_clips": 2}
    project.edit_table("2.mp4,", "gone.mp4,x,20,48,64\nempty.mp4,y,20,48,64\n2.mp4,")
    (project.folder / "empty.mp4").touch()
    assert project.fill() == (5, 3 * 3 * 3)
    project.check()
    cached = project.batches(40, cached=True)
    assert {batch.micro.bucket[0] for batch in cached} == {5, 9, 17}
    for stored, fresh in zip(cached, project.batches(40, cached=False), strict=True):
        assert (stored.micro, stored.clips, stored.pixels) == (fresh.micro, fresh.clips, None)
        assert np.array_equal(stored.moments, compress(fresh.pixels))
        assert np.array_equal(stored.fps, fresh.fps)
        assert np.array_equal(np.concatenate(stored.text), np.concatenate(embed(fresh.captions)))


def swap_clip_keeping_its_time(project):
    status = (project.folder / "1.mp4").stat()
    write_video(project.folder / "1.mp4", numbered_frames(20, first=9))
    os.utime(project.folder / "1.mp4", ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize(
    ("change", "redone"),
    [
        (lambda project: project.edit_table("clip 1", "a new caption"), (1, 0)),
        (swap_clip_keeping_its_time, (0, 1)),
        (lambda project: project.options.update(image_size=(24, 24)), (0, 3)),
        (lambda project: project.options.update(frame_stride=2), (0, 3)),
        (lambda project: project.options.update(transform_name="center"), (0, 3)),
        (lambda project: project.options.update(views_per_clip=3), (0, 6)),
        (lambda project: os.truncate(project.shards()[0], project.shards()[0].stat().st_size - 1), (0, 1)),
    ],
)
def test_a_change_is_noticed_and_only_its_entries_are_redone(project, change, redone):
    assert project.fill() == (3, 3)
    change(project)
    with pytest.raises(UserError, match=r"\.mp4' are missing, stale or damaged.*Run `cache`"):
        project.check()
    assert project.fill() == redone
    project.check()


def test_what_does_not_matter_redoes_nothing(project):
    project.fill()
    shutil.move(project.folder / "1.mp4", project.folder / "renamed.mp4")
    project.edit_table("1.mp4", "renamed.mp4")
    project.options |= {"batch_size": 2, "short_clips": "repeat_last"}
    project.text, project.video = project.text._replace(encode=None), project.video._replace(encode=None)
    assert project.fill() == (0, 0)


def test_an_interrupted_change_of_encoder_fails_the_check_and_continues(project):
    project.fill()
    calls = itertools.count()

    def interrupted(pixels):
        if next(calls) == 2:
            raise KeyboardInterrupt
        return compress(pixels)

    project.video = Encoder("another", {"scale": 2}, interrupted)
    with pytest.raises(KeyboardInterrupt):
        project.fill()
    with pytest.raises(UserError, match=r"latents of '2\.mp4' are"):
        project.check()
    assert project.fill() == (0, 1)
    assert project.cache.encoder_record("latent") == ("another", {"scale": 2})


def test_a_clip_that_changes_during_a_fill_is_not_stored_under_its_old_content(project):
    project.text = Encoder("t5", {}, lambda captions: swap_clip_keeping_its_time(project) or embed(captions))
    with pytest.raises(UserError, match=r"1\.mp4' changed while"):
        project.fill()
    assert project.fill() == (0, 2)


def test_a_changed_byte_is_never_served_and_is_rebuilt(project):
    project.fill()
    (shard,) = project.shards()
    shard.write_bytes(shard.read_bytes().replace(embed(["clip 1"])[0].tobytes(), embed(["clip 7"])[0].tobytes()))
    with pytest.raises(UserError, match="damaged"):
        project.batches(3, cached=True)
    assert project.fill() == (1, 0)
    assert len(project.batches(3, cached=True)) == 3


def test_ranks_share_the_work(project):
    project.options["views_per_clip"] = 4
    shares = np.array([project.fill(rank=rank, ranks=2) for rank in range(2)])
    assert shares.sum(axis=0).tolist() == [3, 12]
    assert shares[:, 1].min() > 0
    project.check()


def test_text_alone_can_be_cached_and_forty_tokens_take_under_350_kb(project):
    with pytest.raises(UserError, match="holds no cache"):
        project.check()
    project.text, project.video = Encoder("t5", {}, lambda texts: [np.ones((40, 4096), np.float32)] * len(texts)), None
    project.fill()
    assert project.cache.encoder_record("latent") is None
    assert project.shards()[0].stat().st_size < 3 * 350_000
    (batch,) = project.batches(1, cached=True)
    assert (batch.text[0].shape, batch.pixels.shape, batch.moments) == ((40, 4096), (1, 5, 16, 24, 3), None)


def test_values_that_are_not_finite_are_not_stored(project):
    project.video = Encoder("vae", {}, lambda pixels: compress(pixels) + np.inf)
    with pytest.raises(UserError, match=r"0\.mp4.*not finite"):
        project.fill()
    with pytest.raises(UserError, match=r"latents of '0\.mp4', '1\.mp4', '2\.mp4' are"):
        project.check()


def test_entries_show_what_training_is_fed(project):
    project.fill()
    entries = list(project.cache.entries(*project.data))
    assert [entry[:4] for entry in entries] == [(f"{n}.mp4", f"clip {n}", (5, 16, 24), 24) for n in range(3)]
    (batch,) = project.batches(1, cached=True)
    assert np.array_equal(batch.moments[0], entries[batch.clips[0]].moments)


@pytest.fixture
def old_port(tmp_path):
    """Its caches for `sub/a.v2.mp4`, which itself is not there."""
    (tmp_path / "t.csv").write_text("video,caption\nsub/a.v2.mp4,x\n")
    for folder in ("text/sub", "vae/latent_16x24/sub"):
        (tmp_path / folder).mkdir(parents=True)
    np.savez(tmp_path / "text/sub/a.v2.npz", text_emb=np.arange(8.0).reshape(4, 2), mask=np.uint8([1, 1, 0, 0]))
    mean = np.arange(12, dtype=np.float32).reshape(12, 1, 1, 1) * np.ones((4, 2, 3), np.float32)
    np.savez(tmp_path / "vae/latent_16x24/sub/a.v2.npz", latent_mean=mean, latent_std=-mean, fps=30.0, ori_size=[9, 9])
    folders = {"text_embed_folder": str(tmp_path / "text"), "vae_latent_folder": str(tmp_path / "vae")}
    return DataConfig(csv_path=str(tmp_path / "t.csv"), image_size=(16, 24), num_frames=3, views_per_clip=1, **folders)


def load_one(config):
    with Loader(load_dataset(config), config, 0) as loader:
        return next(loader.load([MicroBatch(0, 0, (3, 16, 24), (0,))]))


def test_the_old_ports_caches(old_port):
    batch = load_one(old_port)
    assert (batch.text[0].tolist(), batch.text[0].dtype, batch.fps.tolist()) == ([[0, 1], [2, 3]], np.float32, [30])
    assert (batch.moments.shape, batch.pixels, batch.is_by_frame) == ((1, 8, 3, 2, 3), None, True)
    assert batch.moments[0, :, :, 0, 0].tolist() == [[4, 5, 6]] * 4 + [[-4, -5, -6]] * 4


def test_old_caches_that_cannot_be_right_are_refused(old_port, tmp_path):
    with pytest.raises(UserError, match=r"not made at image_size \[8, 8\]"):
        sized = str(tmp_path / "vae/latent_16x24")
        load_one(old_port.model_copy(update={"image_size": (8, 8), "vae_latent_folder": sized}))
    np.savez(tmp_path / "text/sub/a.v2.npz", text_emb=np.array([[{}]]), mask=np.uint8([1]))
    with pytest.raises(UserError, match="allow_pickle"):
        load_one(old_port)
    (tmp_path / "t.csv").write_text("video,caption\nsub/a.v2.mp4,x\nsub/a.v2.mov,y\n")
    with pytest.raises(UserError, match="differ, but share"):
        load_one(old_port)
