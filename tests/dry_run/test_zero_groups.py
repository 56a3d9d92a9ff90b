"""Rank 0 of 64 in the Ascend dry run, with two of Wan 14B's blocks and ZeRO-3 in groups of 8."""

import pytest

from mindone_opensora.backend import standins
from mindone_opensora.commands.dry_run import dry_run
from mindone_opensora.config.benchmarks import sizes_only
from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.planning.setup import NOTHING, Setup
from mindone_opensora.training.objectives.objective import open_objective

pytestmark = [
    *(pytest.mark.slow, pytest.mark.long),
    pytest.mark.skipif(bool(standins.obstacle()), reason=str(standins.obstacle())),
]

SHAPE, RANKS = BatchShape(1, 81, 480, 832), 64
SETTINGS = {"transformer": {"num_layers": 2}, "dynamic_shapes": False, "sequence_parallel_shards": 2}


def config_of(batches):
    return sizes_only("wan/2.1-t2v-14b-full", **SETTINGS, zero_group_size=8, gradient_accumulation_steps=batches)


@pytest.fixture(scope="module")
def reports():
    return {batches: dry_run(config_of(batches), [SHAPE], RANKS, kept=NOTHING) for batches in (1, 2)}


def test_a_batch_stays_within_the_node_and_only_the_update_leaves_it(reports):
    one, two = (reports[batches].collectives for batches in (1, 2))
    assert one.keys() == {"sequence_0_1", "zero_0_7", "copies_0_56", "hccl_world_group"}
    assert one["hccl_world_group"] == two["hccl_world_group"] == {"AllReduce": 1}  # the gradient's norm
    assert one["copies_0_56"] == two["copies_0_56"] and one["copies_0_56"].keys() == {"ReduceScatter", "AllGather"}
    assert (two["zero_0_7"] - one["zero_0_7"]).keys() == {"ReduceScatter", "AllGather"}


def test_plan_knows_what_stays_on_the_card_and_allows_for_the_peak(reports):
    config, report = config_of(2), reports[2]
    memory, setup = open_objective(config).memory([SHAPE]), Setup.of(config, RANKS)
    print(f"Peak {report.peak_gib:.2f} GiB, and plan says {memory.peak_gib(SHAPE, setup):.2f}")
    assert memory.state_bytes(setup) / 2**30 == pytest.approx(report.held_gib, rel=0.2)  # some layers stay in fp32
    assert report.peak_gib < memory.peak_gib(SHAPE, setup)  # tools/bench_memory.py compares them at full depth
