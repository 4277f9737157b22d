"""A Hub of our own on this machine, whose repositories are folders."""

import hashlib
import shutil
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse


class LocalHub:
    def __init__(self, root):
        self.root, self.commits, self.downloads = root, {}, []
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

    def close(self):
        self.server.shutdown()
        self.server.server_close()


class _Handler(SimpleHTTPRequestHandler):
    def do_HEAD(self):
        self.answer()

    def do_GET(self):
        self.wfile.write(self.answer())
        self.server.hub.downloads.append(self.path)

    def answer(self):
        """Send the headers, and return the body."""
        name, is_file, rest = unquote(urlparse(self.path).path[1:]).partition("/resolve/")
        revision, _, file = rest.partition("/")
        hub = self.server.hub
        commit = hub.commits.get((name, revision))
        if not is_file:  # a listing of a folder, as transformers asks for chat templates
            return self.send(404, {"X-Error-Code": "EntryNotFound"})
        if commit is None:
            return self.send(
                404, {"X-Error-Code": "RevisionNotFound" if (name, "main") in hub.commits else "RepoNotFound"}
            )
        if not (path := hub.root / commit / file).is_file():
            return self.send(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        body = path.read_bytes()
        return self.send(200, {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(body).hexdigest()}"'}, body)

    def send(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        return body

    def log_message(self, *_):
        pass
