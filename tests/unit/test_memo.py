import sys
from concurrent.futures import ThreadPoolExecutor, wait
from subprocess import check_output

from mindone_opensora.data.memo import FileMemo

LOOK_UP = """
import sys
from pathlib import Path
from mindone_opensora.data.memo import FileMemo

with FileMemo(Path(sys.argv[1]), sys.argv[2:]) as memo:
    print(memo.get("a", "now"), end="")
"""


def look_up(journal, names):
    return check_output([sys.executable, "-c", LOOK_UP, journal, *names], text=True, timeout=120)


def test_only_ranks_with_the_same_files_wait_for_each_other(tmp_path):
    journal = tmp_path / "journal"
    with ThreadPoolExecutor(2) as pool:
        with FileMemo(journal, ["a"]) as memo:
            same, other = (pool.submit(look_up, journal, names) for names in (["a"], ["b"]))
            assert other.result() == "None"
            assert not wait([same], timeout=1).done
            memo.put("a", "now", "a fact")
        assert same.result() == "a fact"
