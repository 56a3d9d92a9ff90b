"""The real hub client against a mirror on loopback, in a process of its own, since it reads its variables once."""

import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub import constants

from mindone_opensora.weights.hubs import locate

CONTENT = b"the bytes of some weights"
FETCH = """import os, sys
{prelude}
from mindone_opensora.weights.hubs import locate
sys.stdout.buffer.write(locate("org/model/model.safetensors").read_bytes())
"""
SET_LATE = "import huggingface_hub.file_download; os.environ['HF_ENDPOINT'] = sys.argv[1]"


class Mirror(BaseHTTPRequestHandler):
    """Passes on the hub's word that the file is stored with Xet, and serves it by plain HTTP only."""

    def do_HEAD(self):
        self.server.asked.append(self.path)
        self.send_response(200 if self.path.startswith("/org/model/resolve/") else 403)
        self.send_header("X-Repo-Commit", "c" * 40)
        self.send_header("ETag", "e" * 64)
        self.send_header("X-Xet-Hash", "f" * 64)
        self.send_header("X-Xet-Refresh-Route", f"{self.server.url}/xet-token")
        self.send_header("Content-Length", str(len(CONTENT)))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(CONTENT)


@pytest.fixture
def mirror():
    with HTTPServer(("127.0.0.1", 0), Mirror) as server:
        server.url, server.asked = f"http://127.0.0.1:{server.server_port}", []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(("prelude", "first_path"), [("", ""), ("", "/"), (SET_LATE, "/former")])
def test_a_mirror_supplies_a_file_that_is_stored_with_xet(mirror, tmp_path, prelude, first_path):
    variables = {"HF_ENDPOINT": mirror.url + first_path, "HF_HOME": str(tmp_path), "HF_HUB_DISABLE_TELEMETRY": "1"}
    command = [sys.executable, "-c", FETCH.format(prelude=prelude), mirror.url]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=variables, capture_output=True)
    assert set(mirror.asked) == {"/org/model/resolve/main/model.safetensors"}
    assert done.stdout == CONTENT, done.stderr.decode()


@pytest.mark.parametrize(("setting", "is_ours"), [("", True), ("1", True), ("0", False)])
def test_the_library_and_its_xet_fetch_the_bytes_only_on_request(mirror, tmp_path, monkeypatch, setting, is_ours):
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda repository, name, **_: str(tmp_path / name))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)  # which would ask the real hub
    monkeypatch.setenv("HF_ENDPOINT", mirror.url)
    monkeypatch.setenv("HF_HUB_DISABLE_XET", setting)
    locate("hf://org/model/model.safetensors")
    assert [blob.read_bytes() for blob in tmp_path.glob("*/blobs/*")] == [CONTENT] * is_ours
