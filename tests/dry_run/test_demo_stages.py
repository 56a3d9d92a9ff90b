"""The demo's settings through the Ascend compiler, as `demo --device_target Ascend` has them."""

import pytest

from mindone_opensora.backend import standins
from mindone_opensora.commands.dry_run import dry_run
from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.demo import demo
from mindone_opensora.demo.clips import FRAMES, SIDE
from mindone_opensora.modeling import loading
from mindone_opensora.training.objectives.objective import open_objective
from mindone_opensora.weights.export import write_folder

pytestmark = [
    pytest.mark.slow,
    pytest.mark.long,
    pytest.mark.skipif(bool(standins.obstacle()), reason=str(standins.obstacle())),
]
FRAME_VAE = demo.stage("frame-vae")


@pytest.fixture
def vae(tmp_path):
    architecture = open_objective(FRAME_VAE).architecture
    write_folder(loading.new_weights(architecture, 0), loading.describe_architecture(architecture), tmp_path / "vae")
    return str(tmp_path / "vae")


def launched(config, lengths, **options):
    shapes = [BatchShape(config.data.batch_size, frames, SIDE, SIDE) for frames in lengths]
    return " ".join(dry_run(config, shapes, **options).kernels)


def test_the_per_frame_vae_trains():
    assert "FlashAttentionScoreGrad" in launched(FRAME_VAE, [1])


def test_the_temporal_vae_trains_on_clips_and_images(vae):
    config = demo.stage("temporal-vae", {"pretrained_model_path": vae})
    assert "ConvolutionGrad" in launched(config, [FRAMES, 1])


@pytest.mark.parametrize(("sampling", "kernel"), [(None, "FlashAttentionScoreGrad"), ({}, "FlashAttentionScore")])
def test_the_denoiser_trains_and_samples(vae, sampling, kernel):
    encoder = {"vae_checkpoint": vae, "vae_micro_batch_size": FRAMES}
    config = demo.stage("denoiser", encoder)
    assert kernel in launched(config, [FRAMES], with_vae=True, sampling=sampling)
