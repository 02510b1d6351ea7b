"""A mock of the Hub on loopback, with one dataset at one commit. A client reads `env` as it is imported."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

NAME, COMMIT = "owner/name", "c0" * 20


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        url, files = urlsplit(self.path), self.server.files
        path = unquote(url.path)
        if match := re.fullmatch(rf"/datasets/{NAME}/resolve/{COMMIT}/(.+)", path):
            if match[1] not in files:
                return self._answer(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
            content, span = files[match[1]], re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
            headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(content).hexdigest()}
            content = content[int(span[1]) : int(span[2]) + 1] if span else content
            self.server.bytes_sent += len(content) * (self.command == "GET")
            return self._answer(206 if span else 200, content, headers)
        if match := re.fullmatch(rf"/api/datasets/{NAME}/tree/{COMMIT}/?(.*)", path):
            inside = [name for name in self._names() if name.startswith(match[1] + "/" * bool(match[1]))]
            if "recursive=true" not in url.query.lower():
                inside = [name for name in inside if name.rpartition("/")[0] == match[1]]
            return self._describe(inside) if inside else self._answer(404, b"", {"X-Error-Code": "EntryNotFound"})
        if re.fullmatch(rf"/api/datasets/{NAME}(/revision/.+)?", path):
            return self._answer(200, json.dumps({"id": NAME, "sha": COMMIT}).encode())
        self._answer(404, b"", {"X-Error-Code": "RepoNotFound"})

    do_HEAD = do_GET

    def do_POST(self):
        asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
        self._describe([name for name in self._names() if name in asked])

    def _names(self):
        return sorted({*self.server.files, *(name.rpartition("/")[0] for name in self.server.files)} - {""})

    def _describe(self, names):
        files = self.server.files
        kinds = {name: "file" if name in files else "directory" for name in names}
        found = [
            {"type": kinds[name], "path": name, "oid": COMMIT, "size": len(files.get(name, b""))} for name in names
        ]
        self._answer(200, json.dumps(found).encode())

    def _answer(self, status, content, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)


@contextmanager
def serving(files, home):
    """The mock is also the proxy, so that no request leaves the machine."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        server.files, server.bytes_sent = files, 0
        server.env = {
            **dict.fromkeys(["HF_ENDPOINT", "http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"], endpoint),
            **dict.fromkeys(["no_proxy", "NO_PROXY"], "127.0.0.1"),
            **dict.fromkeys(["HF_TOKEN", "HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_HUB_CACHE"]),
            "HF_HOME": home,
            "HF_UPDATE_DOWNLOAD_COUNTS": 0,
            "HF_HUB_DISABLE_TELEMETRY": 1,
        }
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
