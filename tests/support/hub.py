"""A hub on loopback with one repository, for the real client to talk to."""

import contextlib
import hashlib
import http.server
import json
import shutil
import threading
from urllib.parse import unquote, urlsplit

import huggingface_hub.hf_api

NAME, COMMIT = "org/tiny", "c0ffee" * 6 + "beef"


class Hub(http.server.ThreadingHTTPServer):
    """Serves the files in `source` under any name but org/other."""

    def __init__(self, source):
        super().__init__(("127.0.0.1", 0), Handler)
        self.source, self.url = source, f"http://127.0.0.1:{self.server_port}"
        self.requests, self.fetched = [], []  # Every path, and each file that was asked for whole.
        self.stalls = None  # The name of a file that stops half way, until the hub closes.
        self.has_stalled, self.is_closing = threading.Event(), threading.Event()

    @property
    def environment(self):
        return {"HF_ENDPOINT": self.url, "no_proxy": "127.0.0.1", "HF_HUB_OFFLINE": "0"}


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        name = path.partition("/resolve/")[2].partition("/")[2]
        hub.requests += [path] * ("/org/" in path)
        if "/org/" not in path or "/org/other" in path:
            self._reply(404, **{"X-Error-Code": "RepoNotFound"})
        elif "/tree/" in path:
            under = hub.source / path.partition("/tree/")[2].partition("/")[2]
            entries = [
                {"type": "file", "path": str(file.relative_to(hub.source)), "oid": "0"}
                | {"size": file.stat().st_size}
                for file in sorted(under.rglob("*"))
                if file.is_file()
            ]
            self._reply(200, json.dumps(entries).encode())
        elif path.startswith("/api/"):
            self._reply(200, json.dumps({"id": NAME, "sha": COMMIT}).encode())
        elif (hub.source / name).is_file():
            self._send_file(name)
        else:
            self._reply(404, **{"X-Error-Code": "EntryNotFound"})

    do_HEAD = do_GET

    def _send_file(self, name):
        hub, data = self.server, (self.server.source / name).read_bytes()
        tag = hashlib.sha1(name.encode() + data).hexdigest()
        if wanted := self.headers["Range"]:
            first, last = map(int, wanted.removeprefix("bytes=").split("-"))
            return self._reply(206, data[first : last + 1])
        hub.fetched += [name] * (self.command == "GET")
        if name != hub.stalls or self.command == "HEAD":
            return self._reply(200, data, ETag=tag)
        self._reply(200, data[: len(data) // 2], **{"Content-Length": len(data)})
        hub.has_stalled.set()
        return hub.is_closing.wait()

    def _reply(self, status, body=b"", **headers):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), "X-Repo-Commit": COMMIT, **headers}.items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def running_hub(source, monkeypatch):
    with Hub(source) as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01]).start()
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", hub.url)
        try:
            yield hub
        finally:
            hub.is_closing.set()
            hub.shutdown()


def go_offline(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


def store(cache, name, source):
    """Puts a model into a hub cache, as a whole download leaves it."""
    repository = cache / f"models--{name.replace('/', '--')}"
    shutil.copytree(source, snapshot := repository / "snapshots" / COMMIT)
    (snapshot / ".gitattributes").touch()
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(COMMIT)
    return snapshot
