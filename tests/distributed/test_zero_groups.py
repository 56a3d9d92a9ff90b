"""ZeRO within each of two hosts of two ranks makes the run that one process makes."""

import math
from collections import Counter

import pytest
from safetensors.numpy import load_file

from mindone_opensora.training.metrics import VALIDATION_FILE, read_metrics
from mindone_opensora.weights.run import Checkpoint, checkpoint_path
from tests.distributed import jobs
from tests.distributed.hosts import on_hosts, two_hosts
from tests.distributed.jobs import MIDWAY, STEPS, TABLE, TOLERANCE, TRAINING, Job, assert_equivalent, assert_identical
from tests.distributed.one_layer import WIDTH

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("zero-groups")]

GROUPS = {"zero_group_size": 2}
LAYER = {"one_layer": True, "gradient_accumulation_steps": 2}
ALONE = LAYER | {"gradient_accumulation_steps": 8}
VALIDATED = {"val_csv_path": str(TABLE), "val_steps": 2, "val_batches": 1, "ckpt_max_keep": 9}
VARIANTS = {
    "stage2": GROUPS | {"zero_stage": 2},
    "stage3": GROUPS | {"zero_stage": 3} | VALIDATED,
    "offloaded": GROUPS | {"zero_stage": 3, "offload_optimizer": True, "offload_parameters": True},
}
FURTHER = {"stage1": GROUPS | {"zero_stage": 1}, "groups-of-one": {"zero_group_size": 1, "zero_stage": 3}}


def midway(folder):
    return checkpoint_path(folder, MIDWAY)


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("alone"))
    job.train("whole", **ALONE, **VALIDATED)
    return job.run(jobs.alone) / "whole"


@pytest.fixture(scope="module")
def grouped(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("grouped"))
    for name, settings in VARIANTS.items():
        job.train(name, **LAYER, **settings)
    job.train("continued", resume=midway(job.folder / "stage3"), **LAYER, **VARIANTS["stage3"])
    with two_hosts() as hosts:
        return job.run(on_hosts(hosts, 2))


@pytest.fixture(scope="module")
def further(tmp_path_factory, alone, grouped):
    job = Job(tmp_path_factory.mktemp("further"))
    for name, settings in FURTHER.items():
        job.train(name, **LAYER, **settings)
    job.train("from-alone", resume=midway(alone), **LAYER, **GROUPS, zero_stage=3)
    job.train("one-group", resume=midway(grouped / "stage3"), **LAYER, zero_stage=3)
    fault = {"kind": "infinite_batch", "rank": 3, "at": [3]}
    job.train("skip", fault, **LAYER, **VARIANTS["stage2"])
    with two_hosts() as hosts:
        return job.run(on_hosts(hosts, 2))


@pytest.mark.parametrize("variant", VARIANTS)
def test_it_accumulates_clips_and_averages_as_one_process(grouped, alone, variant):
    assert min(jobs.logged(alone, "grad_norm")) > TRAINING["max_grad_norm"]
    assert_equivalent(grouped / variant, alone)


def test_it_validates_the_average_as_one_process(grouped, alone):
    ours, theirs = ([e["val_loss"] for e in read_metrics(run / VALIDATION_FILE)] for run in (grouped / "stage3", alone))
    assert ours == pytest.approx(theirs, rel=TOLERANCE) and len(set(ours)) == 4


@pytest.mark.parametrize("variant", ["stage2", "stage3"])
def test_all_ranks_share_the_saving_and_no_value_is_saved_twice(grouped, variant):
    checkpoint, saved = Checkpoint(checkpoint_path(grouped / variant, STEPS)), Counter()
    for name in checkpoint.files():
        for key, values in load_file(checkpoint.path / name).items():
            saved[key.partition("@")[0]] += len(values)
    shapes = checkpoint.record["objectives"]["denoiser"]["shapes"]
    slots = ("weights", "ema", "exp_avg", "exp_avg_sq")
    assert saved == {f"denoiser/{slot}/{name}": math.prod(shapes[name]) for slot in slots for name in shapes}
    assert len(checkpoint.files("exp_avg")) == 4


def test_the_second_rank_of_the_first_host_holds_the_second_half_of_a_weight(grouped):
    pieces = load_file(checkpoint_path(grouped / "stage3", STEPS) / "weights-00001.safetensors")
    assert f"denoiser/weights/weight@{(WIDTH**2 + 1) // 2}" in pieces


def test_it_resumes_bit_for_bit(grouped):
    assert_identical(grouped / "continued", grouped / "stage3", first=MIDWAY + 1)


@pytest.mark.long
def test_a_resume_may_change_the_groups_and_the_ranks(grouped, further, alone, tmp_path):
    job = Job(tmp_path)
    job.train("to-alone", resume=midway(grouped / "stage3"), **ALONE)
    for folder in (job.run(jobs.alone) / "to-alone", further / "from-alone", further / "one-group"):
        assert_equivalent(folder, alone, first=MIDWAY + 1)
    assert "zero_group_size was 2 and is None" in further.said("one-group")


@pytest.mark.long
def test_an_overflow_on_one_host_makes_both_skip_the_update(further):
    assert [bool(each) for each in jobs.logged(further / "skip", "skipped")] == [False, True, False, False, False]


@pytest.mark.long
@pytest.mark.parametrize("variant", FURTHER)
def test_groups_that_split_nothing_make_the_same_run_and_stage_1_says_so(further, alone, variant):
    assert_equivalent(further / variant, alone)
    assert ("zero_group_size has no effect" in further.said(variant)) == (variant == "stage1")
