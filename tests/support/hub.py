"""A stand-in for the Hub on loopback, which the real client talks to."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


def commit_of(files):
    return hashlib.sha1(
        repr(sorted((name, hashlib.sha1(data).digest()) for name, data in files.items())).encode()
    ).hexdigest()


class Hub(ThreadingHTTPServer):
    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.env = {"HF_ENDPOINT": self.url, "HF_HOME": str(home), "HF_HUB_CACHE": str(home / "hub"), "HF_TOKEN": ""}
        self.repos = {}
        self.requests = []
        self.faults = []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def add(self, repo, folder):
        self.repos[repo] = {path.name: path.read_bytes() for path in folder.iterdir()}

    def fail(self, request, outcome, times=10**9, code=None):
        """Answer requests that match "METHOD path" with a status, or with "drop": half a body, then a hang-up."""
        self.faults.append({"request": request, "outcome": outcome, "times": times, "code": code})

    def count(self, request):
        return sum(bool(re.search(request, seen)) for seen in self.requests)

    def handle_error(self, *_):
        pass  # a client that hangs up is no news


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def answer(self):
        request = f"{self.command} {unquote(urlsplit(self.path).path)}"
        self.server.requests.append(request)
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = next((it for it in self.server.faults if it["times"] and re.search(it["request"], request)), None)
        self.drops = bool(fault) and fault["outcome"] == "drop"
        if fault:
            fault["times"] -= 1
            if not self.drops:
                return self.refuse(fault["outcome"], fault["code"])
        for pattern, route in self.routes().items():
            if match := re.fullmatch(pattern.replace("REPO", "([^/]+/[^/]+?)"), request):
                return route(*match.groups())
        return self.refuse(404)

    do_GET = do_HEAD = do_POST = do_PUT = answer

    def routes(self):
        return {
            "GET /api/models/REPO(?:/revision/(.+))?": self.info,
            "(?:GET|HEAD) /REPO/resolve/([^/]+)/(.+)": self.download,
        }

    def send(self, body, status=200, headers=None):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.close_connection = self.drops
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if self.drops else body)

    def refuse(self, status, code=None):
        headers = {"Retry-After": 0, "RateLimit": '"api";r=0;t=0'} if status == 429 else {}
        self.send({"error": code or "refused"}, status, headers | ({"X-Error-Code": code} if code else {}))

    def files(self, repo, revision):
        files = self.server.repos.get(repo)
        if files is None:
            return self.refuse(404, "RepoNotFound")
        return files if revision in (None, "main", commit_of(files)) else self.refuse(404, "RevisionNotFound")

    def info(self, repo, revision):
        if (files := self.files(repo, revision)) is not None:
            siblings = [
                {"rfilename": name, "size": len(data)}
                | (
                    {"lfs": {"size": len(data), "sha256": hashlib.sha256(data).hexdigest(), "pointerSize": 130}}
                    if name.endswith(".gguf")
                    else {}
                )
                for name, data in files.items()
            ]
            self.send({"id": repo, "sha": commit_of(files), "siblings": siblings})

    def download(self, repo, revision, name):
        if (files := self.files(repo, revision)) is None:
            return None
        if name not in files:
            return self.refuse(404, "EntryNotFound")
        data = files[name]
        headers = {"X-Repo-Commit": commit_of(files), "ETag": f'"{hashlib.sha256(data).hexdigest()}"'}
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if not wanted:
            return self.send(data, 200, headers)
        first, last = int(wanted[1]), min(int(wanted[2] or len(data)), len(data) - 1)
        return self.send(data[first : last + 1], 206, headers | {"Content-Range": f"bytes {first}-{last}/{len(data)}"})
