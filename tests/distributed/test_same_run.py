"""However the work is divided, the run is the one that a single process makes."""

import json
from itertools import islice

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

from mindone_opensora.config.load import Layer, resolve
from mindone_opensora.data.batching import Batcher, Cursor
from mindone_opensora.data.cache.files import CacheFiles
from mindone_opensora.data.cache.store import shard_rows
from mindone_opensora.data.inspection import load_dataset
from mindone_opensora.families.opensora.options import OpenSoraConfig
from mindone_opensora.training.metrics import VALIDATION_FILE, read_metrics
from mindone_opensora.weights.run import checkpoint_path
from tests.distributed.conftest import FURTHER, VARIANTS
from tests.distributed.jobs import (
    MIDWAY,
    STEPS,
    TOLERANCE,
    TRAINING,
    assert_equivalent,
    assert_identical,
    logged,
    saved_steps,
    state_of,
)
from tests.distributed.one_layer import WIDTH

pytestmark = pytest.mark.slow


def test_the_reference_run_clips_moves_its_weights_and_mixes_buckets(one_process):
    whole = one_process / "whole"
    assert min(logged(whole, "grad_norm")) > 2 * TRAINING["max_grad_norm"]
    assert np.abs(state_of(whole, STEPS)["weights"] - state_of(whole, MIDWAY)["weights"]).mean() > 20 * TOLERANCE
    config = resolve(OpenSoraConfig, [Layer("", TRAINING)])
    batcher = Batcher(load_dataset(config.data, state_folder=whole), config.data, config.run.seed, 2)
    updates = list(islice(batcher.updates(Cursor()), STEPS))
    assert any(len({micro.bucket for micro in update.micro_batches}) == 2 for update in updates)
    assert updates[MIDWAY - 1].next.index > 0 and updates[-1].next.epoch == 1


@pytest.mark.parametrize("variant", [name for name in VARIANTS if name not in FURTHER])
def test_two_msrun_nodes_match_one_process(two_nodes, one_process, variant):
    assert_equivalent(two_nodes / variant, one_process / "whole")
    validated = {2, 4} if variant == "stage3" else set()  # each is saved if it is the best so far
    assert set(saved_steps(two_nodes / variant)) - validated == {MIDWAY, STEPS}


@pytest.mark.parametrize("variant", FURTHER)
def test_the_other_stages_match_one_process(further_stages, one_process, variant):
    assert_equivalent(further_stages / variant, one_process / "whole")


def test_two_data_by_two_sequence_ranks_that_share_the_vae_match_one_process(four_ranks, one_process):
    assert_equivalent(four_ranks / "two-by-two", one_process / "whole")


def test_two_data_by_two_sequence_ranks_at_stage_3_match_one_process(four_ranks, one_process):
    assert_equivalent(four_ranks / "two-by-two-stage3", one_process / "whole")


def test_only_the_first_rank_tells_what_all_ranks_know(two_nodes):
    assert "Leaving out clips/empty.mp4" in two_nodes.said("stage0") and "Saved" in two_nodes.said("stage0")
    assert two_nodes.said("stage2", rank=1) == ""


def pictures(folder, pattern="000-*.png"):
    return np.stack([np.asarray(Image.open(path), int) for path in sorted(folder.glob(pattern))])


def test_ranks_share_a_prompt_file_and_make_the_same_videos(under_mpirun, one_process):
    shared, alone = (pictures(job / "sample", "*.png") for job in (under_mpirun, one_process))
    assert len(shared) == 15 and np.abs(shared - alone).max() <= 1
    assert [len(under_mpirun.report("sample", rank)["result"]) for rank in range(2)] == [2, 1]
    assert (under_mpirun / "sample" / "index.html").read_text().count("<figure>") == 3


def test_sharded_ranks_validate_and_preview_as_one_process_does(two_nodes, one_process):
    sharded, alone = two_nodes / "stage3", one_process / "begun"
    losses, expected = (read_metrics(folder / VALIDATION_FILE) for folder in (sharded, alone))
    assert [entry["step"] for entry in losses] == [0, 2, 4, STEPS]
    for ours, theirs in zip(losses[:2], expected[:2], strict=True):
        assert ours["val_loss"] == pytest.approx(theirs["val_loss"], rel=TOLERANCE)
    assert losses[0]["val_loss"] != losses[1]["val_loss"]
    previews = sorted(path.parent.name for path in sharded.glob("previews/*/000.mp4"))
    assert previews == [f"step-{step:08d}" for step in (0, 2, 4, STEPS)]


@pytest.mark.parametrize("name", ["sample", "halves"], ids=["more replicas than prompts", "split guidance"])
def test_sequence_parallel_sampling_with_a_reference(four_ranks, one_process, name):
    shared, alone = four_ranks / name, one_process / "sample"
    (latents,), (expected,) = ([np.load(path) for path in folder.rglob("000-*.npy")] for folder in (shared, alone))
    np.testing.assert_allclose(latents, expected, rtol=0, atol=TOLERANCE * np.abs(expected).max())
    assert json.loads((shared / "000-a.json").read_text())["computed_steps"] == 3
    assert len(pictures(shared)) == 5 and np.abs(pictures(shared) - pictures(alone)).max() <= 1
    assert [len(four_ranks.report(name, rank)["result"]) for rank in range(4)] == [1, 0, 0, 0]


def entries_of(cache):
    return sorted(number for rows in shard_rows(CacheFiles(cache)).values() for number in rows["number"].tolist())


def test_ranks_divide_the_filling_of_a_cache(under_mpirun, one_process, cached):
    shares = [under_mpirun.report("cache", rank)["result"]["latents_written"] for rank in range(2)]
    assert min(shares) > 0 and sum(shares) == one_process.report("cache")["result"]["latents_written"]
    entries, expected = (entries_of(folder) for folder in (under_mpirun / "cache", *cached.values()))
    assert entries == expected


def test_a_clip_that_fails_on_one_rank_of_a_sequence_group_is_replaced_on_all(under_mpirun):
    assert "the mount timed out" in under_mpirun.said("flaky-on-one", rank=0)
    assert_identical(under_mpirun / "flaky-on-one", under_mpirun / "flaky-on-all")


def test_stage_3_splits_a_weight_that_the_ranks_do_not_divide(under_mpirun):
    split = under_mpirun / "uneven-stage3"
    assert_equivalent(split, under_mpirun / "uneven-stage0")
    pieces = load_file(checkpoint_path(split, STEPS) / "weights-00001.safetensors")
    assert f"denoiser/weights/weight@{(WIDTH**2 + 1) // 2}" in pieces
