"""The autoencoders' updates through the Ascend compiler, with dynamic shapes and LPIPS in chunks."""

import pytest

from mindone_opensora.backend import standins
from mindone_opensora.commands.dry_run import dry_run
from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.config.load import Layer, read_layers, resolve_training
from tests.end_to_end.test_autoencoders import SMALLEST

pytestmark = [pytest.mark.slow, pytest.mark.skipif(bool(standins.obstacle()), reason=str(standins.obstacle()))]


@pytest.mark.long
def test_a_causal_vae_trains_against_lpips_and_its_discriminator():
    small = {"model_config_path": str(SMALLEST), "vgg_checkpoint": "random:vgg", "vae_micro_batch_size": 5}
    layers = [*read_layers("causalvae/train"), Layer("test", small)]
    report = dry_run(resolve_training(layers), [BatchShape(2, 5, 64, 64), BatchShape(1, 5, 64, 64)])
    assert report.peaks_gib[0] > report.peaks_gib[1]
    for kernel in ("ConvolutionGrad", "MaxPool", "FlashAttentionScoreGrad"):
        assert any(name.startswith(kernel) for name in report.kernels), kernel
