"""One server on loopback that speaks for the Hugging Face hub and for ModelScope, from folders `root/org/name`."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _send(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def _send_file(self, hub, repository, name):
        path = self.server.root / repository / name
        if not path.is_file():
            code = "EntryNotFound" if (self.server.root / repository).is_dir() else "RepoNotFound"
            return self._send(404, X_Error_Code=code, X_Repo_Commit="c" * 40)
        if self.command == "GET":
            self.server.served.append((hub, f"{repository}/{name}"))
        body = path.read_bytes()
        self._send(200, body, ETag=hashlib.sha256(name.encode() + body).hexdigest(), X_Repo_Commit="c" * 40)

    def _send_listing(self, folder):
        if not folder.is_dir():
            return self._send(404, b'{"Code": 404, "Message": "There is no such model"}')
        files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        rows = [{"Path": name, "Size": len(b), "Sha256": hashlib.sha256(b).hexdigest()} for name, b in files.items()]
        self._send(200, json.dumps({"Code": 200, "Data": {"Files": rows}}).encode(), Content_Type="application/json")

    def do_GET(self):
        url = urlsplit(self.path)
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
    """`served` lists the hub and the name of each file that was sent. `stop` makes the server unreachable."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.root, server.served, server.url = root, [], f"http://127.0.0.1:{server.server_port}"
        server.stop = lambda: (server.shutdown(), server.server_close())
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
