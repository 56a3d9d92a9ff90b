import subprocess
import sys

import pytest

from tests import shares
from tests.pages import REPOSITORY

COMMITS = [f"{number:040x}" for number in range(400)]


def test_every_group_has_its_turn():
    groups = {f"group-{number}" for number in range(40)}
    assert {shares.chosen(groups, commit) for commit in COMMITS} == groups


@pytest.mark.slow
def test_a_share_leaves_out_only_long_tests():
    def collected(*options):
        two_groups = ("tests/distributed/test_same_run.py", "tests/distributed/test_signals.py")
        command = [sys.executable, "-m", "pytest", "--collect-only", "-q", *two_groups, *options]
        printed = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True, check=True).stdout
        return [line for line in printed.splitlines() if "::" in line]

    commit = next(commit for commit in COMMITS if shares.chosen({"first", "second"}, commit) == "first")
    taken = collected("--share", commit)
    assert set(taken) ^ set(collected("-m", "not long")) == set(collected("-m", "long", "-k", "test_signals")) != set()
    assert "test_signals" in taken[0]
