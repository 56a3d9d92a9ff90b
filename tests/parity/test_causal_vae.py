import json
import math

import numpy as np
import pytest
from mindspore import Tensor, nn

from mindone_opensora.backend.graph import Field, Graph, from_array, to_array
from mindone_opensora.backend.kernels import Bounds
from mindone_opensora.encoders.lpips import Lpips, PerceptualTerm
from mindone_opensora.families.causal_vae.blocks import BLOCKS
from mindone_opensora.families.causal_vae.discriminator import Discriminator, DiscriminatorConfig
from mindone_opensora.families.causal_vae.reconstruction import CausalCodec, Tiling, time_chunks
from mindone_opensora.families.causal_vae.vae import PRESETS, CausalVAE, CausalVAEConfig
from mindone_opensora.layers.conv import Conv
from mindone_opensora.modeling import loading
from tests.parity.causal_networks import cases, filled, key_of, lpips_weights, part
from tests.parity.networks import KERNELS, formula_weights, network_of
from tests.reference_cases import ROOT, assert_close, assert_near, find_cases

pytestmark = pytest.mark.usefixtures("graph_mode")
_codecs = {}


def codec_of(case):
    case = part(case, "vae")
    if key_of(case) not in _codecs:
        _codecs[key_of(case)] = CausalCodec(network_of(case, CausalVAEConfig, CausalVAE))
    return _codecs[key_of(case)]


def numbered(case, prefix):
    found = {int(name.removeprefix(prefix)): value for name, value in case.tensors.items() if name.startswith(prefix)}
    assert found
    return found.items()


@pytest.mark.slow
@cases("blocks")
def test_blocks(case):
    for name, sizes in case["config"].items():
        block = BLOCKS[name](sizes["in_channels"], sizes["out_channels"], KERNELS)
        filled(block, formula_weights(part(case, name)))
        result = block(from_array(case.tensors[f"in.{name}"], KERNELS.dtype))
        assert_close(result, case.tensors[f"out.{name}"], name=name)


@pytest.mark.slow
@cases("vae_encode")
def test_encoding(case):
    for frames, expected in numbered(case, "out.moments_"):
        assert_close(codec_of(case).encode(case.tensors["in.video"][:, :, :frames]), expected)


@pytest.mark.slow
@cases("vae_decode")
def test_decoding(case):
    for frames, expected in numbered(case, "out.video_"):
        assert_close(codec_of(case).decode(case.tensors["in.latent"][:, :, :frames]), expected)


@pytest.mark.slow
@cases("vae_tiled")
def test_tiling(case):
    codec, tiling, data = codec_of(case), Tiling(**case["config"]["tiling"]), case.tensors
    assert_close(codec.encode(data["in.video_small"].repeat(4, 3).repeat(4, 4), tiling), data["out.moments"])
    video = codec.decode(data["in.latent"], tiling)
    assert list(video.shape) == case["video_shape"]
    assert_close(video[..., ::3, ::3], data["out.video_sub"])


def test_time_chunks():
    for case in find_cases("causalvae", lambda meta: "rows" in meta):
        for row in case["rows"]:
            assert list(map(list, time_chunks(row["frames"], row["chunk"]))) == row["ranges"]


@pytest.mark.parametrize("tiling", [None, Tiling(16, 2, 5, 2, 0.5)], ids=["whole", "tiled"])
def test_frames_out_equal_frames_in(tiling):
    codec = codec_of(find_cases("causalvae", lambda meta: meta.get("kind") == "causalvae_vae_encode")[0])
    for frames in (1, 2, 4, 5, 7, 10):
        video = np.zeros((1, 3, frames, 8, 24), np.float32)
        assert codec.round_trip(video, tiling).shape == video.shape


def test_the_full_size_networks_have_the_released_tensors():
    for case in find_cases("causalvae", lambda meta: "loss_module" in meta):
        config = loading.parse_architecture(CausalVAEConfig, case["vae"]["config"], "The case")
        assert config == PRESETS["full"]
        shapes = loading.network_shapes(CausalVAE(config, KERNELS))
        assert {name: list(shape) for name, shape in shapes.items()} == json.loads(
            (ROOT / case["vae"]["manifest"]).read_text()
        )
        assert sum(map(math.prod, shapes.values())) == case["vae"]["num_parameters"]
        stored = json.loads((ROOT / case["loss_module"]["manifest"]).read_text())
        critics = {"discriminator": Discriminator(DiscriminatorConfig(), KERNELS), "perceptual_loss": Lpips(KERNELS)}
        for prefix, network in critics.items():
            shapes = loading.network_shapes(network)
            assert all(stored[f"{prefix}.{name}"] == list(shape) for name, shape in shapes.items())
            assert sum(map(math.prod, shapes.values())) == case["loss_module"]["num_parameters"][prefix]


class WithStages(nn.Cell):
    def __init__(self, lpips):
        super().__init__(auto_prefix=False)
        self.lpips = lpips

    def construct(self, first, second):
        return self.lpips.stages(first, second), self.lpips(first, second)


@pytest.mark.slow
@cases("lpips")
def test_lpips(case):
    lpips, data = filled(Lpips(KERNELS), lpips_weights(case)), case.tensors
    stages, distance = WithStages(lpips)(Tensor(data["in.a"]), Tensor(data["in.b"]))
    assert_close(np.stack(list(map(to_array, stages)), 1), data["mid.per_layer"])
    assert_close(distance, data["out.distance"].reshape(-1))


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@cases("lpips")
def test_lpips_and_its_gradient_in_uneven_chunks(case, dynamic):
    data, count = case.tensors, len(case.tensors["in.a"])
    kernel_set = (KERNELS.for_dynamic_gradients() if dynamic else KERNELS).within(Bounds(count))
    term = PerceptualTerm(filled(Lpips(kernel_set), lpips_weights(case)), count - 1, kernel_set)
    graph = Graph(term, [Field(name, "float32", ("B", 3, "T", "H", "W")) for name in "ab"], dynamic)
    distance, slope = map(to_array, graph({name: data[f"in.{name}"].swapaxes(0, 1)[None] for name in "ab"}))
    assert_close(distance, data["out.distance"].mean(), like=data["out.distance"])
    assert_near(slope[0].swapaxes(0, 1) * count, data["out.grad_b"], 1e-2)


@pytest.mark.slow
@cases("discriminator")
def test_discriminator(case):
    """It keeps no running statistics, so those of the case are worked out here from what reaches each norm."""
    network, data = network_of(case, DiscriminatorConfig, Discriminator), case.tensors
    assert_close(network(Tensor(data["in.video"])), data["out.logits_train"])
    training = frozen = data["in.video"]
    for place, layer in enumerate(network.main):
        if isinstance(layer, Conv) or not hasattr(layer, "weight"):
            frozen = to_array(layer(from_array(frozen, network.compute_dtype)))
        else:
            mean, variance = 0.1 * training.mean((0, 2, 3, 4)), 0.9 + 0.1 * training.var((0, 2, 3, 4), ddof=1)
            assert_close(mean, data[f"out.after.main.{place}.running_mean"])
            assert_close(variance, data[f"out.after.main.{place}.running_var"])
            scaled = (np.moveaxis(frozen, 1, -1) - mean) / np.sqrt(variance + 1e-5)
            frozen = np.moveaxis(scaled * to_array(layer.weight) + to_array(layer.bias), -1, 1).astype("f4", order="C")
        training = to_array(layer(from_array(training, network.compute_dtype)))
    assert_close(frozen, data["out.logits_eval_after"])
