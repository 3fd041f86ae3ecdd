"""Local fakes of the Hub and Google Cloud Storage, with the routes that their clients use."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit


def contents(folder, prefix=""):
    files = (path for path in sorted(folder.rglob("*")) if path.is_file())
    return {f"{prefix}{path.relative_to(folder)}": path.read_bytes() for path in files}


@contextmanager
def serving(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        self.answer(unquote(url.path), dict(parse_qsl(url.query)))

    do_HEAD = do_GET

    def reply(self, status, body=b"", headers=None):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *arguments):
        pass


class Hub(Handler):
    """`server.commits` holds files by commit, and `server.refs` commits by repo and revision.

    Each of `server.failures` is a part of a path, a status and an error code, and fails one
    request.
    """

    def answer(self, path, query):
        for failure in self.server.failures:
            part, status, code = failure
            if part in path:
                self.server.failures.remove(failure)
                return self.reply(status, headers={"X-Error-Code": code} if code else {})
        if found := re.fullmatch(r"/api/models/\w+/\w+/tree/(\w+)", path):
            files = self.server.commits[found[1]].items()
            return self.reply(
                200, [{"type": "file", "path": n, "size": len(d), "oid": "0"} for n, d in files]
            )
        if found := re.fullmatch(r"/api/models/(\w+/\w+)(?:/revision/(.+))?", path):
            return self.describe(found[1], found[2] or "main")
        if found := re.fullmatch(r"/\w+/\w+/resolve/(\w+)/(.+)", path):
            data = self.server.commits[found[1]][found[2]]
            return self.reply(
                200, data, {"X-Repo-Commit": found[1], "ETag": hashlib.sha256(data).hexdigest()}
            )
        return self.reply(404)

    def describe(self, repository, revision):
        commit = self.server.refs.get((repository, revision), revision)
        if commit not in self.server.commits:
            is_known = (repository, "main") in self.server.refs
            return self.reply(
                404, headers={"X-Error-Code": "RevisionNotFound" if is_known else "RepoNotFound"}
            )
        files = [
            {"rfilename": name, "size": len(data)}
            for name, data in self.server.commits[commit].items()
        ]
        return self.reply(200, {"id": repository, "sha": commit, "siblings": files})


class CloudStorage(Handler):
    """`server.objects` holds files by name. A `server.status` fails every request."""

    def answer(self, path, query):
        if self.server.status:
            return self.reply(
                self.server.status, {"error": {"code": self.server.status, "message": "No."}}
            )
        if path.rstrip("/") == "/storage/v1/b/adapters/o":
            return self.list_objects(query.get("prefix", ""))
        download, _, name = path.partition("/storage/v1/b/adapters/o/")
        if name not in self.server.objects:
            return self.reply(404, {"error": {"code": 404, "message": "Not Found"}})
        return self.reply(200, self.server.objects[name] if download else self.describe(name))

    def list_objects(self, prefix):
        names = [
            name.removeprefix(prefix) for name in self.server.objects if name.startswith(prefix)
        ]
        items = [self.describe(prefix + name) for name in names if "/" not in name]
        folders = {f"{prefix}{name.partition('/')[0]}/" for name in names if "/" in name}
        self.reply(200, {"kind": "storage#objects", "items": items, "prefixes": sorted(folders)})

    def describe(self, name):
        size = str(len(self.server.objects[name]))
        return {
            "kind": "storage#object",
            "bucket": "adapters",
            "name": name,
            "size": size,
            "generation": "1",
        }
