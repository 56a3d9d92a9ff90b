"""target_fps: clips keep their speed at another frame rate."""

import itertools

import numpy as np
import pytest
from pydantic import ValidationError

from mindone_opensora.config.data import DataConfig
from mindone_opensora.data.batching import Batcher, Cursor
from mindone_opensora.data.cache import Cache, Encoder
from mindone_opensora.data.cache.filling import fill_cache
from mindone_opensora.data.inspection import load_dataset
from mindone_opensora.data.loader import Loader
from mindone_opensora.media.video import open_clip
from tests.made_clips import FOOTAGE, frame_numbers, numbered_frames, write_table, write_video


def numbers_at(path, fps):
    source = open_clip(path, fps=fps)
    return frame_numbers(np.stack(list(source.frames(range(source.num_frames)))))


@pytest.mark.parametrize(
    ("rate", "count", "fps", "expected"),
    [
        (24, 10, 24, list(range(10))),
        (24, 10, 16, [0, 1, 3, 4, 6, 7, 9]),
        (30, 16, 16, [0, 2, 4, 6, 7, 9, 11, 13, 15]),
        (8, 4, 16, [0, 0, 1, 1, 2, 2, 3, 3]),
        (60, 2, 16, [0]),
    ],
)
def test_each_frame_is_the_nearest_in_time(tmp_path, rate, count, fps, expected):
    write_video(tmp_path / "a.mp4", numbered_frames(count), rate=rate)
    assert numbers_at(tmp_path / "a.mp4", fps) == expected


def test_a_variable_rate_becomes_even(tmp_path):
    write_video(tmp_path / "a.mp4", numbered_frames(7), rate=20, times=[0, 1, 2, 3, 4, 9, 10])
    assert numbers_at(tmp_path / "a.mp4", 10) == [0, 2, 4, 4, 5, 6]


def test_an_image_stays_one_frame():
    assert open_clip(FOOTAGE / "clips/still.png", fps=240).num_frames == 1


def test_buckets_windows_and_the_cache_count_the_new_frames(tmp_path):
    """The table's lengths are the files' own, and what a model derives from a window is cached with it."""
    table = write_table(tmp_path, [20, 60], "path,text,num_frames,height,width", ",60,48,64")
    config = DataConfig(
        csv_path=str(table), bucket_config={"48x64": {9: (1, 1), 29: (1, 1)}}, target_fps=12, views_per_clip=1
    )
    dataset, cache = load_dataset(config, state_folder=tmp_path), Cache(tmp_path / "cache")
    assert dataset.sizes[:, 0].tolist() == [10, 30]
    video = Encoder("vae", {}, lambda pixels: pixels.astype(np.float32), lambda media: {"first": media["pixels"][:, 0]})
    fill_cache(dataset, config, cache, text=None, video=video)
    planned = [u.micro_batches[0] for u in itertools.islice(Batcher(dataset, config, 0, 1).updates(Cursor()), 2)]
    with Loader(dataset, config, 0) as decoding, Loader(dataset, config, 0, cache) as cached:
        for decoded, stored in zip(decoding.load(planned), cached.load(planned), strict=True):
            assert set(np.diff(frame_numbers(decoded.pixels[0]))) == {2} and decoded.fps.tolist() == [12]
            assert np.array_equal(stored.moments, decoded.pixels)
            assert np.array_equal(stored.conditions["first"], decoded.pixels[:, 0])
    assert sorted(micro.bucket[0] for micro in planned) == [9, 29]
    other = config.model_copy(update={"target_fps": 12.1})
    assert fill_cache(dataset, other, cache, text=None, video=video).latents_written == 2


@pytest.mark.parametrize("other", [{"transform_name": "stretch"}, {"vae_latent_folder": "old"}])
def test_what_cannot_be_resampled_is_refused(other):
    with pytest.raises(ValidationError, match="target_fps"):
        DataConfig(target_fps=16, **other)
