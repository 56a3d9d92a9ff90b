"""`prepare` under launch.sh writes the tables of one process."""

import shutil
import subprocess
import sys

import pytest

from tests.distributed.hosts import on_hosts, two_hosts
from tests.distributed.jobs import HANG_SECONDS, LAUNCH, alone, environment, output_of, started, wait_until
from tests.unit.test_prepare_ranks import mixed_footage, written

pytestmark = pytest.mark.slow

# Short pieces, so that short footage is divided. While `hold` exists, a rank starts no more than three of them.
PROGRAM = """
import itertools, os, sys, time
from mindone_opensora.cli.main import main
from mindone_opensora.preparation import analysis, pieces

pieces.PIECE_FRAMES, submit, calls = 10, analysis.WorkerPool.submit, itertools.count()

def noting(pool, name, function, *arguments):
    if function is analysis.measure:
        rank = os.environ.get("MS_NODE_ID", "0")
        if next(calls) == 3 and os.path.exists("hold"):
            open(f"held{rank}", "w").close()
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


def kill_midway(host, processes, folder, kill):
    """Returns the scores that were stored by then."""
    wait_until(lambda: len(list(folder.glob("held*"))) == 2 and len(scores(folder)) >= 4, processes, folder)
    (folder / "hold").unlink()
    done = scores(folder)
    kill(host)
    return done


@pytest.mark.parametrize("killed", [0, pytest.param(1, marks=pytest.mark.long)])
def test_after_a_host_is_killed_the_same_command_goes_on(folder, one_host, killed):
    (folder / "hold").touch()
    with two_hosts() as hosts:
        with started(on_hosts(hosts)(command(folder)), folder) as processes:
            done = kill_midway(hosts[killed], processes, folder, lambda host: host.kill_everything())
            assert all(process.wait(HANG_SECONDS) for process in processes), output_of(folder)
        assert not list(folder.glob("out/*.csv"))
        assert statuses(on_hosts(hosts), folder) == [0, 0], output_of(folder)
    assert_same_output(folder, one_host)
    assert done.items() <= scores(folder).items()


def test_under_mpirun_an_error_of_the_second_rank_ends_all_with_its_message(folder):
    def launch(words):
        return [([LAUNCH, "--launcher=mpirun", "--ranks_per_node=2", *words], {})]

    (folder / "in/long.txt").write_text("Fine.")
    (folder / "in/more/other.txt").write_text("a café", "gbk")
    assert statuses(launch, folder) == [2], output_of(folder)
    assert "Rank 1, on" in output_of(folder) and "Traceback" not in output_of(folder)
    single = subprocess.run(command(folder), cwd=folder, env=environment(), capture_output=True, text=True)
    assert single.returncode == 2 and single.stderr.splitlines()[-1] in output_of(folder)
