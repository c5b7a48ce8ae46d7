"""A stand-in for the Hub on loopback, which the real client talks to."""

import base64
import hashlib
import json
import re
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import yaml

TOKEN, READ_TOKEN = "hf_stand_in_write", "hf_stand_in_read"
_PART = 1 << 20
# The Hub's validator is not public. These rules are from its docs and its refusals, with a few of its licences.
_LICENCES = (
    r"apache-2\.0|mit|bsd-3-clause|cc-by(-nc)?(-sa)?-4\.0|gpl-3\.0|openrail|llama[234](\.\d)?|gemma|unknown|other"
)
_CARD_RULES = {
    "license": (_LICENCES, "must be one of [apache-2.0, mit, ...]"),
    "license_name": (r"[a-z0-9.-]+", "fails to match the required pattern: /^[a-z0-9-.]+$/"),
    "license_link": (r"https://\S+|LICENSE(\.md)?", "must be a valid uri with a scheme matching the https pattern"),
    "base_model": (r"[\w.-]+(/[\w.-]+)?", "is not valid. Use a model id from https://hf.co/models."),
    "datasets": (r"[\w.-]+(/[\w.-]+)?", "is not valid. If possible, use a dataset id from https://hf.co/datasets."),
    "base_model_relation": ("adapter|merge|quantized|finetune", "must be one of [adapter, merge, quantized, finetune]"),
    "language": ("[a-z]{2,3}|code|multilingual", "is not valid. It must be an ISO 639-1, 639-2 or 639-3 code."),
    "tags": ("(?s).+", "must be a string"),
}


def git_digest(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


def commit_of(files):
    return hashlib.sha1(
        repr(sorted((name, hashlib.sha1(data).digest()) for name, data in files.items())).encode()
    ).hexdigest()


def card_errors(text):
    front = re.match(r"---\r?\n(.*?)^---", text, re.DOTALL | re.MULTILINE)
    try:  # every value is text to this loader, and Norwegian's `no` is to the Hub's too
        fields = (front and yaml.load(front[1], yaml.BaseLoader)) or {}
    except yaml.YAMLError as error:
        return [f"Invalid YAML in README.md: {error}"]
    return [
        f'"{key}" with value "{value}" {words}'
        for key, (pattern, words) in _CARD_RULES.items()
        if fields.get(key)
        for value in (fields[key] if isinstance(fields[key], list) else [fields[key]])
        if not (isinstance(value, str) and re.fullmatch(pattern, value))
    ]


class Hub(ThreadingHTTPServer):
    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.env = {"HF_ENDPOINT": self.url, "HF_HOME": str(home), "HF_HUB_CACHE": str(home / "hub"), "HF_TOKEN": ""}
        self.env["HF_HUB_DISABLE_XET"] = "1"  # it speaks Git LFS until `use_xet` is called
        self.env["HF2GGUF_RETRY_SECONDS"] = "4"
        self.storage = None  # the second server, once `sign` has started it
        self.xet = None  # likewise for `use_xet`
        self.cards = []  # each text that was validated
        self.ignored = set()  # the names that a .gitignore keeps out of commits
        self.weight_bytes = []  # the size of each answer that holds a part of a safetensors file
        self.commits = []
        self.large_files = {}
        self.parts = {}
        self.ignores_ranges = False
        self.repos = {}
        self.private = set()
        self.gated = set()
        self.earlier = {}  # the files of each commit that a client has seen
        self.before = {}  # by pattern of a request: a function to call before it is answered
        self.requests = []
        self.faults = []
        self.stalled = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def serve_this_process(self, monkeypatch):
        """The client has read its variables already, so `env` serves only new processes."""
        from huggingface_hub import constants, hf_api
        from huggingface_hub.utils._xet import abort_xet_session

        monkeypatch.setattr(constants, "ENDPOINT", self.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", self.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", self.env["HF_HUB_CACHE"])
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", not self.xet)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(hf_api.api, "endpoint", self.url)
        if self.xet:
            for name, value in self.env.items():
                if name.startswith("HF_XET_"):
                    monkeypatch.setenv(name, value)
            abort_xet_session()  # the next one reads them

    def use_xet(self):
        """Speak Xet from now on, as the Hub does by default. Call it before `serve_this_process`."""
        from tests.support.xet import XetStorage

        self.xet = XetStorage(self)
        self.env |= {
            "HF_HUB_DISABLE_XET": "0",
            "HF_XET_CACHE": f"{self.env['HF_HOME']}/xet",
            "HF_XET_DATA_DEFAULT_CAS_ENDPOINT": self.xet.url,  # so that the client knows no other
            "HF_XET_CLIENT_RETRY_BASE_DELAY": "2ms",
        }
        return self.xet

    def add(self, repo, folder):
        self.repos[repo] = {path.name: path.read_bytes() for path in folder.iterdir()}

    def fail(self, request, outcome, times=10**9, code=None, headers=None):
        """Answer requests that match "METHOD path" with a status, or in one of two bad ways.

        "drop" sends half a body and hangs up. "stall" sets `stalled`, and sends nothing until the client leaves.
        """
        self.faults.append({"request": request, "outcome": outcome, "times": times, "code": code, "headers": headers})

    def sign(self, uses=10**9):
        """Redirect requests for weights to another host, as the Hub does. An address expires after so many uses."""
        self.storage = Storage(uses, self.weight_bytes)
        return self.storage

    def shutdown(self):
        for server in filter(None, (self.storage, self.xet)):
            server.shutdown()
            server.server_close()
        super().shutdown()

    def count(self, request):
        return sum(bool(re.search(request, seen)) for seen in self.requests)

    def handle_error(self, *_):
        pass  # a client that hangs up is no news


class Storage(ThreadingHTTPServer):
    def __init__(self, uses, weight_bytes):
        super().__init__(("127.0.0.1", 0), StorageHandler)
        self.uses, self.weight_bytes = uses, weight_bytes
        self.signed = {}  # by path: the bytes, and the uses that are left
        self.tokens = []
        self.connections = set()
        self.ignores_ranges = False
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def address_of(self, data):
        path = f"/{uuid.uuid4().hex}"
        self.signed[path] = [data, self.uses]
        return f"http://127.0.0.1:{self.server_port}{path}"

    def handle_error(self, *_):
        pass


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def answer(self):
        request = f"{self.command} {unquote(urlsplit(self.path).path)}"
        self.server.requests.append(request)
        self.body = self.read_body()
        for pattern, action in self.server.before.items():
            if re.search(pattern, request):
                action()
        fault = next((it for it in self.server.faults if it["times"] and re.search(it["request"], request)), None)
        self.drops = bool(fault) and fault["outcome"] == "drop"
        if fault:
            fault["times"] -= 1
            if fault["outcome"] == "stall":
                self.server.stalled.set()
                return self.rfile.read()
            if not self.drops:
                return self.refuse(fault["outcome"], fault["code"], fault["headers"])
        for pattern, route in self.routes().items():
            if match := re.fullmatch(pattern.replace("REPO", "([^/]+/[^/]+?)"), request):
                return route(*match.groups())
        return self.refuse(404)

    do_GET = do_HEAD = do_POST = do_PUT = answer

    @property
    def token(self):
        return self.headers.get("Authorization", "").removeprefix("Bearer ")

    def read_body(self):
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        chunks = []
        while size := int(self.rfile.readline(), 16):
            chunks.append(self.rfile.read(size + 2)[:size])
        self.rfile.readline()
        return b"".join(chunks)

    def routes(self):
        return {
            "GET /api/whoami-v2": self.whoami,
            "POST /api/repos/create": self.create,
            "GET /api/models/REPO/auth-check/write": lambda _: self.may_write() and self.send({}),
            "POST /api/validate-yaml": self.validate,
            r"GET /api/models/REPO/xet-(read|write)-token/\w+": self.grant_xet,
            "POST /api/models/REPO/preupload/main": self.preupload,
            r"POST /REPO\.git/info/lfs/objects/batch": self.batch,
            r"PUT /storage/(\w+)/(\d+)": self.put_part,
            r"POST /storage/(\w+)": self.join_parts,
            "POST /api/models/REPO/commit/main": self.commit,
            "GET /api/models/REPO/tree/([^/]+)": self.tree,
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

    def refuse(self, status, code=None, headers=None):
        if headers is None:
            headers = {"Retry-After": 0, "RateLimit": '"api";r=0;t=0'} if status == 429 else {}
        self.send({"error": code or "refused"}, status, headers | ({"X-Error-Code": code} if code else {}))

    def files(self, repo, revision):
        files = self.server.repos.get(repo)
        if repo in self.server.private and self.token not in (TOKEN, READ_TOKEN):
            return self.refuse(401, "RepoNotFound")
        if files is None:
            return self.refuse(404, "RepoNotFound")
        self.server.earlier[repo, commit_of(files)] = dict(files)
        if revision in (None, "main"):
            return files
        if (repo, revision) not in self.server.earlier:
            return self.refuse(404, "RevisionNotFound")
        return self.server.earlier[repo, revision]

    def info(self, repo, revision):
        if (files := self.files(repo, revision)) is not None:
            siblings = [
                {"rfilename": name, "size": len(data), "blobId": git_digest(data)}
                | (
                    {"lfs": {"size": len(data), "sha256": hashlib.sha256(data).hexdigest(), "pointerSize": 130}}
                    if name.endswith(".gguf")
                    else {}
                )
                for name, data in files.items()
            ]
            access = {"private": repo in self.server.private, "gated": repo in self.server.gated and "manual"}
            self.send({"id": repo, "sha": commit_of(files), "siblings": siblings} | access)

    def tree(self, repo, revision):
        if (files := self.files(repo, revision)) is not None:
            self.send(
                [{"type": "file", "path": name, "size": len(it), "oid": git_digest(it)} for name, it in files.items()]
            )

    def download(self, repo, revision, name):
        if (files := self.files(repo, revision)) is None:
            return None
        if repo in self.server.gated and self.token not in (TOKEN, READ_TOKEN) and name != "README.md":
            return self.refuse(401, "GatedRepo")
        if name not in files:
            return self.refuse(404, "EntryNotFound", {"X-Repo-Commit": commit_of(files)})
        data = files[name]
        headers = {"X-Repo-Commit": commit_of(files), "ETag": f'"{hashlib.sha256(data).hexdigest()}"'}
        if xet_hash := self.server.xet and self.server.xet.hashes.get(hashlib.sha256(data).hexdigest()):
            route = f"{self.server.url}/api/models/{repo}/xet-read-token/{commit_of(files)}"
            headers |= {"X-Xet-Hash": xet_hash, "Link": f'<{route}>; rel="xet-auth"'}
        is_weights = name.endswith(".safetensors")
        if is_weights and self.server.storage:
            address = self.server.storage.address_of(data)
            return self.send(b"", 302, headers | {"Location": address, "X-Linked-Size": len(data)})
        return self.send_range(data, headers, self.server.weight_bytes if is_weights and self.command == "GET" else [])

    def send_range(self, data, headers, sizes):
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if not wanted or self.server.ignores_ranges:
            sizes.append(len(data))
            return self.send(data, 200, headers)
        first, last = int(wanted[1]), min(int(wanted[2] or len(data)), len(data) - 1)
        sizes.append(last + 1 - first)
        return self.send(data[first : last + 1], 206, headers | {"Content-Range": f"bytes {first}-{last}/{len(data)}"})

    def may_write(self):
        return self.token == TOKEN or self.refuse(403 if self.token == READ_TOKEN else 401)

    def grant_xet(self, repo, scope):
        if self.may_write() if scope == "write" else self.files(repo, None) is not None:
            body, headers = self.server.xet.access(scope)
            self.send(body, headers=headers)

    def validate(self):
        self.server.cards.append(json.loads(self.body)["content"])
        errors = [{"message": text} for text in card_errors(self.server.cards[-1])]
        self.send({"errors": errors, "warnings": []}, 400 if errors else 200)

    def whoami(self):
        role = {TOKEN: "write", READ_TOKEN: "read"}.get(self.token)
        return self.send({"name": "user", "auth": {"accessToken": {"role": role}}}) if role else self.refuse(401)

    def create(self):
        if self.may_write():
            asked = json.loads(self.body)
            repo = f"{asked['organization']}/{asked['name']}"
            status = 409 if repo in self.server.repos else 200
            if status == 200 and (asked.get("visibility") == "private" or asked.get("private")):
                self.server.private.add(repo)
            self.server.repos.setdefault(repo, {})
            self.send({"url": f"{self.server.url}/{repo}"}, status)

    def preupload(self, repo):
        if self.may_write():
            files, answers = self.server.repos[repo], []
            for path in (file["path"] for file in json.loads(self.body)["files"]):
                is_large = path.endswith(".gguf")
                held = path in files and (
                    hashlib.sha256(files[path]).hexdigest() if is_large else git_digest(files[path])
                )
                answers.append(
                    {
                        "path": path,
                        "uploadMode": "lfs" if is_large else "regular",
                        "shouldIgnore": path in self.server.ignored,
                        "oid": held or None,
                    }
                )
            self.send({"files": answers})

    def batch(self, _repo):
        if self.may_write():
            objects = json.loads(self.body)["objects"]
            for each in objects:
                if each["oid"] not in self.server.large_files:
                    place = f"{self.server.url}/storage/{each['oid']}"
                    parts = {f"{number + 1:05}": f"{place}/{number}" for number in range(-(-each["size"] // _PART))}
                    each["actions"] = {"upload": {"href": place, "header": {"chunk_size": str(_PART), **parts}}}
            self.send({"transfer": "multipart", "objects": objects})

    def put_part(self, oid, number):
        self.server.parts[oid, int(number)] = self.body
        self.send(b"stored", headers={"ETag": f"part-{number}"})

    def join_parts(self, oid):
        data = b"".join(self.server.parts[oid, part["partNumber"] - 1] for part in json.loads(self.body)["parts"])
        if hashlib.sha256(data).hexdigest() != oid:
            return self.refuse(422)
        self.server.large_files[oid] = data
        return self.send({})

    def commit(self, repo):
        if self.may_write():
            files = dict(self.server.repos[repo])
            for line in map(json.loads, self.body.splitlines()):
                value = line["value"]
                if line["key"] == "header" and value.get("parentCommit", commit_of(files)) != commit_of(files):
                    self.refuse(412)
                    return
                if line["key"] == "file":
                    files[value["path"]] = base64.b64decode(value["content"])
                    if value["path"] == "README.md" and card_errors(files["README.md"].decode()):
                        self.send({"error": "Invalid metadata in README.md"}, 400)
                        return
                elif line["key"] == "lfsFile":
                    if value["oid"] not in self.server.large_files:
                        self.send({"error": "An LFS pointer pointed to a file that does not exist."}, 400)
                        return
                    files[value["path"]] = self.server.large_files[value["oid"]]
                elif line["key"] == "deletedFile":
                    del files[value["path"]]
            self.server.repos[repo] = files
            self.server.commits.append(repo)
            self.send(
                {"commitUrl": f"{self.server.url}/{repo}/commit/{commit_of(files)}", "commitOid": commit_of(files)}
            )


class StorageHandler(Handler):
    drops = False

    def do_GET(self):
        self.server.connections.add(self.client_address)
        self.server.tokens += self.headers.get_all("Authorization", [])
        entry = self.server.signed[self.path]
        entry[1] -= 1
        return self.send_range(entry[0], {}, self.server.weight_bytes) if entry[1] >= 0 else self.refuse(403)
