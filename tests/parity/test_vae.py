from functools import cache

import numpy as np
import pytest
from mindspore import Tensor, nn

from mindone_opensora.backend.graph import Field, Graph, to_array
from mindone_opensora.backend.kernels import Bounds
from mindone_opensora.encoders.frame_autoencoder import FRAME_LATENT_SCALE
from mindone_opensora.encoders.lpips import Lpips, PerceptualTerm
from mindone_opensora.encoders.spatial_vae import SpatialConfig, SpatialVAE
from mindone_opensora.encoders.vae_blocks import Chunks, kl_divergence, posterior
from mindone_opensora.families.opensora.autoencoder import VideoCodec
from mindone_opensora.families.opensora.temporal_vae import TemporalConfig, TemporalVAE
from mindone_opensora.families.opensora.vae import PRESETS, OpenSoraVAE, OpenSoraVAEConfig
from mindone_opensora.families.opensora.vae_loss import TERMS, AutoencoderLoss, LossWeights
from mindone_opensora.modeling import loading
from mindone_opensora.modeling.autoencoder import draw_latents
from tests.parity.networks import KERNELS, network_of
from tests.reference_cases import assert_close, each_case, find_cases

pytestmark = pytest.mark.usefixtures("graph_mode")


class BothWays(nn.Cell):
    def __init__(self, vae):
        super().__init__(auto_prefix=False)
        self.vae = vae

    def construct(self, x, z):
        moments = self.vae.encode(x)
        mean, deviation = posterior(moments)
        return moments, mean, deviation, kl_divergence(mean, deviation), self.vae.decode(z)


def temporal_graph(vae):
    if not hasattr(vae, "shared_graph"):
        x = Field("x", "float32", ("B", vae.config.in_out_channels, "T", "H", "W"))
        z = Field("z", "float32", ("B", vae.config.embed_dim, "t", "H", "W"))
        vae.shared_graph = Graph(BothWays(vae), [x, z])
    return vae.shared_graph


@each_case("vae", "vae_temporal")
def test_temporal(case):
    graph, data = temporal_graph(network_of(case, TemporalConfig, TemporalVAE)), case.tensors
    moments, mean, _, kl, decoded = map(to_array, graph({"x": data["in.x"], "z": data["in.z"]}))
    assert_close(moments, data["out.moments"])
    assert_close(kl, data["out.kl"])
    assert_close(decoded[:, :, -case["num_frames"] :], data["out.decoded"])
    reconstruction = to_array(graph({"x": data["in.x"], "z": mean})[-1])
    assert_close(reconstruction[:, :, -case["num_frames"] :], data["out.reconstruction"])


def frames_of(video):
    return video.swapaxes(1, 2).copy().reshape(-1, video.shape[1], *video.shape[3:])


@each_case("vae", "vae_2d")
def test_per_frame(case):
    data = {name: frames_of(video) for name, video in case.tensors.items()}
    assert case["scaling_factor"] == FRAME_LATENT_SCALE
    both_ways = BothWays(network_of(case, SpatialConfig, SpatialVAE))
    results = both_ways(Tensor(data["in.x"]), Tensor(data["out.z"] / np.float32(FRAME_LATENT_SCALE)))
    moments, mean, deviation, _, decoded = map(to_array, results)
    assert_close(moments, data["out.moments"])
    assert_close((mean + deviation * data["in.noise"]) * FRAME_LATENT_SCALE, data["out.z"])
    assert_close(decoded, data["out.decoded"])


shared_codec = cache(VideoCodec)


def encoded(codec, video, frame_noise=None, noise=None):
    frame_latents = draw_latents(codec.frame_moments(video), frame_noise)
    return codec.config.normalise(draw_latents(codec.moments(frame_latents), noise))


def restored(codec, latents, frames):
    return codec.decode_frames(codec.frame_latents(latents, frames))


@pytest.mark.slow
@each_case("vae", "vae_pipeline", "vae_pipeline_mean")
def test_pipeline(case):
    vae, data = network_of(case, OpenSoraVAEConfig, OpenSoraVAE), case.tensors
    codec = (VideoCodec if case.full_size else shared_codec)(vae, case["config"]["micro_batch_size"] or 64)
    assert_close(encoded(codec, data["in.x"]), data["out.z_mean"])
    if "out.z" in data:
        frame_means = draw_latents(codec.frame_moments(data["in.x"]), None)
        assert_close(frame_means * FRAME_LATENT_SCALE, data["mid.spatial_mean"])
        assert_close(encoded(codec, data["in.x"], data["in.noise_spatial"], data["in.noise_temporal"]), data["out.z"])
    assert_close(restored(codec, data.get("out.z", data["out.z_mean"]), case["num_frames"]), data["out.decoded"])


@pytest.fixture
def small_codec():
    case = next(
        case for case in find_cases("vae", lambda meta: meta.get("kind") == "vae_pipeline") if not case.full_size
    )
    return shared_codec(network_of(case, OpenSoraVAEConfig, OpenSoraVAE), case["config"]["micro_batch_size"] or 64)


@pytest.mark.parametrize("frames", [2, 16, 17, 18, 35])
def test_frames_out_equal_frames_in(frames, small_codec):
    video = np.random.default_rng(0).uniform(-1, 1, (1, 3, frames, 16, 16)).astype(np.float32)
    assert restored(small_codec, encoded(small_codec, video), frames).shape == video.shape


def test_bytes_encode_like_floats(small_codec):
    pixels = np.random.default_rng(0).integers(0, 256, (2, 5, 16, 24, 3), np.uint8)
    floats = (pixels.transpose(0, 4, 1, 2, 3) / 127.5 - 1).astype(np.float32)
    assert_close(encoded(small_codec, pixels), encoded(small_codec, floats))


def test_latent_sizes():
    for case in find_cases("vae", lambda meta: "kind" not in meta and "cases" in meta):
        for entry in case["cases"]:
            assert list(PRESETS["full"].latent_size(*entry["input"])) == entry["latent"]


@cache
def loss_graph(vae, kl_weight):
    loss = AutoencoderLoss(vae, LossWeights(pixel=1, feature=1, identity=1, kl=kl_weight))
    return Graph(loss, loss.fields())


@pytest.mark.slow
@each_case("vae", "vae_losses")
def test_training_terms(case):
    graph, data = loss_graph(network_of(case, OpenSoraVAEConfig, OpenSoraVAE), case["kl_loss_weight"]), case.tensors
    is_image = np.array(data["in.x"].shape[2] == 1)
    noises = {"frame_noise": data["in.noise_spatial"], "noise": data["in.noise_temporal"]}
    total, terms = map(to_array, graph({"video": data["in.x"], "is_image": is_image, **noises}))
    terms = dict(zip(TERMS, terms, strict=True))
    expected = {"pixel": "pixel_loss", "feature": "feature_loss", "identity": "identity_loss", "kl": "weighted_kl"}
    for term, key in expected.items():
        assert_close([terms[term]], data.get(f"out.{key}", [0]), name=term)
    assert total == pytest.approx(sum(terms[term] for term in expected), rel=1e-6)


@pytest.mark.slow
def test_in_chunks_with_lpips():
    """No case has the perceptual term, so it is held against LPIPS itself, on the case's own reconstruction."""
    case = max(find_cases("vae", lambda meta: meta.get("kind") == "vae_losses"), key=lambda c: c.tensors["in.x"].size)
    vae, data = network_of(case, OpenSoraVAEConfig, OpenSoraVAE), case.tensors
    frames, lpips = frames_of(data["in.x"]), Lpips(KERNELS.for_dynamic_gradients())
    loading.load_into(lpips, loading.random_weights(lpips, 0))
    kernel_set, size = KERNELS.within(Bounds(len(frames) + 2)), len(frames) // 2  # three chunks, with blank frames
    parts = {"lpips": PerceptualTerm(lpips, None, kernel_set), "chunks": Chunks(size, kernel_set)}
    loss = AutoencoderLoss(vae, LossWeights(pixel=1, perceptual=0.1), **parts)
    noises = {"frame_noise": data["in.noise_spatial"], "noise": data["in.noise_temporal"]}
    _, terms = Graph(loss, loss.fields())({"video": data["in.x"], "is_image": np.zeros(()), **noises})
    terms = dict(zip(TERMS, to_array(terms), strict=True))
    distance = to_array(lpips(Tensor(frames), Tensor(frames_of(data["mid.x_rec"])))).mean()
    assert_close([terms["pixel"]], data["out.pixel_loss"])
    assert terms["perceptual"] == pytest.approx(0.1 * frames[0].size * distance, rel=1e-3)
