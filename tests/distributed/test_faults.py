"""What goes wrong on one rank is handled by all."""

import signal

import pytest

from mindone_opensora.training.metrics import SKIPPED_FILE, read_metrics
from tests.distributed.jobs import assert_same_state, logged, output_of, saved_steps, state_of

pytestmark = pytest.mark.slow


def test_all_ranks_skip_an_update_that_is_not_finite_on_one(under_mpirun):
    folder = under_mpirun / "skip"
    assert logged(folder, "skipped") == [None, True, None]
    assert_same_state(state_of(folder, 2), state_of(folder, 1))
    assert all((state_of(folder, 3)[slot] != values).any() for slot, values in state_of(folder, 2).items())
    clips = logged(folder, "clips")[1]
    assert 0 < len(clips) < logged(folder, "samples")[1]
    assert all(clip in under_mpirun.said("skip").partition("Skipped step 2")[2] for clip in clips)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_streak_of_them_stops_the_run(under_mpirun, rank):
    assert "not finite in 2 updates in a row, last on clips/" in under_mpirun.report("streak", rank)["error"]


@pytest.mark.parametrize(("scenario", "cause"), [("broken", "no longer finite"), ("full", "File too large")])
def test_a_failed_save_tells_every_rank_why_and_leaves_the_only_checkpoint(under_mpirun, scenario, cause):
    errors = [under_mpirun.report(scenario, rank)["error"] for rank in range(2)]
    assert cause in errors[1] and errors[0] == f"Rank 1 failed: {errors[1]}"
    folder = under_mpirun.folder / scenario
    assert [path.name for path in (folder / "checkpoints").iterdir()] == ["step-00000001"]
    assert state_of(folder, 1)["exp_avg"].any()


@pytest.mark.parametrize(
    ("scenario", "cause", "undisturbed"),
    [
        ("lost-entry", "cache entry is missing", "uneven-stage3"),
        ("lost-entry-shared", "cache entry is missing", None),
        ("no-memory", "Out of memory", None),
        ("bad-validation", "a fault in the validation", "uneven-stage0"),
    ],
)
def test_all_ranks_save_before_a_fault_on_one_ends_the_job(under_mpirun, scenario, cause, undisturbed):
    assert all(cause in under_mpirun.report(scenario, rank)["error"] for rank in range(2))
    assert saved_steps(under_mpirun.folder / scenario) == [2]
    if undisturbed:
        resumed = under_mpirun / f"{scenario}-resumed"
        assert logged(resumed, "step") == [3, 4, 5]
        assert_same_state(state_of(resumed, 5), state_of(under_mpirun / undisturbed, 5))


def test_the_clips_that_any_rank_replaced_are_listed_once(under_mpirun):
    assert all("Replacing gone" in under_mpirun.said("gone", rank) for rank in range(2))
    listed = read_metrics(under_mpirun / "gone" / SKIPPED_FILE)
    assert sorted(entry["clip"] for entry in listed) == ["gone0.mp4", "gone1.mp4", "gone2.mp4"]


def test_ranks_that_would_compile_different_graphs_are_refused(under_mpirun):
    assert "all ranks must run one graph" in under_mpirun.report("static")["error"]


def test_sigterm_on_one_rank_makes_all_save_and_stop_at_the_same_step(under_mpirun):
    assert [under_mpirun.report("stopped", rank)["result"] for rank in range(2)] == [signal.SIGTERM] * 2
    assert saved_steps(under_mpirun / "stopped") == [2]
    assert logged(under_mpirun / "stopped", "step") == [1, 2]


def test_a_killed_decoder_is_reported_with_its_signal_and_its_clip(four_ranks):
    """It is replaced, and test_same_run.py shows that this run is unchanged."""
    said = four_ranks.said("two-by-two", rank=1)
    assert "While reading clips/" in said and "killed by SIGKILL" in said


def test_a_rank_that_runs_out_of_memory_names_the_bucket_and_ends_the_job(four_ranks):
    error = four_ranks.report("lone-failure", rank=2)["error"]
    assert "Out of memory on a batch of " in error and " in the bucket " in error and "use_recompute" in error
    assert all(four_ranks.statuses) and four_ranks.statuses[2] == 2
    assert "worker 2 is the first one timed out" in output_of(four_ranks.folder)
    assert saved_steps(four_ranks.folder / "lone-failure") == [1]
