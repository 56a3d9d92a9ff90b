"""Object storage, against a real server."""

import itertools
import logging
import os
import threading
import traceback
from concurrent.futures import CancelledError, ThreadPoolExecutor

import pytest

from mindone_opensora.base import remote, waiting
from tests.object_storage import KEY, SECRET

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("storage")]
DATA = bytes(range(256)) * 400


@pytest.fixture
def stored(storage, tmp_path):
    (tmp_path / "a").write_bytes(DATA)
    remote.upload(tmp_path / "a", address := f"{storage.new_folder()}/a b+é%41#.bin")
    return address


def test_objects_are_written_listed_read_and_deleted(stored, tmp_path):
    folder, _, name = stored.rpartition("/")
    assert remote.list_files(folder) == {name: len(DATA)}
    remote.upload(tmp_path / "a", f"{folder}/sub/b")
    remote.upload(tmp_path / "a", f"{folder}-beside/c")
    assert remote.list_files(folder + "/") == {name: len(DATA), "sub/b": len(DATA)}
    assert dict(remote.listed(folder, recursive=False, most=1)) == {name: remote.status(stored), "sub": None}
    assert remote.read_bytes(stored) == DATA
    for start, length in ((300, 7), (len(DATA) - 2, 9), (len(DATA) + 5, 9), (4, 0)):
        assert remote.read_range(stored, start, length) == DATA[start : start + length]
    remote.delete(stored)
    assert remote.list_files(folder) == {"sub/b": len(DATA)} and remote.list_files(f"{folder}/none") == {}
    for read in (remote.read_bytes, remote.status, lambda address: remote.read_range(address, 0, 1)):
        with pytest.raises(FileNotFoundError):
            read(stored)


def test_a_missing_bucket_is_no_empty_folder(storage):
    for ask in (remote.list_files, remote.status, remote.read_bytes):
        with pytest.raises(remote.StorageError, match="s3://absent/a"):
            ask("s3://absent/a")


def test_parts_of_two_versions_are_not_mixed(stored, tmp_path):
    before = remote.status(stored).stamp
    (tmp_path / "a").write_bytes(DATA[::-1])
    remote.upload(tmp_path / "a", stored)
    with pytest.raises(remote.Changed):
        remote.read_range(stored, 0, 10, before)


def test_faults_that_pass_are_waited_out(stored, proxy, tmp_path):
    for fault in (500, 503, 429, 404, "drop", "cut"):
        faults = itertools.cycle([fault, None])
        proxy.fault = lambda *_, faults=faults: next(faults)
        assert remote.read_range(stored, 5, 50_000) == DATA[5:50_005]
        assert list(remote.list_files(stored.rpartition("/")[0]).values()) == [len(DATA)]
        assert remote.status(stored).size == len(DATA)
        remote.upload(tmp_path / "a", stored)


@pytest.mark.parametrize(("fault", "words"), [(503, "has not served .* for 0.1 s .HTTP 503"), (403, "refuses")])
def test_an_error_is_clear_and_holds_no_credentials(stored, proxy, monkeypatch, caplog, fault, words):
    monkeypatch.setenv(remote.TIMEOUT, "0.1")
    proxy.fault = lambda *_: fault
    with caplog.at_level(logging.DEBUG), pytest.raises(remote.StorageError, match=words) as caught:
        remote.read_bytes(stored)
    said = "".join(traceback.format_exception(caught.value)) + caplog.text
    assert KEY not in said and SECRET not in said


def test_a_closed_pool_does_not_wait(stored, proxy):
    closed = threading.Event()
    proxy.fault = lambda *_: closed.set() or 503
    with ThreadPoolExecutor(1, initializer=remote.give_up_when, initargs=(closed,)) as pool:
        assert isinstance(pool.submit(remote.read_bytes, stored).exception(), CancelledError)


def test_without_credentials_no_instance_is_asked_for_any(stored, proxy, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", proxy.endpoint)  # so that asking would show, and stay here
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_EC2_METADATA_DISABLED"):
        monkeypatch.delenv(name)
    with pytest.raises(remote.StorageError, match="No credentials are set"):
        remote.read_bytes(stored)
    assert [path.split("/")[1] for _, path, _ in proxy.requests] == ["clips"]


def test_an_upload_that_fails_leaves_the_old_object(stored, proxy, monkeypatch, tmp_path):
    monkeypatch.setenv(remote.TIMEOUT, "0.1")
    os.truncate(tmp_path / "a", 101 << 20)  # so that it goes in parts
    proxy.fault = lambda method, path: 403 if "partNumber=2" in path else None
    with pytest.raises(remote.StorageError):
        remote.upload(tmp_path / "a", stored)
    assert remote.read_bytes(stored) == DATA
    proxy.fault = lambda *_: None
    remote.upload(tmp_path / "a", stored)
    (listed,) = dict(remote.listed(stored.rpartition("/")[0])).values()
    assert listed == remote.status(stored) and listed.size == 101 << 20
    assert remote.read_range(stored, 1, 3, listed.stamp) == DATA[1:4]


def test_a_restart_is_waited_out_aloud(stored, storage, monkeypatch, caplog):
    monkeypatch.setattr(waiting, "_PATIENCE", 0.1)
    storage.restart()
    with caplog.at_level(logging.INFO):
        assert remote.read_bytes(stored) == DATA
    assert f"Waiting for the storage at {storage.endpoint}" in caplog.text
