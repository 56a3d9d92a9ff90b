"""Rank 0 of 8 in the Ascend dry run, with the full-size layers of STDiT3 and native collectives."""

from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest

from mindone_opensora.commands.dry_run import dry_run
from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.config.load import Layer, resolve
from mindone_opensora.families.opensora.options import OpenSoraConfig

pytestmark = [pytest.mark.slow, pytest.mark.long]

BASE = {"vae_checkpoint": "random:full", "t5_model_name_or_path": "random:xxl", "depth": 1, "use_recompute": True}
SMALL = (BatchShape(1, 17, 128, 128),)  # so that activations do not hide the state
# 15 frames of 1,035 sites and 3 images of 405: 4 ranks can share none of these evenly.
UNEVEN = (BatchShape(1, 51, 360, 720), BatchShape(3, 1, 240, 426))


def simulated(shapes, sampling, settings):
    config = resolve(OpenSoraConfig, [Layer("The test", BASE | {"dynamic_shapes": len(shapes) > 1} | settings)])
    report = dry_run(config, shapes, ranks=8, sampling=sampling)
    print(f"{settings}: peak {report.peak_gib:.3f} GiB, held {report.held_gib:.3f} GiB")
    return report


@pytest.fixture(scope="module")
def stages():
    """Stages 0 to 3, then stage 3 with each offload added. They accumulate, since that sum is what stage 2 divides."""
    variants = [{"zero_stage": number, "gradient_accumulation_steps": 2} for number in range(4)]
    for option in ("offload_optimizer", "offload_parameters"):
        variants.append(variants[-1] | {option: True})
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(lambda settings: simulated(SMALL, None, settings), variants))


@pytest.fixture(scope="module")
def sequence_parallel():
    """Training, then sampling."""
    settings = {"zero_stage": 3, "sequence_parallel_shards": 4}
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(lambda sampling: simulated(UNEVEN, sampling, settings), (None, {})))


def collectives(report):
    return {name for name in report.kernels if name.startswith(("All", "ReduceScatter"))}


def test_peak_memory_falls_from_stage_to_stage_and_with_offload(stages):
    peaks = [report.peak_gib for report in stages[:5]]
    assert all(later < 0.95 * earlier for earlier, later in pairwise(peaks)), peaks


def test_each_stage_uses_native_collectives(stages):
    assert collectives(stages[0]) == {"AllReduce"}
    for report in stages[1:]:
        assert collectives(report) == {"AllReduce", "ReduceScatter", "AllGather"}
        assert report.kernels["AllReduce"] == 1  # the gradient's norm


def test_no_gradient_stays_on_the_card_between_updates(stages):
    """A parameter has 2 bytes in the network and 12 in the optimizer; a kept gradient would add 4 to both stages."""
    assert stages[1].held_gib / stages[0].held_gib == pytest.approx((2 + 12 / 8) / 14, rel=0.05)


def test_gradients_travel_in_buckets(stages):
    assert stages[0].kernels["AllReduce"] == stages[1].kernels["ReduceScatter"] <= 4


def test_offload_takes_the_optimizer_and_then_the_weights_off_the_card(stages):
    plain, optimizer, both = stages[3:]
    assert any("Adam" in name for name in plain.kernels) and not any("Adam" in name for name in optimizer.kernels)
    assert optimizer.held_gib < plain.held_gib / 2 and both.held_gib < optimizer.held_gib / 2
    assert both.peak_gib <= optimizer.peak_gib


def test_sequence_parallelism_switches_axes_natively(sequence_parallel):
    training, sampling = sequence_parallel
    assert collectives(training) == {"AllToAll", "AllGather", "ReduceScatter", "AllReduce"}
    assert training.kernels["AllReduce"] == len(UNEVEN)  # the gradient's norm
    assert collectives(sampling) == {"AllToAll", "AllGather"}
