"""On two hosts, under default limits, a job that meets a mishap ends in the undisturbed run's checksums."""

import os
import re
import signal
import time
from contextlib import suppress

import pytest

from mindone_opensora.weights import run
from tests.distributed import hosts as network
from tests.distributed import jobs
from tests.distributed.jobs import HANG_SECONDS, logged, output_of, started, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.long]
STEPS = 8
RESTARTS = ["--max_restarts=3"]


@pytest.fixture
def hosts():
    with network.two_hosts() as made:
        yield made


def training(folder, plan=""):
    """It has no --resume."""
    options = [f"--csv_path={jobs.TABLE}", f"--output_path={folder}/run", "--device_target=CPU", "--depth=1"]
    options += [f"--train_steps={STEPS}", "--ckpt_save_steps=2", "--cpu_threads=1"]
    return ["python", "-m", "tests.distributed.mishaps", str(folder), plan, "train", "-c", str(jobs.TINY), *options]


def result_of(processes, folder):
    assert not any(process.wait(HANG_SECONDS) for process in processes), output_of(folder)
    checksums = run.Checkpoint(run.checkpoint_path(folder / "run", STEPS)).record["files"]
    return checksums, logged(folder / "run", "loss")


def said(folder):
    return (folder / "output.log").read_text(errors="replace")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    with network.two_hosts() as hosts, started(network.on_hosts(hosts)(training(folder)), folder) as processes:
        result_of(processes, folder)
    return folder


@pytest.fixture
def undisturbed(trained):
    return result_of([], trained)


def wait_for_its_name(processes, folder, mishap):
    wait_until((folder / f"{mishap}.began").exists, processes, folder)
    named = re.compile(rf"error: Rank 1 \(process \d+ on \S+\) is stuck.*?in {mishap}\n", re.DOTALL)
    wait_until(lambda: named.search(said(folder)) or said(folder).count("Restart 3"), processes, folder)
    assert named.search(said(folder)), output_of(folder)
    print(f"{mishap}: named after {time.time() - (folder / f'{mishap}.began').stat().st_mtime:.0f} s")


def cut_the_link(hosts, processes, folder, seconds):
    wait_until((folder / "wait_for_the_test.began").exists, processes, folder)
    hosts[1].set_link("down")
    (folder / "go-on").touch()
    time.sleep(seconds)
    hosts[1].set_link("up")


@pytest.mark.xdist_group("recovery-of-ranks")
def test_a_killed_rank_and_a_frozen_one(hosts, tmp_path, undisturbed):
    launch = network.on_hosts(hosts, options=RESTARTS)
    with started(launch(training(tmp_path, "0:4:kill,1:6:freeze")), tmp_path) as processes:
        wait_for_its_name(processes, tmp_path, "freeze")
        assert result_of(processes, tmp_path) == undisturbed
    assert "was killed" in (tmp_path / "logs0/failure.txt").read_text()
    assert "in freeze" in (tmp_path / "logs1/restart-1/failure.txt").read_text()
    assert len(list(tmp_path.glob("logs*/**/worker_*.log"))) == 6 and "error: Rank 0" not in said(tmp_path)


@pytest.mark.xdist_group("recovery-from-hangs")
def test_a_rank_that_hangs_in_python_and_one_that_hangs_in_native_code(hosts, tmp_path, undisturbed):
    launch = network.on_hosts(hosts, options=RESTARTS)
    with started(launch(training(tmp_path, "0:4:spin_in_python,1:7:hang_in_native_code")), tmp_path) as processes:
        wait_for_its_name(processes, tmp_path, "spin_in_python")
        wait_for_its_name(processes, tmp_path, "hang_in_native_code")
        assert result_of(processes, tmp_path) == undisturbed
    assert "error: Rank 0" not in said(tmp_path)


@pytest.mark.xdist_group("recovery-of-a-link")
def test_a_link_that_is_down_for_a_minute(hosts, tmp_path, undisturbed):
    launch = network.on_hosts(hosts, options=RESTARTS)
    with started(launch(training(tmp_path, "0:4:wait_for_the_test")), tmp_path) as processes:
        cut_the_link(hosts, processes, tmp_path, 60)
        assert result_of(processes, tmp_path) == undisturbed


@pytest.mark.xdist_group("suspension")
def test_a_job_that_is_suspended_as_a_whole_goes_on(hosts, tmp_path, undisturbed):
    def send(number):
        for process in hosts[0].processes() + hosts[1].processes():
            with suppress(ProcessLookupError):
                os.kill(process, number)

    with started(network.on_hosts(hosts)(training(tmp_path, "0:4:wait_for_the_test")), tmp_path) as processes:
        wait_until((tmp_path / "wait_for_the_test.began").exists, processes, tmp_path)
        send(signal.SIGSTOP)
        (tmp_path / "go-on").touch()
        time.sleep(80)
        send(signal.SIGCONT)
        assert result_of(processes, tmp_path) == undisturbed


@pytest.mark.xdist_group("recovery-of-ranks")
def test_sampling_makes_the_rest_after_a_rank_is_killed(hosts, tmp_path, trained):
    command = ["python", "-m", "tests.distributed.mishaps", str(tmp_path), "0:2:kill", "sample", "--device_target=CPU"]
    command += [f"--ckpt_path={trained}/run", f"--output_path={tmp_path}/samples", "--sampling_steps=2"]
    command += ["--image_size", "24", "24", "--num_frames=1", "--save_format=png", "--captions", *"abcd"]
    with started(network.on_hosts(hosts, options=RESTARTS)(command), tmp_path) as processes:
        assert not any(process.wait(HANG_SECONDS) for process in processes), output_of(tmp_path)
    assert "Restart 1 of 3" in said(tmp_path) and "making the rest" in said(tmp_path)
    assert len(list(tmp_path.glob("samples/*.png"))) == 4


@pytest.mark.xdist_group("recovery-under-mpirun")
def test_under_mpirun_a_longer_cut_and_a_killed_rank(hosts, tmp_path, undisturbed):
    launch = network.by_mpirun(hosts, tmp_path, RESTARTS)
    with started(launch(training(tmp_path, "0:4:wait_for_the_test,1:6:kill")), tmp_path) as processes:
        cut_the_link(hosts, processes, tmp_path, 90)
        assert result_of(processes, tmp_path) == undisturbed
    assert "Restart 2 of 3" in said(tmp_path) and "Restart 3" not in said(tmp_path)
