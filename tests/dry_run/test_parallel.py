"""Rank 0 of 8 in the Ascend dry run, with the full-size layers of STDiT3 and native collectives."""

from functools import cache
from itertools import pairwise

import pytest

from mindone_opensora.config.families import OpenSoraConfig
from mindone_opensora.config.load import Layer, resolve
from mindone_opensora.jobs.dry_run import dry_run
from mindone_opensora.recipes.protocol import BatchShape

pytestmark = pytest.mark.slow

BASE = {"vae_checkpoint": "random:full", "t5_model_name_or_path": "random:xxl", "depth": 1, "use_recompute": True}
# Accumulated gradients are what stage 2 divides, and a small batch keeps activations from hiding the state.
SMALL, ACCUMULATING = (BatchShape(1, 17, 128, 128),), {"gradient_accumulation_steps": 2}
# 15 frames of 1,035 sites and 3 images of 405: 4 ranks can share none of these evenly.
UNEVEN = (BatchShape(1, 51, 360, 720), BatchShape(3, 1, 240, 426))


@cache
def simulated(shapes=SMALL, sampling=False, **settings):
    config = resolve(OpenSoraConfig, [Layer("The test", BASE | {"dynamic_shapes": len(shapes) > 1} | settings)])
    report = dry_run(config, shapes, ranks=8, sampling=sampling)
    print(f"{settings}: peak {report.peak_gib:.3f} GiB, held {report.held_gib:.3f} GiB")
    return report


def stage(number, **settings):
    return simulated(zero_stage=number, **ACCUMULATING, **settings)


def collectives(report):
    return {name for name in report.kernels if name.startswith(("All", "ReduceScatter"))}


def test_peak_memory_falls_from_stage_to_stage_and_with_offload():
    peaks = [*(stage(number).peak_gib for number in range(4)), stage(3, offload_optimizer=True).peak_gib]
    assert all(later < 0.95 * earlier for earlier, later in pairwise(peaks)), peaks


@pytest.mark.parametrize("number", range(4))
def test_each_stage_uses_native_collectives(number):
    assert collectives(stage(number)) == ({"AllReduce", "ReduceScatter", "AllGather"} if number else {"AllReduce"})
    if number:
        assert stage(number).kernels["AllReduce"] == 1  # the gradient's norm


def test_no_gradient_stays_on_the_card_between_updates():
    """A parameter has 2 bytes in the network and 12 in the optimizer; a kept gradient would add 4 to both stages."""
    assert stage(1).held_gib / stage(0).held_gib == pytest.approx((2 + 12 / 8) / 14, rel=0.05)


def test_gradients_travel_in_buckets():
    assert stage(0).kernels["AllReduce"] == stage(1).kernels["ReduceScatter"] <= 4


def test_offload_takes_the_optimizer_and_then_the_weights_off_the_card():
    optimizer = stage(3, offload_optimizer=True)
    both = stage(3, offload_optimizer=True, offload_parameters=True)
    assert any("Adam" in name for name in stage(3).kernels) and not any("Adam" in name for name in optimizer.kernels)
    assert both.held_gib < optimizer.held_gib / 2 and optimizer.held_gib < stage(3).held_gib / 2
    assert both.peak_gib <= optimizer.peak_gib


@pytest.mark.parametrize("sampling", [False, True])
def test_sequence_parallelism_switches_axes_with_alltoall(sampling):
    report = simulated(UNEVEN, sampling, zero_stage=3, sequence_parallel_shards=4)
    assert "AlltoAll" in "".join(collectives(report)).replace("AllToAll", "AlltoAll")
    assert report.kernels.get("AllReduce", 0) == (0 if sampling else len(UNEVEN))
