"""A start image of another shape than the video is cropped, unless the user has named the size."""

from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image, ImageDraw

from mindone_opensora.families.wan.model import Wan
from mindone_opensora.modeling.diffusion import SampleSettings
from mindone_opensora.sampling.generation import Generation


@pytest.fixture
def portrait(tmp_path):
    image = Image.new("RGB", (120, 240))
    ImageDraw.Draw(image).ellipse((40, 100, 80, 140), "white")
    image.save(tmp_path / "a.png")
    return tmp_path / "a.png"


def assert_is_round(frame):
    lit = frame[..., 0] > 128
    assert frame.shape == (48, 96, 3) and abs(lit.any(0).sum() - lit.any(1).sum()) <= 1 and lit.any(0).sum() > 30


def test_wan(portrait):
    seen = []
    vae = SimpleNamespace(encode=lambda frames: seen.append(frames[0]) or np.zeros((1, 1)))
    model, settings = SimpleNamespace(may_take_image=True, vae=vae), SampleSettings(5, 48, 96)
    Wan.first_latents(model, settings, np.zeros((1, 2)), portrait)
    assert_is_round(seen[0])


def test_a_model_that_takes_the_image_as_it_is_given(portrait):
    assert_is_round(Generation._start_images(SimpleNamespace(settings=SampleSettings(5, 48, 96)), [portrait])[0, 0])
