"""Ranks share the decoding of a Wan video by strips, which change no value."""

import numpy as np
import pytest

from mindone_opensora.backend.kernels import PORTABLE
from mindone_opensora.families.wan.autoencoder import WanCodec
from mindone_opensora.families.wan.vae import PRESETS
from mindone_opensora.modeling import loading


def test_a_strip_keeps_a_margin_for_every_convolution_that_follows():
    """By hand: the margins are 13, 12, 10 and 7 columns, and each level doubles what the one before has kept."""
    assert PRESETS["full"].crops_for(20, 40, 160) == ((7, 107), (14, 14), (14, 14), (13, 13), (7, 7))
    assert PRESETS["full"].crops_for(0, 160, 160) == ((0, 0),) * 5


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["tiny", pytest.param("tiny-2.2", marks=pytest.mark.long)])
def test_a_strip_has_the_pixels_of_the_whole_video(preset, graph_mode):
    config = PRESETS[preset]
    codec = WanCodec(loading.load_into(loading.build_network(config, PORTABLE), loading.new_weights(config, 0)))
    latents = np.random.default_rng(0).standard_normal((1, config.z_dim, 2, 2, 26), np.float32)
    assert min(min(crop) for crop in config.crops_for(11, 14, 26)) > 0
    whole = codec.decode(latents)[..., 11 * config.downscale : 14 * config.downscale]
    np.testing.assert_allclose(codec.decode_columns(latents, 11, 14), whole, rtol=0, atol=2e-5 * np.abs(whole).max())
