"""Both hubs' real clients against a server that refuses, breaks off or is overloaded, and on a disk that is full."""

import os
import random
import resource
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import pytest
from huggingface_hub import constants

from mindone_opensora import UserError
from mindone_opensora.weights import hubs
from mindone_opensora.weights.hubs import client
from mindone_opensora.weights.pipeline import small_file
from tests import environments, mock_hubs

WEIGHTS, PIECE = "model.safetensors", 2**20
CONTENT = random.Random(0).randbytes(8 * PIECE)


@pytest.fixture
def server(tmp_path, monkeypatch):
    folder = tmp_path / "remote/org/model"
    folder.mkdir(parents=True)
    (folder / "config.json").write_text("{}")
    (folder / WEIGHTS).write_bytes(CONTENT)
    with mock_hubs.serving(tmp_path / "remote") as server:
        mock_hubs.direct_clients(monkeypatch, server, tmp_path, tmp_path / "cache", tmp_path / "cache")
        monkeypatch.setenv("HF_HUB_DISABLE_XET", "")
        monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", PIECE)  # a break loses the chunk that it falls in
        monkeypatch.setattr(time, "sleep", lambda seconds: None)
        monkeypatch.chdir(tmp_path)
        server.true_checksums = True
        yield server


@pytest.fixture(params=["huggingface", "modelscope"])
def chosen_hub(request, server, monkeypatch):
    if request.param == "modelscope":
        pytest.importorskip("modelscope_hub")
        monkeypatch.setattr("modelscope_hub._download_control._DownloadControl.sleep", lambda *_: None)
    monkeypatch.setenv("OPENSORA_HUB", request.param)
    return request.param


def failure(source="org/model"):
    with pytest.raises(UserError) as caught:
        hubs.locate(source)
    assert "it has no" not in str(caught.value) and "\n" not in str(caught.value)
    return str(caught.value)


def break_weights(server, *lengths, then=None):
    lengths = iter(lengths)
    server.break_after = lambda name: next(lengths, then) if name == WEIGHTS else None


def pieces(server):
    """The start and the length of what was sent of the weights, in MiB."""
    return [(start / PIECE, length / PIECE) for name, start, length in server.sent if name == WEIGHTS and length]


def assert_arrives():
    assert (hubs.locate("org/model") / WEIGHTS).read_bytes() == CONTENT


@pytest.mark.parametrize("part", ["", WEIGHTS])
@pytest.mark.parametrize(
    ("status", "remedy"), [(401, "_TOKEN"), (403, "_TOKEN"), (429, "Wait"), (500, "later"), (503, "later")]
)
def test_a_refusal_is_named_with_its_remedy(chosen_hub, server, status, remedy, part):
    server.refusal = lambda method, path: part in path and status
    message = failure()
    assert f"answered {status}" in message and remedy in message


def test_a_refusal_of_the_bytes_alone_is_named(server):
    server.refusal = lambda method, path: method == "GET" and WEIGHTS in path and 403
    assert "answered 403" in failure()


def test_a_hub_that_is_overloaded_for_a_moment_is_waited_for(chosen_hub, server):
    statuses = iter([503, 429, 502])
    server.refusal = lambda method, path: WEIGHTS in path and next(statuses, None)
    assert_arrives()


def test_a_download_goes_on_where_it_broke(chosen_hub, server):
    break_weights(server, 3 * PIECE, 2 * PIECE)
    assert_arrives()
    assert pieces(server) == [(0, 3), (3, 2), (5, 3)]


def test_a_download_goes_on_however_often_it_breaks_while_it_gains(server):
    break_weights(server, then=PIECE)
    assert_arrives()
    assert pieces(server) == [(start, 1) for start in range(8)]


def test_the_next_command_goes_on_where_the_last_gave_up(chosen_hub, server):
    break_weights(server, 3 * PIECE, then=0)
    message = failure()
    assert "connection broke" in message and WEIGHTS in message and "goes on where it stopped" in message
    break_weights(server)
    assert_arrives()
    assert pieces(server) == [(0, 3), (3, 5)]


def test_the_token_goes_to_the_hub_and_not_to_its_storage(server, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "made-up")
    with mock_hubs.serving(server.root) as storage:
        server.storage = storage.url.replace("127.0.0.1", "localhost")
        break_weights(storage, 3 * PIECE)
        assert_arrives()
    assert pieces(storage) == [(0, 3), (3, 5)]
    assert "Bearer made-up" in server.tokens and set(storage.tokens) == {None}


def test_nodes_whose_locks_do_not_hold_may_fetch_at_once(server, monkeypatch):
    monkeypatch.setattr("huggingface_hub.utils.WeakFileLock", lambda path: nullcontext())
    together = threading.Barrier(3, timeout=60)
    server.break_after = lambda name: (together.wait(), None)[1]
    with ThreadPoolExecutor(3) as threads:
        files = list(threads.map(hubs.locate, [f"org/model/{WEIGHTS}"] * 3))
    assert [file.read_bytes() == CONTENT for file in files] == [True] * 3 and len(pieces(server)) == 3


def test_a_server_that_knows_no_ranges_sends_the_file_afresh(chosen_hub, server):
    server.takes_ranges = False
    break_weights(server, 3 * PIECE)
    assert_arrives()


def test_a_damaged_part_is_not_built_on(chosen_hub, server, tmp_path):
    break_weights(server, 3 * PIECE, then=0)
    failure()
    (part,) = (tmp_path / "cache").rglob("*.incomplete")
    part.write_bytes(bytes(3 * PIECE))
    break_weights(server)
    assert_arrives()


def test_a_full_disk_is_named_and_what_arrived_is_kept(chosen_hub, server, tmp_path):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (3 * PIECE, before[1]))
    try:
        message = failure()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert f"{tmp_path / 'cache'} cannot be written" in message and "Make room" in message
    assert ("HF_HOME" if chosen_hub == "huggingface" else "MODELSCOPE_CACHE") in message
    assert_arrives()
    assert pieces(server)[-1] == (3, 5)


def test_a_cache_that_is_no_folder_is_named(chosen_hub, tmp_path):
    (tmp_path / "cache").touch()
    assert f"{tmp_path / 'cache'} cannot be written" in failure()


def test_a_failed_handshake_is_named(chosen_hub, server, monkeypatch):
    for name in ("HF_ENDPOINT", "MODELSCOPE_ENDPOINT"):
        monkeypatch.setenv(name, server.url.replace("http", "https"))
    assert "cannot be reached ([SSL" in (message := failure()) and "SSL_CERT_FILE" in message


def test_a_file_that_could_not_be_fetched_is_not_taken_for_absent(chosen_hub, server):
    """An adapter's config holds its alpha, so going on without it would scale the LoRA wrongly."""
    assert small_file("org/model", "adapter_config.json") is None
    server.refusal = lambda method, path: "config.json" in path and 503
    with pytest.raises(UserError, match="answered 503"):
        small_file("org/model", "config.json")


@pytest.mark.parametrize("status", [403, 404])
def test_a_mirror_may_answer_anything_of_the_kind_for_a_file_that_it_lacks(server, status):
    server.refusal = lambda method, path: "spiece" in path and status
    assert_arrives()


@pytest.mark.parametrize("status", [403, 503])
def test_the_cache_serves_while_the_hub_fails(chosen_hub, server, status):
    assert_arrives()
    assert small_file("org/model", "model_index.json") is None
    server.refusal = lambda method, path: status
    client._probes.clear()
    assert_arrives()
    assert small_file("org/model", "model_index.json") is None


@pytest.mark.parametrize("status", [401, 429, 503])
def test_a_size_that_the_hub_does_not_tell_is_unknown_and_the_cause_is_logged(chosen_hub, server, caplog, status):
    caplog.set_level("INFO", "mindone_opensora")
    assert hubs.HubSource("org/model").size() == (len(CONTENT) + 2, False)
    client._probes.clear()
    server.refusal = lambda method, path: status
    assert hubs.HubSource("org/model").size() == (None, False)
    assert f"answered {status}" in caplog.text


@pytest.mark.slow
def test_all_this_holds_with_the_oldest_client():
    path = os.pathsep.join([str(environments.overlay("huggingface-hub==0.36.0")), str(Path(__file__).parents[2])])
    tests = [__file__, str(Path(__file__).with_name("test_weights_mirror.py")), "-k", "not modelscope and not oldest"]
    program = "import sys, huggingface_hub, pytest; print(huggingface_hub.__version__); sys.exit(pytest.main())"
    command = [sys.executable, "-c", program, "--noconftest", "-q", "-p", "no:cacheprovider", *tests]
    variables = os.environ | {"PYTHONPATH": path, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}  # the newer client has one
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.startswith("0.36.0"), done.stdout[-4000:]
