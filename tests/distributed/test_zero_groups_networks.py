"""The families' own networks with ZeRO within each of two hosts of two ranks, against one process."""

import numpy as np
import pytest

from tests.conformance.cases import OFFLOADED, SHARED, TWICE, Case
from tests.distributed import jobs
from tests.distributed.hosts import on_hosts, two_hosts
from tests.distributed.jobs import STEPS, TRAINING, Job, assert_equivalent, logged, state_of
from tests.everyday import pair_of_experts

pytestmark = [pytest.mark.slow, pytest.mark.long]

GROUPS = {"zero_group_size": 2, "zero_stage": 3}
RECOMPUTED = GROUPS | {"use_recompute": True}
FOUR_TIMES = {"gradient_accumulation_steps": 4}
# Each takes four batches for an update.
SPLITS = {
    "data": RECOMPUTED,
    "sequence-within": RECOMPUTED | SHARED | TWICE,
    "sequence-across": GROUPS | FOUR_TIMES | {"zero_stage": 2, "sequence_parallel_shards": 4},
}


def on_two_hosts(job):
    with two_hosts() as hosts:
        return job.run(on_hosts(hosts, 2))


def assert_same_run(folder, expected):
    gap = np.abs(np.array(logged(folder, "grad_norm"), float) / np.array(logged(expected, "grad_norm"), float) - 1)
    weights, wanted = (state_of(run, STEPS)["weights"] for run in (folder, expected))
    print(f"{folder.name}: norms differ by {np.nanmax(gap):.1e}, and weights by {np.abs(weights - wanted).max():.1e}")
    assert_equivalent(folder, expected)


@pytest.mark.xdist_group("zero-groups-sequence")
def test_full_training_with_and_without_sequence_parallelism(tmp_path_factory):
    alone, split = (Job(tmp_path_factory.mktemp(name)) for name in ("alone", "split"))
    cached = {"cache_folder": alone.folder / "cache"}
    alone.add("cache", "cache", TRAINING | cached | GROUPS)  # one process fills it, with the cluster's config
    alone.train("whole", **FOUR_TIMES, **cached)
    for name, settings in SPLITS.items():
        split.train(name, **settings, **cached)
    alone.run(jobs.alone)
    on_two_hosts(split)
    for name in SPLITS:
        assert_same_run(split / name, alone / "whole")


@pytest.mark.xdist_group("zero-groups-adapters")
def test_a_frozen_model_that_streams_from_the_host_or_serves_a_student_and_its_critic(tmp_path):
    case = Case("wan", tmp_path)
    alone, split = case.job("alone"), case.job("split")
    case.train(alone, "whole", train_steps=1, **case.cached)
    for name, settings, own in (("lora", case.lora(), OFFLOADED), ("student", case.student(), {"use_recompute": True})):
        case.train(alone, name, **settings | FOUR_TIMES)
        case.train(
            split, name, patches=["small_shards"], **settings | GROUPS | own | {"gradient_accumulation_steps": 1}
        )
    alone.run(jobs.alone)
    on_two_hosts(split)
    for name in ("lora", "student"):
        assert_same_run(split / name, alone / name)


@pytest.mark.xdist_group("zero-groups-experts")
def test_two_experts_that_take_turns_in_one_network(tmp_path_factory):
    alone, split = (Job(tmp_path_factory.mktemp(name), ["small_shards"]) for name in ("alone", "split"))
    pair_of_experts(alone.folder / "pair")
    settings = {"family": "wan", "model_path": alone.folder / "pair", "expert": "both", "lora_rank": 2}
    settings |= {"max_lost_share": 1}
    settings |= {"csv_path": jobs.TABLE, "image_size": [16, 32], "num_frames": 1, "device_target": "CPU"}
    settings |= {"train_steps": STEPS, "optim_eps": 1e-6, "start_learning_rate": 1e-3, "use_ema": True}
    alone.add("run", "train", settings | FOUR_TIMES)
    split.add("run", "train", settings | GROUPS)
    alone.run(jobs.alone)
    assert_same_run(on_two_hosts(split) / "run", alone / "run")
