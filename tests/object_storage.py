"""A real S3 server on loopback, SeaweedFS, and a proxy that makes it slow or faulty."""

import http.client
import json
import os
import shutil
import signal
import socket
import subprocess
import threading
import time
import uuid
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from mindone_opensora.base.host import signal_when_parent_ends
from tests.environments import conda_package

KEY, SECRET = "AKIATESTKEY0F0RTESTS", "t3st/s3cr3t+0f+th3+l00pback+s3rv3r"
_PORTS = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]


def free_ports(count):
    """They lie below those of outgoing connections, one of which could else take a port during a restart."""
    found, first = [], 20_000 + uuid.uuid4().int % 10_000
    for port in range(first, first + 2000):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            found.append(port)
        if len(found) == count:
            return found
    raise RuntimeError("No ports are free.")


def settings_for(endpoint, folder):
    """The environment of a client that knows this server alone, whatever the user has set up."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
        "OPENSORA_LOCAL_CACHE": str(folder / "local-cache"),
    }


class Server:
    def __init__(self, folder):
        self.folder, self.ports, self.process = Path(folder), dict(zip(_PORTS, free_ports(8), strict=True)), None
        self.port = self.ports["s3.port"]
        self.endpoint = f"http://127.0.0.1:{self.port}"
        self.environment = settings_for(self.endpoint, self.folder)
        (self.folder / "data").mkdir(parents=True)
        user = {"name": "tests", "credentials": [{"accessKey": KEY, "secretKey": SECRET}]}
        rights = {"actions": ["Admin", "Read", "Write", "List"]}
        (self.folder / "users.json").write_text(json.dumps({"identities": [user | rights]}))

    def start(self):
        """Returns at once. The product waits for it."""
        command = [conda_package("seaweedfs=4.18") / "bin/weed", "server", "-s3", "-s3.config=users.json", "-dir=data"]
        command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-s3.port.iceberg=0"]
        command += ["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]
        command += ["-volume.max=100", "-master.volumeSizeLimitMB=256", "-volume.minFreeSpace=100MiB"]
        command += [f"-{name}={port}" for name, port in self.ports.items()]
        with (self.folder / "log").open("ab") as log:
            self.process = subprocess.Popen(
                command,
                cwd=self.folder,
                # Before it adds a second volume, a new server waits 15 s for others to join.
                env={"HOME": str(self.folder), "TMPDIR": str(self.folder), "WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"},
                stdout=log,
                stderr=log,
                preexec_fn=lambda: signal_when_parent_ends(signal.SIGKILL),
            )

    def stop(self):
        self.process.kill()
        self.process.wait()
        for part in ("master", "volume", "filer", "s3"):  # no flag moves these
            Path(f"/tmp/seaweedfs-{part}-grpc-{self.ports[f'{part}.port.grpc']}.sock").unlink(missing_ok=True)

    def restart(self, pause=0.0):
        """Call it from a thread that outlives the server."""
        self.stop()
        time.sleep(pause)
        self.start()

    def new_folder(self):
        """The address of an empty folder."""
        return f"s3://clips/{uuid.uuid4().hex[:8]}"

    def put(self, local, address=None):
        """Copies a folder's files, and returns the address of the copy."""
        from mindone_opensora.base import remote

        address = address or self.new_folder()
        for file in (file for file in Path(local).rglob("*") if file.is_file()):
            remote.upload(file, f"{address}/{file.relative_to(local).as_posix()}")
        return address


@contextmanager
def running_server(folder):
    """A server with the bucket `clips`. Meanwhile this process's environment, which children inherit, leads to it."""
    pytest.importorskip("s3fs")
    from mindone_opensora.base import remote

    server = Server(folder)
    with ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in server.environment.items():
            patch.setenv(name, value)
        server.start()
        stack.callback(shutil.rmtree, server.folder / "data")
        stack.callback(server.stop)
        remote._patiently("s3://clips", lambda files: files.call_s3("create_bucket", Bucket="clips"))
        yield server


@pytest.fixture(scope="module")
def storage(tmp_path_factory):
    with running_server(tmp_path_factory.mktemp("storage")) as server:
        yield server


class _Relay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        proxy, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = proxy.fault(self.command, self.path)
        if isinstance(fault, float):
            time.sleep(fault)
        if fault == "drop":
            self.close_connection = True
            return
        if isinstance(fault, int):  # some servers quote the request
            data = f"<Error><Code>Refused</Code><Message>{self.headers['Authorization']}</Message></Error>".encode()
            data = b"" if fault == 404 else data  # as from a gateway that has no server
            number, headers = fault, [("Content-Length", str(len(data)))]
        else:
            behind = http.client.HTTPConnection("127.0.0.1", proxy.behind)
            behind.request(self.command, self.path, body, {k: v for k, v in self.headers.items() if k != "Expect"})
            reply = behind.getresponse()
            number, data = reply.status, reply.read()
            headers = [each for each in reply.getheaders() if each[0] != "Transfer-Encoding"]
            headers += [] if reply.getheader("Content-Length") else [("Content-Length", str(len(data)))]
            behind.close()
        data = b"" if self.command == "HEAD" else data[: len(data) // 2] if fault == "cut" else data
        proxy.requests.append((self.command, self.path, len(data)))
        self.send_response_only(number)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(data)
        self.close_connection = fault == "cut"

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def log_message(self, *_):
        pass


class Proxy(ThreadingHTTPServer):
    """`fault(method, path)` gives None, seconds of delay as a float, an HTTP status, "drop" or "cut"."""

    request_queue_size = 64

    def __init__(self, behind):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.behind, self.endpoint = behind, f"http://127.0.0.1:{self.server_port}"
        self.fault = lambda method, path: None
        self.requests = []  # the method, path and bytes of each answer

    def handle_error(self, *_):
        """A client that is killed breaks its connection."""


@pytest.fixture
def proxy(storage, monkeypatch):
    with Proxy(storage.port) as relay:
        threading.Thread(target=relay.serve_forever, args=(0.02,), daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", relay.endpoint)
        yield relay
        relay.shutdown()
