"""`prepare` under launch.sh writes the tables of one process."""

import os
import shutil
import signal
import subprocess
import sys

import pytest

from tests.distributed.hosts import by_mpirun, on_hosts, two_hosts
from tests.distributed.jobs import HANG_SECONDS, LAUNCH, alone, environment, output_of, started, wait_until
from tests.unit.test_prepare_ranks import mixed_footage, written

pytestmark = pytest.mark.slow
RESTARTS = ["--max_restarts=2"]

# Short pieces, so that short footage is divided. While `hold` exists, a rank starts no more than three of them.
PROGRAM = """
import itertools, os, sys, time
from pathlib import Path
from mindone_opensora.base.files import write_text
from mindone_opensora.cli.main import main
from mindone_opensora.preparation import analysis, pieces

pieces.PIECE_FRAMES, submit, calls = 10, analysis.WorkerPool.submit, itertools.count()

def noting(pool, name, function, *arguments):
    if function is analysis.measure:
        rank = os.environ.get("MS_NODE_ID", "0")
        if next(calls) == 3 and os.path.exists("hold"):
            write_text(Path(f"held{rank}"), str(os.getpid()))
            time.sleep(3000)
        with open(f"pieces{rank}", "a") as file:
            print(name, arguments[0].first, file=file)
    return submit(pool, name, function, *arguments)

analysis.WorkerPool.submit = noting
status = main()
assert "mindspore" not in sys.modules or "MS_ROLE" in os.environ
sys.exit(status)
"""


def command(folder):
    (folder / "program.py").write_text(PROGRAM)
    return [sys.executable, "program.py", "prepare", "in", "--output_path", "out", "--caption", "Plain"]


def statuses(launch, folder, *flags):
    with started(launch([*command(folder), *flags]), folder) as processes:
        return [process.wait(HANG_SECONDS) for process in processes]


@pytest.fixture(scope="module")
def one_host(tmp_path_factory):
    folder = tmp_path_factory.mktemp("one")
    mixed_footage(folder / "in")
    assert statuses(alone, folder) == [0], output_of(folder)
    return folder


@pytest.fixture
def folder(one_host, tmp_path):
    shutil.copytree(one_host / "in", tmp_path / "in", symlinks=True)
    return tmp_path


def assert_same_output(folder, one_host):
    ours, expected = (written(each / "out") for each in (folder, one_host))
    assert len(ours.pop("digests.jsonl")) == len(expected.pop("digests.jsonl"))  # they hold the files' times
    assert ours == expected


def pieces_of(folder, rank):
    lines = (folder / f"pieces{rank}").read_text().splitlines()
    return [line for line in lines if "damaged" not in line]  # whose failed pieces are tried twice


def scores(folder):
    return {path: path.stat().st_mtime_ns for path in folder.glob("out/analysis/*/[0-9]*.npz")}


def test_two_hosts_write_one_hosts_tables(folder, one_host):
    with two_hosts() as hosts:
        assert statuses(on_hosts(hosts), folder) == [0, 0], output_of(folder)
    assert_same_output(folder, one_host)
    shares = [pieces_of(folder, rank) for rank in (0, 1)]
    assert sorted(shares[0] + shares[1]) == sorted(pieces_of(one_host, 0))
    assert all(sum("long" in piece for piece in share) >= 6 for share in shares)


def wait_midway(processes, folder):
    """The scores that are stored by then."""
    wait_until(lambda: len(list(folder.glob("held*"))) == 2 and len(scores(folder)) >= 4, processes, folder)
    (folder / "hold").unlink()
    return scores(folder)


def assert_finished(folder, one_host, done):
    assert_same_output(folder, one_host)
    assert done.items() <= scores(folder).items()


@pytest.mark.long
@pytest.mark.xdist_group("prepare-again")
@pytest.mark.parametrize("killed", [0, 1])
def test_after_a_host_is_killed_the_same_command_goes_on(folder, one_host, killed):
    (folder / "hold").touch()
    with two_hosts() as hosts:
        with started(on_hosts(hosts)(command(folder)), folder) as processes:
            done = wait_midway(processes, folder)
            hosts[killed].kill_everything()
            assert all(process.wait(HANG_SECONDS) for process in processes), output_of(folder)
        assert not list(folder.glob("out/*.csv"))
        assert statuses(on_hosts(hosts), folder) == [0, 0], output_of(folder)
    assert_finished(folder, one_host, done)


@pytest.mark.long
@pytest.mark.xdist_group("prepare-restarts")
def test_with_max_restarts_a_second_host_that_was_killed_joins_again(folder, one_host):
    """A cluster starts that host's command again. The first host is left alone."""
    (folder / "hold").touch()
    with two_hosts() as hosts:
        commands = on_hosts(hosts, options=RESTARTS)(command(folder))
        with started(commands, folder) as processes:
            done = wait_midway(processes, folder)
            hosts[1].kill_everything()
            processes[1].wait()
            with started(commands[1:], folder) as again:
                ended = [process.wait(HANG_SECONDS) for process in (*again, processes[0])]
    assert ended == [0, 0], output_of(folder)
    assert_finished(folder, one_host, done)


@pytest.mark.parametrize(
    ("launcher", "killed"),
    [
        ("msrun", 0),
        pytest.param("msrun", 1, marks=[pytest.mark.long, pytest.mark.xdist_group("prepare-restarts")]),
        pytest.param("mpirun", 0, marks=[pytest.mark.long, pytest.mark.xdist_group("prepare-restarts")]),
    ],
)
def test_with_max_restarts_a_killed_rank_needs_no_command(folder, one_host, launcher, killed):
    (folder / "hold").touch()
    with two_hosts() as hosts:
        launch = on_hosts(hosts, options=RESTARTS) if launcher == "msrun" else by_mpirun(hosts, folder, RESTARTS)
        with started(launch(command(folder)), folder) as processes:
            done = wait_midway(processes, folder)
            os.kill(int((folder / f"held{killed}").read_text()), signal.SIGKILL)
            assert not any(process.wait(HANG_SECONDS) for process in processes), output_of(folder)
    assert_finished(folder, one_host, done)


def test_under_mpirun_an_error_of_the_second_rank_ends_all_with_its_message(folder):
    def launch(words):
        return [([LAUNCH, "--launcher=mpirun", "--ranks_per_node=2", *words], {})]

    (folder / "in/long.txt").write_text("Fine.")
    (folder / "in/more/other.txt").write_text("a café", "gbk")
    assert statuses(launch, folder) == [2], output_of(folder)
    assert "Rank 1, on" in output_of(folder) and "Traceback" not in output_of(folder)
    single = subprocess.run(command(folder), cwd=folder, env=environment(), capture_output=True, text=True)
    assert single.returncode == 2 and single.stderr.splitlines()[-1] in output_of(folder)
