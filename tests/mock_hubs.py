"""One server on loopback that speaks for the Hugging Face hub and for ModelScope, from folders `root/org/name`."""

import hashlib
import json
import mmap
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

from huggingface_hub import constants

from mindone_opensora.weights.hubs import client


def _mapped(path):
    """The rehearsal serves files of 5 GB."""
    with path.open("rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) if path.stat().st_size else b"")


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _send(self, status, body=b"", most=None, **headers):
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):
                self.wfile.write(body[:most])

    def _send_file(self, hub, repository, name):
        path = self.server.root / repository / name
        if not path.is_file():
            code = "EntryNotFound" if (self.server.root / repository).is_dir() else "RepoNotFound"
            return self._send(404, X_Error_Code=code, X_Repo_Commit="c" * 40)
        body, digest = _mapped(path), hashlib.sha256(b"" if self.server.true_checksums else name.encode())
        digest.update(body)
        headers = {"ETag": digest.hexdigest(), "X_Repo_Commit": "c" * 40}
        if self.server.storage:
            linked = {"X_Linked_ETag": headers.pop("ETag"), "X_Linked_Size": len(body)}
            return self._send(302, Location=self.server.storage + self.path, **linked, **headers)
        if self.command == "HEAD":
            return self._send(200, body, **headers)
        start = int(self.headers.get("Range", "bytes=0-")[6:].partition("-")[0]) if self.server.takes_ranges else 0
        if start:
            headers["Content_Range"] = f"bytes {start}-{len(body) - 1}/{len(body)}"
        most = self.server.break_after(name)
        self.server.served.append((hub, f"{repository}/{name}"))
        self.server.sent.append((name, start, len(body[start:][:most])))
        self._send(206 if start else 200, body[start:], most, **headers)

    def _send_listing(self, folder):
        if not folder.is_dir():
            return self._send(404, b'{"Code": 404, "Message": "There is no such model"}')
        files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        rows = [{"Path": name, "Size": len(b), "Sha256": hashlib.sha256(b).hexdigest()} for name, b in files.items()]
        self._send(200, json.dumps({"Code": 200, "Data": {"Files": rows}}).encode(), Content_Type="application/json")

    def do_GET(self):
        url = urlsplit(self.path)
        self.server.tokens.append(self.headers["Authorization"])
        if status := self.server.refusal(self.command, self.path):
            return self._send(status, b"<html>No.</html>")
        match url.path.split("/")[1:]:
            case ["api", "v1", "models", owner, name, "repo", "files"]:
                self._send_listing(self.server.root / owner / name)
            case ["api", "v1", "models", owner, name, "repo"]:
                self._send_file("modelscope", f"{owner}/{name}", parse_qs(url.query)["FilePath"][0])
            case [owner, name, "resolve", _, *inside]:
                self._send_file("huggingface", f"{owner}/{name}", "/".join(inside))
            case _:
                self._send(404)

    do_HEAD = do_GET


@contextmanager
def serving(root):
    """`served` lists the hub and the name of each file that was sent. `stop` makes the server unreachable.

    `sent` lists the name, first byte and length of each body. For faults, set `refusal(method, path)` to give a status,
    and `break_after(name)` to give the bytes after which the connection is closed. With `true_checksums` an ETag is
    the file's SHA-256, as for the hub's large files, so that equal files are sent only once. `storage` is the
    address of another such server, to which files are redirected, and `tokens` lists each request's Authorization.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.root, server.served, server.url = root, [], f"http://127.0.0.1:{server.server_port}"
        server.sent, server.takes_ranges, server.true_checksums = [], True, False
        server.tokens, server.storage = [], None
        server.refusal = server.break_after = lambda *_: None
        server.stop = lambda: (server.shutdown(), server.server_close())
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def direct_clients(monkeypatch, server, home, hub_cache, modelscope_cache):
    """Send this process's clients of both hubs to the server, with caches of their own."""
    variables = {"HF_ENDPOINT": server.url, "MODELSCOPE_ENDPOINT": server.url, "HF_HUB_OFFLINE": "0"}
    variables |= {"MODELSCOPE_CACHE": modelscope_cache, "MODELSCOPE_HOME": home / "modelscope-home"}
    variables |= {"MODELSCOPE_DOWNLOAD_INTRA_CLOUD": "false", "OPENSORA_HUB": ""}
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(hub_cache))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)  # which would ask the real hub
    monkeypatch.setattr(client, "_probes", {})
