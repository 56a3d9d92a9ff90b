"""A run that was stopped goes on as if it had not been."""

import pytest

from tests.distributed.jobs import MIDWAY, STEPS, assert_equivalent, assert_identical, logged, saved_steps

pytestmark = pytest.mark.slow


def test_a_new_process_continues_bit_for_bit_and_validation_changes_nothing(new_process, one_process):
    """The first part had fewer train_steps, and it alone validated and drew previews."""
    assert f"Resuming at step {MIDWAY}" in new_process.said("continued")
    assert_identical(new_process / "continued", one_process / "whole")


def test_sharded_ranks_continue_bit_for_bit_from_the_newest_whole_checkpoint(under_mpirun, two_nodes):
    folder = under_mpirun / "continued"
    assert f"Passing over step-{STEPS:08d}: Rank 1 failed" in under_mpirun.said("continued")
    assert_identical(folder, two_nodes / "stage3")
    assert len(list(folder.glob("checkpoints/damaged-*"))) == 1


@pytest.mark.parametrize(("job", "ranks"), [("new_process", 1), pytest.param("four_ranks", 4, marks=pytest.mark.long)])
def test_a_save_from_two_ranks_continues_on_other_ranks_and_another_stage(request, one_process, job, ranks):
    resumed = request.getfixturevalue(job)
    assert_equivalent(resumed / "from-two", one_process / "whole", first=MIDWAY + 1)
    assert f"2 rank(s) is divided anew among {ranks}" in resumed.said("from-two")
    assert "zero_stage was 3" in resumed.said("from-two")


def test_a_smaller_table_is_refused_and_then_begins_a_new_epoch_if_accepted(under_mpirun):
    for rank in range(2):
        assert "clips or captions differ" in under_mpirun.report("smaller", rank)["error"]
    assert "a new epoch begins" in under_mpirun.said("accepted")
    assert logged(under_mpirun / "accepted", "epoch") == [1]
    assert saved_steps(under_mpirun / "accepted") == [MIDWAY + 1]


def test_saving_by_minutes_and_pruning(under_mpirun):
    assert sorted(path.name for path in (under_mpirun / "by-minutes" / "checkpoints").iterdir()) == [
        "step-00000002",
        "step-00000003",
    ]
