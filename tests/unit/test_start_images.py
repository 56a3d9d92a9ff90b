"""Which models take a start image. One of another shape is cropped, unless the user has named the size."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image, ImageDraw

from mindone_opensora import UserError
from mindone_opensora.conditioning.images import CleanFirstFrame, NoisedImage
from mindone_opensora.config.load import Layer, resolve
from mindone_opensora.config.sampling import SampleConfig
from mindone_opensora.modeling.request import REFERENCES, SampleBatch, SampleRequest, SampleSettings
from mindone_opensora.sampling.generation import Generation
from mindone_opensora.sampling.generator import Generator
from mindone_opensora.sampling.sampler import noise_source
from mindone_opensora.sampling.settings import Defaults
from mindone_opensora.training.objectives.denoising import Denoising
from mindone_opensora.training.previews import asked_for
from tests.unit.test_defaults_footage import config_of


@pytest.fixture
def portrait(tmp_path):
    image = Image.new("RGB", (120, 240))
    ImageDraw.Draw(image).ellipse((40, 100, 80, 140), "white")
    image.save(tmp_path / "a.png")
    return tmp_path / "a.png"


def assert_is_round(frame):
    lit = frame[..., 0] > 128
    assert frame.shape == (48, 96, 3) and abs(lit.any(0).sum() - lit.any(1).sum()) <= 1 and lit.any(0).sum() > 30


def asking_with(image):
    request = SampleRequest("a", ("a",), {REFERENCES: (image,)})
    return SampleBatch(SampleSettings(5, 48, 96), [request], [noise_source(0, "a")])


def test_wan(portrait):
    seen = []
    vae = SimpleNamespace(encode=lambda frames: seen.append(frames[0]) or np.zeros((1, 1)))
    start = {"latents": np.zeros((1, 1, 2)), "edit_ratios": np.ones((1, 2))}
    CleanFirstFrame(vae, 0).for_sampling(asking_with(portrait), start)
    assert_is_round(seen[0])


def test_cogvideox(portrait):
    seen = []
    vae = SimpleNamespace(moments=lambda clips: seen.append(clips[0, 0]) or np.zeros((1, 2, 1, 1, 1)))
    NoisedImage(vae, lambda _: 1).for_sampling(asking_with(portrait), {})
    assert_is_round(seen[0])


@pytest.mark.parametrize(
    ("name", "images", "strategy", "message"),
    [
        ("cogvideox/tiny-i2v", 0, "", "This CogVideoX model needs reference_path with each prompt"),
        ("wan/tiny-i2v", 0, "", "This Wan model needs reference_path with each prompt"),
        ("cogvideox/tiny-t2v", 1, "", "This CogVideoX model takes no reference_path"),
        ("wan/tiny-t2v", 1, "", "This Wan model takes no reference_path"),
        ("cogvideox/tiny-i2v", 2, "", "takes one image in reference_path, not 2"),
        ("wan/tiny-ti2v", 2, "", "takes one image in reference_path, not 2"),
        ("wan/tiny-ti2v", 1, "0,0,0,-1", "This Wan model takes no mask_strategy"),
    ],
)
def test_a_missing_or_surplus_reference_is_named(portrait, name, images, strategy, message):
    model = Denoising(config_of(name)).model
    prompt = "a" + json.dumps({"reference_path": ";".join([str(portrait)] * images), "mask_strategy": strategy})
    config = resolve(SampleConfig, [Layer("The test", {"captions": [prompt], "num_frames": 9, "image_size": (32, 64)})])
    with pytest.raises(UserError, match=message):
        Generation(Generator(model, Defaults.of(model)), config)


@pytest.mark.parametrize(
    ("name", "has_image", "message"),
    [
        ("cogvideox/tiny-i2v", False, "needs an image with each prompt"),
        ("cogvideox/tiny-t2v", True, "this model takes no image"),
    ],
)
def test_a_missing_or_surplus_image_of_a_preview_is_named(portrait, name, has_image, message):
    config = config_of(name, preview_prompts=["a"], preview_images=[str(portrait)] if has_image else [])
    with pytest.raises(UserError, match=message):
        asked_for(config.preview, config.data, Denoising(config).model)
