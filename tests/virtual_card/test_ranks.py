"""Two virtual cards make the run that one makes, through HCCL's own collectives and under both launchers."""

import shutil

import numpy as np
import pytest

from tests.distributed import jobs
from tests.distributed.conftest import VARIANTS
from tests.distributed.jobs import MIDWAY, STEPS, TRAINING, Job, assert_equivalent, assert_identical, state_of
from tests.virtual_card.cards import ON_THE_CARD, assert_follows, cards, relative_error

pytestmark = [*ON_THE_CARD, pytest.mark.long]
CARD = {"device_target": "Ascend"}
SPLITS = {name: VARIANTS[name] for name in ("stage3-offload", "stage0", "stage1-offload", "stage2")}
SPLITS["sequence"] = {"sequence_parallel_shards": 2, "gradient_accumulation_steps": 2, "zero_stage": 1}


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """Ranks sum the norm in another order. Clipping by it could tip a weight's rounding to bf16, so it is off."""
    return CARD | {"max_grad_norm": None, "cache_folder": tmp_path_factory.mktemp("cache")}


@pytest.fixture(scope="module")
def one_card(tmp_path_factory, shared):
    job = Job(tmp_path_factory.mktemp("one_card"))
    job.add("cache", "cache", TRAINING | shared)
    job.train("whole", gradient_accumulation_steps=2, **shared)
    job.train("offloaded", gradient_accumulation_steps=2, offload_optimizer=True, **shared)
    job.train("one_layer", gradient_accumulation_steps=2, one_layer=True, **CARD)
    return job.run(cards(1))


@pytest.fixture(scope="module")
def under_msrun(tmp_path_factory, shared, one_card):
    job = Job(tmp_path_factory.mktemp("under_msrun"))
    for name, settings in SPLITS.items():
        job.train(name, **shared, **settings)
    job.train("one_layer", one_layer=True, **CARD)
    job.train("own-gradient", {"kind": "own_gradient", "rank": 1, "at": [2]}, one_layer=True, **CARD)
    return job.run(cards(2))


@pytest.fixture(scope="module")
def under_mpirun(tmp_path_factory, shared, under_msrun):
    job = Job(tmp_path_factory.mktemp("under_mpirun"))
    shutil.copytree(under_msrun / "stage3-offload", job.folder / "continued")
    shutil.rmtree(job.folder / f"continued/checkpoints/step-{STEPS:08d}")
    job.train("continued", resume="auto", **shared, **SPLITS["stage3-offload"])
    job.train("no-reduction", {"kind": "no_reduction", "rank": 1, "at": [2]}, one_layer=True, **CARD)
    return job.run(cards(2, "mpirun", "--trace"), ends_well=False)


@pytest.mark.parametrize("split", ["stage0", "stage1-offload", "stage2"])
def test_stages_that_sum_in_fp32_match_one_card(under_msrun, one_card, split):
    """The host's AdamW and the card's can differ in a last digit, which tips a weight's rounding to bf16."""
    assert_equivalent(under_msrun / split, one_card / ("offloaded" if "offload" in split else "whole"))


@pytest.mark.parametrize("split", ["stage1-offload", "stage3-offload", "sequence"])
def test_splits_that_round_differently_match_one_card_within_bf16(under_msrun, one_card, split):
    """In fp32 they match as closely as the others; test_everything.py shows that."""
    assert_follows(under_msrun / split, one_card / "whole", loss=0.002, norm=0.01)
    moments, expected = (state_of(run, STEPS)["exp_avg"] for run in (under_msrun / split, one_card / "whole"))
    assert relative_error(moments, expected) < 0.02


def test_mpirun_resumes_bit_for_bit_from_the_compile_cache(under_mpirun, under_msrun):
    said = under_mpirun.said("continued")
    assert f"Resuming at step {MIDWAY}" in said and "Reusing the compiled graph" in said
    assert_identical(under_mpirun / "continued", under_msrun / "stage3-offload")


def test_stage_3_gathers_weights_in_bf16_and_sums_their_gradients_in_fp32(under_mpirun):
    printed = (under_mpirun.folder / "output.log").read_text()
    assert "AllGather bfloat16" in printed and "ReduceScatter float32" in printed
    assert "ReduceScatter bfloat16" not in printed


def test_a_rank_that_keeps_its_own_gradient_is_caught(under_msrun, one_card):
    assert_equivalent(under_msrun / "one_layer", one_card / "one_layer")
    assert np.isfinite(jobs.logged(under_msrun / "own-gradient", "loss")).all()
    with pytest.raises(AssertionError):
        assert_equivalent(under_msrun / "own-gradient", one_card / "one_layer")


def test_a_rank_that_leaves_out_the_reduction_is_named(under_mpirun):
    printed = (under_mpirun.folder / "output.log").read_text()
    assert any(under_mpirun.statuses) and "rank 0 calls AllReduce" in printed and "rank 1 calls AllGather" in printed
