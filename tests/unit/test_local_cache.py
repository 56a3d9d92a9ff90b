"""The bounded folder of copies that a host's processes share."""

import os
import subprocess
import sys

import pytest

from mindone_opensora import UserError
from mindone_opensora.base import local_cache
from mindone_opensora.base.files import value_digest

SIZE = 100_000


@pytest.fixture(autouse=True)
def room_for_nine(tmp_path, monkeypatch):
    monkeypatch.setenv(local_cache.FOLDER, str(tmp_path))
    monkeypatch.setenv(local_cache.LIMIT, str(1 / 1024))


def copy_of(number, written, size=SIZE):
    def write(path):
        written.append(number)
        path.write_bytes(bytes([number]) * size)

    return local_cache.kept_copy(f"clip {number}", value_digest(number), size, ".bin", write)


def test_the_copies_used_longest_ago_make_room_unless_they_are_being_read(tmp_path):
    written = []
    (tmp_path / "mine.txt").write_text("the user's")
    with copy_of(0, written) as held:
        for number in (each for new in range(2, 40) for each in (1, new)):
            with copy_of(number, written) as copy:
                assert copy.read_bytes() == bytes([number]) * SIZE
                assert sum(file.stat().st_size for file in tmp_path.rglob("*.bin")) <= 1 << 20
        assert held.read_bytes() == bytes(SIZE)
    assert written == list(range(40)) and (tmp_path / "mine.txt").exists()


def test_a_file_above_the_limit_or_a_full_disk_is_no_fault_of_the_clip():
    with pytest.raises(UserError, match=f"clip 0 has .* {local_cache.LIMIT}"), copy_of(0, [], 2 << 20):
        pass

    def fill(path):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    with pytest.raises(UserError, match="No space"), local_cache.kept_copy("a", value_digest(1), SIZE, ".bin", fill):
        pass
    with copy_of(1, []) as copy:
        assert copy.read_bytes() == b"\1" * SIZE


def test_a_folder_of_another_user_is_refused(monkeypatch):
    other = os.getuid() + 1
    monkeypatch.setattr(os, "getuid", lambda: other)
    with pytest.raises(UserError, match="another user"), copy_of(0, []):
        pass


PROGRAM = """
import sys, time
from mindone_opensora.base.local_cache import kept_copy

def write(path):
    print("wrote")
    with path.open("wb", buffering=0) as file:
        for _ in range(2):
            file.write(b"1")
            time.sleep(0.01)

for number in range(20):
    with kept_copy("a", f"{number:032x}", 2, "", write) as copy:
        assert copy.read_bytes() == b"11"
"""


def test_processes_fetch_each_file_once_between_them():
    processes = [subprocess.Popen([sys.executable, "-c", PROGRAM], stdout=subprocess.PIPE) for _ in range(3)]
    assert sum(process.communicate()[0].count(b"wrote") for process in processes) == 20
    assert [process.returncode for process in processes] == [0] * 3
