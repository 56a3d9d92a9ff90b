"""Signals from outside, to jobs that run the real command line."""

import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from mindone_opensora.parallel.launcher import free_port
from tests.distributed import jobs
from tests.distributed.jobs import HANG_SECONDS, LAUNCH, logged, output_of, saved_steps, started, wait_until
from tests.flags import overridden

pytestmark = pytest.mark.slow


@pytest.fixture
def endless(tmp_path):
    options = [f"--csv_path={jobs.TABLE}", f"--output_path={tmp_path}/my run", "--device_target=CPU"]
    options += ["--train_steps=100000", "--ckpt_save_steps=None"]
    return ["python", "-m", "tests.distributed.one_layer", "train", "-c", str(jobs.TINY), *options]


def processes_in(folder):
    """Those of this test's job, which alone has the folder in its command line."""
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            if os.fsencode(f"--output_path={folder}/") in path.read_bytes():
                found.append(int(path.parent.name))
    return found


def wait_for_a_step(processes, folder):
    wait_until(lambda: logged(folder / "my run", "step"), processes, folder)


def assert_saved_its_last_step(folder):
    assert saved_steps(folder / "my run") == logged(folder / "my run", "step")[-1:], output_of(folder)


@pytest.mark.parametrize("launcher", ["msrun", pytest.param("mpirun", marks=pytest.mark.long)])
def test_sigterm_to_the_launch_script_saves_and_leaves_no_process(tmp_path, endless, launcher):
    with started([([LAUNCH, "--launcher", launcher, "--ranks_per_node=2", *endless], {})], tmp_path) as (script,):
        wait_for_a_step([script], tmp_path)
        script.terminate()
        assert script.wait(HANG_SECONDS) == 128 + signal.SIGTERM
    assert_saved_its_last_step(tmp_path)
    assert not processes_in(tmp_path)


@pytest.mark.long
def test_sigterm_to_msrun_itself_makes_its_ranks_save_and_stop(tmp_path, endless):
    options = ["--worker_num=2", "--local_worker_num=2", f"--master_port={free_port()}", "--join", "True"]
    with started([(["msrun", *options, *endless], {})], tmp_path) as (msrun,):
        wait_for_a_step([msrun], tmp_path)
        msrun.terminate()
        try:
            wait_until(lambda: not processes_in(tmp_path), [], tmp_path)
        finally:
            os.killpg(msrun.pid, signal.SIGKILL)  # its `tail` processes
    assert_saved_its_last_step(tmp_path)


def test_a_killed_rank_ends_the_others_with_a_message(tmp_path, endless):
    with started(jobs.bare_variables(2)(overridden([*endless, "--ckpt_save_steps=1"])), tmp_path) as processes:
        wait_until(lambda: saved_steps(tmp_path / "my run"), processes, tmp_path)
        processes[1].kill()
        assert [process.wait(HANG_SECONDS) for process in processes] == [1, -signal.SIGKILL, 1]
    assert "error: Another process of this job died" in output_of(tmp_path)
    assert "worker 1 is the first one timed out" in output_of(tmp_path)
    assert jobs.state_of(tmp_path / "my run", saved_steps(tmp_path / "my run")[-1])["exp_avg"].any()


@pytest.mark.long
def test_a_job_that_is_killed_in_a_save_and_in_a_validation_resumes_to_the_undisturbed_result(tmp_path):
    command = [sys.executable, str(jobs.ROOT / "tools/soak_kill.py"), "--kills=2"]
    with started(jobs.alone(command), tmp_path) as (soak,):
        assert soak.wait(HANG_SECONDS) == 0, output_of(tmp_path)
    assert "save 1, validation 1" in output_of(tmp_path) and "the run equals" in output_of(tmp_path)
