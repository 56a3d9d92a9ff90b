"""A mask follows its clip's window, rate and crop, and weights the latents that its pixels belong to."""

import numpy as np
import pytest
from PIL import Image

from mindone_opensora import UserError
from mindone_opensora.config.load import Layer, read_layers, resolve_training
from mindone_opensora.data.batching import MicroBatch
from mindone_opensora.data.cache import Cache, Encoder
from mindone_opensora.data.cache.filling import fill_cache
from mindone_opensora.data.inspection import load_dataset
from mindone_opensora.data.loader import Loader
from mindone_opensora.training.objectives.denoising import Denoising
from tests.made_clips import frame_numbers, numbered_frames, write_video
from tests.unit.test_data_cache import compress
from tests.unit.test_datasets import config_of, fill_folder


def save_mask(path, size=(48, 64), black=np.s_[:24, :32]):
    pixels = np.full((*size, 3), 255, np.uint8)
    pixels[black] = 0, 255, 255  # only red counts
    path.parent.mkdir(exist_ok=True)
    Image.fromarray(pixels).save(path)


def opened(**settings):
    config = config_of(**settings)
    objective = Denoising(config)
    return objective, objective.with_companions(load_dataset(config.data), config.data), config.data


def batch_of(dataset, data, shape, clips=(0,), cache=None, index=0):
    with Loader(dataset, data, 0, cache) as loader:
        return next(loader.load([MicroBatch(0, index, shape, clips)]))


def test_a_moving_mask_takes_its_clips_range_rate_and_window(tmp_path):
    for name in ("clip", "mask"):
        write_video(tmp_path / f"{name}.mp4", numbered_frames(60), rate=32)
    (tmp_path / "t.csv").write_text('path,text,Loss Mask,cut\nclip.mp4,a,mask.mp4,"[6, 58]"')
    _, dataset, data = opened(csv_path=str(tmp_path / "t.csv"))
    batches = [batch_of(dataset, data, (9, 48, 64), index=index) for index in range(3)]
    numbers = [frame_numbers(batch.pixels[0]) for batch in batches]
    assert numbers == [frame_numbers(batch.conditions["loss_mask"][0]) for batch in batches]
    assert len({each[0] for each in numbers}) > 1 and set(np.diff(numbers).ravel()) == {2}


def test_a_still_mask_takes_its_clips_crop_and_not_its_range(tmp_path):
    write_video(tmp_path / "clip.mp4", numbered_frames(30), rate=16)
    save_mask(tmp_path / "mask.png")
    (tmp_path / "t.csv").write_text('path,text,start,crop\nclip.mp4,a,0.5,"[16, 48, 8, 40]"')
    _, dataset, data = opened(csv_path=str(tmp_path / "t.csv"), loss_mask_path=str(tmp_path / "mask.png"))
    batch = batch_of(dataset, data, (5, 32, 32))
    is_red = batch.pixels[0, ..., 0].astype(int) - batch.pixels[0, ..., 1] > 100
    assert np.array_equal(is_red, batch.conditions["loss_mask"][0, ..., 0] == 0) and is_red.mean() == 0.25


@pytest.mark.parametrize(
    ("name", "frames", "groups"),
    [
        ("wan/tiny-t2v", 9, [1, 4, 4]),
        ("cogvideox/tiny-t2v", 9, [1, 4, 4]),
        ("opensora-v1-2/tiny", 19, [1, 4, 4, 4, 4, 2]),
        ("opensora-v1-1/tiny", 3, [1, 1, 1]),
        ("wan/tiny-t2v", 1, [1]),
    ],
)
def test_a_latent_counts_by_the_mean_of_its_pixels(name, frames, groups):
    mask = Denoising(resolve_training(read_layers(name))).loss_mask
    pixels = np.zeros((1, frames, 16, 16, 3), np.uint8)
    pixels[0, :, :8, :4, 0] = (10 * np.arange(1, frames + 1))[:, None, None]
    (encoded,) = mask.encode({"loss_mask": pixels})["loss_mask"][0]
    expected = [np.mean(group) / 2 / 255 for group in np.split(10 * np.arange(1, frames + 1), np.cumsum(groups)[:-1])]
    assert encoded[:, 0, 0] == pytest.approx(expected) and np.count_nonzero(encoded) == len(groups)


def test_the_mask_is_cached_with_the_latents_and_a_clip_without_one_counts_whole(tmp_path):
    fill_folder(tmp_path / "clips", [1, 1])
    save_mask(tmp_path / "clips/masks/0.PNG")
    options = {"csv_path": str(tmp_path / "clips"), "loss_mask_folder": str(tmp_path / "clips/masks")}

    def fill():
        objective, dataset, data = opened(**options)
        video = Encoder("vae", {}, compress, objective.loss_mask.encode)
        written = fill_cache(dataset, data, Cache(tmp_path / "cache"), text=None, video=video).latents_written
        cached = batch_of(dataset, data, (1, 48, 64), (0, 1), Cache(tmp_path / "cache")).conditions
        uncached = objective.loss_mask.encode(batch_of(dataset, data, (1, 48, 64), (0, 1)).conditions)
        assert np.array_equal(cached["loss_mask"], uncached["loss_mask"]) and not dataset.rejected
        return written, cached["loss_mask"].mean((1, 2, 3, 4)).tolist()

    assert fill() == (2, [0.75, 1])
    save_mask(tmp_path / "clips/masks/0.PNG", black=np.s_[:24])
    assert fill() == (1, [0.5, 1])


@pytest.mark.parametrize(
    ("mask", "cause"),
    [
        ("square.png", "clip.mp4: its loss mask square.png .* other proportions"),
        ("short.mp4", "it has 20 frames, and the clip 30"),
        ("gone.png", "does not exist"),
        ("layer.png", "layer.png cannot be used: it has transparent pixels"),
        ('twice.png,"[0, 32, 0, 24]"', "the clip is cropped in pixels of 48x64, and this is 96x128"),
    ],
)
def test_a_mask_that_does_not_lie_over_its_clip_is_refused(tmp_path, mask, cause):
    for name, length in (("clip", 30), ("short", 20)):
        write_video(tmp_path / f"{name}.mp4", numbered_frames(length), rate=16)
    save_mask(tmp_path / "square.png", (48, 48))
    save_mask(tmp_path / "twice.png", (96, 128))
    Image.new("RGBA", (64, 48)).save(tmp_path / "layer.png")
    (tmp_path / "t.csv").write_text(f"path,text,loss_mask{',crop' * (',' in mask)}\nclip.mp4,a,{mask}")
    with pytest.raises(UserError, match=cause):
        opened(csv_path=str(tmp_path / "t.csv"))


def test_a_folder_without_a_mask_for_any_clip_is_refused(tmp_path):
    fill_folder(tmp_path / "clips", [1])
    save_mask(tmp_path / "masks/0_mask.png")
    with pytest.raises(UserError, match=r"a mask for no clip.*as in 0\.png"):
        opened(csv_path=str(tmp_path / "clips"), loss_mask_folder=str(tmp_path / "masks"))


def test_a_vae_refuses_the_option():
    with pytest.raises(UserError, match="loss_mask_path would have no effect"):
        resolve_training([*read_layers("causalvae/tiny"), Layer("The test", {"loss_mask_path": "a.png"})])
