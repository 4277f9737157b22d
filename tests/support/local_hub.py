"""A Hub of our own on this machine, whose repositories are folders, and which can fail as the real one does."""

import hashlib
import json
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

DROP = "drop"  # the connection closes with no answer, or half way through a file
_FILE = re.compile(r"/(?P<name>.+?)/resolve/(?P<revision>[^/]+)/(?P<path>.+)")
_API = re.compile(r"/api/models/(?P<name>.+?)(/(?P<kind>revision|tree)/(?P<revision>[^/]+)(/(?P<path>.+))?)?")


class LocalHub:
    def __init__(self, root):
        self.root, self.commits, self.requests = root, {}, []
        self.recover()
        self.server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self.server.hub = self
        self.url = f"http://127.0.0.1:{self.server.server_port}"
        threading.Thread(target=self.server.serve_forever, args=(0.01,), daemon=True).start()

    def push(self, name, folder, revision="main", subfolder=""):
        """Returns the new commit, which holds only `folder`."""
        commit = hashlib.sha1(f"{name} {len(self.commits)}".encode()).hexdigest()
        shutil.copytree(folder, self.root / commit / subfolder)
        self.commits |= {(name, revision): commit, (name, commit): commit}
        return commit

    def fail(self, fault, pattern="", times=float("inf")):
        """Answer with `fault`, a status or DROP, each request such as "GET /path" in which `pattern` is found."""
        self.fault, self.pattern, self.failures_left = fault, pattern, times

    def recover(self):
        self.fail(None, times=0)

    def close(self):
        self.server.shutdown()
        self.server.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server.hub, unquote(urlparse(self.path).path)
        hub.requests.append(request := f"{self.command} {path}")
        fault = hub.fault if hub.failures_left > 0 and re.search(hub.pattern, request) else None
        hub.failures_left -= fault is not None
        status, headers, body = self.answer(path) if fault in (None, DROP) else (fault, {}, b"")
        if fault == DROP and not (self.command == "GET" and "ETag" in headers):
            return
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if fault == DROP else body)

    do_HEAD = do_GET

    def answer(self, path):
        """The status, the headers and the body."""
        hub, api = self.server.hub, _API.fullmatch(path)
        asked = api or _FILE.fullmatch(path)
        name = asked and asked["name"]
        if not any(name == known for known, _ in hub.commits):
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        commit = hub.commits.get((name, asked["revision"] or "main"))
        if commit is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        top = hub.root / commit
        if not (place := top / (asked["path"] or "")).exists():
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        if not api:
            body = place.read_bytes()
            return 200, {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(body).hexdigest()}"'}, body
        sizes = {file.relative_to(top).as_posix(): file.stat().st_size for file in place.rglob("*") if file.is_file()}
        tree = [{"type": "file", "path": file, "size": size, "oid": commit} for file, size in sizes.items()]
        about = {"id": name, "sha": commit, "siblings": [{"rfilename": file} for file in sizes]}
        return 200, {}, json.dumps(tree if api["kind"] == "tree" else about).encode()

    def log_message(self, *_):
        pass
