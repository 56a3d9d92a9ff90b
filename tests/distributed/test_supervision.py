"""launch.sh with real watchers and toy ranks, under mpirun and on two nodes with a stand-in for msrun."""

import os
import signal
import sys
from pathlib import Path

import pytest

from mindone_opensora.parallel.launcher import free_port
from tests.distributed.jobs import HANG_SECONDS, LAUNCH, environment, started, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("supervision")]
TOY = [sys.executable, str(Path(__file__).with_name("toy_rank.py"))]
MSRUN = f"""#!{sys.executable}
import os, subprocess, sys
flags = dict(word.split("=") for word in sys.argv[1:8])
os.makedirs(flags["--log_dir"])
with open(flags["--log_dir"] + "/worker.log", "w") as log:
    variables = os.environ | {{"MS_ROLE": "MS_WORKER", "MS_NODE_ID": flags["--node_rank"]}}
    sys.exit(bool(subprocess.call(sys.argv[8:], env=variables, stderr=log, start_new_session=True)))
"""


def two_nodes(folder, *words):
    (folder / "msrun").write_text(MSRUN)
    (folder / "msrun").chmod(0o755)
    shared = ["--nodes=2", "--ranks_per_node=1", "--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    path = {"PATH": f"{folder}{os.pathsep}{environment()['PATH']}"}
    return [([LAUNCH, *shared, f"--node_rank={n}", f"--log_dir=logs{n}", *words], path) for n in range(2)]


def mpirun(_, *words):
    return [([LAUNCH, "--launcher=mpirun", "--ranks_per_node=2", *words], {})]


def ending(folder, processes):
    statuses = [process.wait(HANG_SECONDS) for process in processes]
    attempts = len(list(folder.glob("met-*-start-1")))
    return statuses, attempts, (folder / "output.log").read_text()


def outcome(folder, launch, *plan, options=("--max_restarts=4",)):
    with started(launch(folder, *options, *TOY, *plan), folder) as processes:
        return ending(folder, processes)


@pytest.mark.parametrize(("launch", "mishap"), [(two_nodes, "hang"), (mpirun, "freeze")])
def test_a_stuck_rank_is_named_with_its_stack_and_all_start_again(tmp_path, launch, mishap):
    options = ["--max_restarts=1", "--stuck_after=4"]
    statuses, attempts, said = outcome(tmp_path, launch, mishap, "nothing", options=options)
    assert not any(statuses) and attempts == 2, said
    assert "error: Rank 1 (process" in said and f"in {mishap}\n" in said and "error: Rank 0" not in said


@pytest.mark.long
def test_without_restarts_a_stuck_job_ends_on_all_nodes(tmp_path):
    statuses, attempts, said = outcome(tmp_path, two_nodes, "freeze", options=["--stuck_after=4"])
    assert (statuses, attempts) == ([1, 1], 1), said
    assert all("in freeze" in (tmp_path / f"logs{node}/failure.txt").read_text() for node in range(2))


def test_work_on_purpose_is_never_taken_for_stuck(tmp_path):
    plan = "compile_for_long+wait_for_a_decoder+wait_for_storage_in_a_child"
    statuses, _, said = outcome(tmp_path, mpirun, plan, options=["--stuck_after=4"])
    assert statuses == [0] and "is at work: Compiling..." in said, said


@pytest.mark.long
def test_a_failure_is_tried_again_only_after_a_new_checkpoint(tmp_path):
    statuses, attempts, said = outcome(tmp_path, mpirun, "kill", "lose_the_storage", "save+kill", "kill", "nothing")
    assert all(statuses) and attempts == 4 and "has failed in this way before" in said, said


@pytest.mark.parametrize(
    ("mishap", "reason"),
    [
        ("refuse", "the error would repeat"),
        ("exhaust_memory", "the error would repeat"),
        ("terminate", "asked to stop"),
    ],
)
def test_some_endings_are_final(tmp_path, mishap, reason):
    statuses, attempts, said = outcome(tmp_path, mpirun, mishap, "nothing")
    assert all(statuses) and attempts == 1 and reason in said, said


def test_a_mistake_on_the_command_line_is_final(tmp_path):
    command = ["python", "-m", "mindone_opensora", "train", "--no_such_option=1"]
    with started(mpirun(tmp_path, "--max_restarts=4", *command), tmp_path) as processes:
        statuses, _, said = ending(tmp_path, processes)
    assert statuses == [2] and "the error would repeat" in said and "Restart" not in said, said


@pytest.mark.parametrize("node", [0, 1])
def test_a_stop_on_either_node_ends_both_for_good(tmp_path, node):
    with started(two_nodes(tmp_path, "--max_restarts=4", *TOY, "work_until_stopped", "nothing"), tmp_path) as nodes:
        wait_until((tmp_path / "works").exists, nodes, tmp_path)
        nodes[node].terminate()
        statuses, attempts, said = ending(tmp_path, nodes)
    assert statuses[node] == 128 + signal.SIGTERM and statuses[1 - node] and attempts == 1, said
