"""The log names the rank that is slow, and not one that waits for it."""

import statistics

import pytest

from tests.distributed import jobs
from tests.distributed.jobs import DELAY_SECONDS, Job, logged

pytestmark = pytest.mark.slow
SLOWED = [3, 4, 5]  # the first updates also wait for the compiler and the decoders
SCENARIOS = {
    "card": ("slow_card", {}),
    "data": ("slow_batch", {"zero_stage": 2}),
    "host-stage2": ("slow_before_pass", {"zero_stage": 2}),
    "host-stage3": ("slow_before_pass", {"zero_stage": 3}),
    "host-sequence": ("slow_before_pass", {"sequence_parallel_shards": 2}),
}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    job, stills = Job(tmp_path_factory.mktemp("stragglers")), {"image_size": (32, 32), "num_frames": 1}
    for name, (kind, settings) in SCENARIOS.items():
        job.train(name, {"kind": kind, "rank": 1, "at": SLOWED}, one_layer=True, **stills, **settings)
    return job.run(jobs.mpirun(2))


@pytest.mark.parametrize("name", SCENARIOS)
def test_the_slowed_rank_is_named_with_its_delay(job, name):
    ranks, delays = (logged(job / name, key)[-len(SLOWED) :] for key in ("slowest_rank", "slowest_delay_s"))
    assert statistics.median(ranks) == 1 and statistics.median(delays) > DELAY_SECONDS / 2
