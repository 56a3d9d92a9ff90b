"""CogVideoX's training step through the Ascend compiler, at full width and small depth."""

import pytest

from mindone_opensora.backend import standins
from mindone_opensora.jobs.dry_run import dry_run
from mindone_opensora.recipes.protocol import BatchShape
from tests.dry_run.test_ascend_path import launches
from tests.unit.test_cogvideox_checks import config_of

pytestmark = [pytest.mark.slow, pytest.mark.skipif(bool(standins.obstacle()), reason=str(standins.obstacle()))]


def test_5b_at_stage_3_keeps_its_memory_and_kernel_count():
    sizes_only = {"vae_checkpoint": "random:full", "t5_model_name_or_path": "random:xxl"}
    config = config_of("5b-sft", preset="5b", transformer={"num_layers": 2}, **sizes_only)
    report = dry_run(config, [BatchShape(1, 49, 480, 720)], ranks=8)
    assert 3.6 < report.peak_gib < 3.95  # keeping a few more activations of a block makes it 4.05
    assert sum(report.kernels.values()) < 1300
    assert (launches(report, "FlashAttentionScore"), launches(report, "FlashAttentionScoreGrad")) == (4, 2)
