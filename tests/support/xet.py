"""Xet's storage on loopback, for the real `hf_xet` client to upload to and download from.

A file is cut into chunks, which travel compressed in xorbs; a shard then says which runs of chunks make each file.
This rebuilds the bytes from those, and holds them to the SHA-256 in the shard. It does not check the BLAKE3 hashes,
and has no deduplication across clients, no version 2 of the routes and no upload grants: the client falls back.
"""

import hashlib
import itertools
import re
import struct
import threading
import time
from http.server import ThreadingHTTPServer

import lz4.frame

from tests.support.hub import Handler

_ENTRY = 48  # bytes of a shard's header, and of each of its entries
_HAS_PROOFS, _HAS_SHA256 = 1 << 31, 1 << 30
_LZ4, _GROUPED_LZ4 = 1, 2


def _hex(digest):
    """Xet writes a hash as four little-endian numbers."""
    return "".join(f"{word:016x}" for word in struct.unpack("<4Q", digest))


def _decoded(stored, scheme):
    data = lz4.frame.decompress(stored) if scheme in (_LZ4, _GROUPED_LZ4) else stored
    if scheme != _GROUPED_LZ4:
        return data
    plain, start = bytearray(len(data)), 0
    for lane in range(4):  # the first byte of every four comes first
        count = len(range(lane, len(data), 4))
        plain[lane::4] = data[start : start + count]
        start += count
    return bytes(plain)


class Xorb:
    def __init__(self, stored):
        self.stored, self.chunks, self.offsets = stored, [], [0]
        while (at := self.offsets[-1]) < len(stored) and stored[at] == 0:  # a chunk's version; a footer may follow
            size, plain_size = (int.from_bytes(stored[at + it : at + it + 3], "little") for it in (1, 5))
            self.chunks.append(_decoded(stored[at + 8 : at + 8 + size], stored[at + 4]))
            assert len(self.chunks[-1]) == plain_size
            self.offsets.append(at + 8 + size)


class XetStorage(ThreadingHTTPServer):
    """A host of its own, which shares the Hub's `requests`, `faults` and `before`, and fills its `large_files`."""

    ignores_ranges = False

    def __init__(self, hub):
        super().__init__(("127.0.0.1", 0), XetHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.hub, self.requests, self.faults, self.before = hub, hub.requests, hub.faults, hub.before
        self.stalled = hub.stalled
        self.xorbs = {}
        self.files = {}  # by Xet's hash: the xorb, the first chunk and the end of each run
        self.hashes = {}  # Xet's, by SHA-256
        self.tokens = set()  # all that it was shown
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def access(self, scope):
        """The body and the headers with which the Hub grants "read" or "write"."""
        token, until = f"xet-{scope}", int(time.time()) + 3600
        headers = {"X-Xet-Cas-Url": self.url, "X-Xet-Access-Token": token, "X-Xet-Token-Expiration": until}
        return {"casUrl": self.url, "accessToken": token, "exp": until}, headers

    def handle_error(self, *_):
        pass


class XetHandler(Handler):
    def routes(self):
        return {
            r"POST /v1/xorbs/default/(\w+)": self.put_xorb,
            "POST /v1/shards": self.put_shard,
            r"GET /v1/reconstructions/(\w+)": self.reconstruction,
            r"GET /xorbs/(\w+)": lambda name: self.send_range(self.server.xorbs[name].stored, {}, []),
            "POST /v1/telemetry": lambda: self.send({}),
        }

    def has_scope(self, *scopes):
        self.server.tokens.add(self.token)
        return self.token in [f"xet-{scope}" for scope in scopes] or self.refuse(401)

    def put_xorb(self, name):
        if self.has_scope("write"):
            is_new = name not in self.server.xorbs
            self.server.xorbs[name] = Xorb(self.body)
            self.send({"was_inserted": is_new})

    def put_shard(self):
        if not self.has_scope("write"):
            return None
        server = self.server
        entries = (self.body[at : at + _ENTRY] for at in range(_ENTRY, len(self.body), _ENTRY))
        while (header := next(entries))[:32] != b"\xff" * 32:
            flags, count = struct.unpack_from("<II", header, 32)
            runs = [(_hex(it[:32]), *struct.unpack_from("<II", it, 40)) for it in itertools.islice(entries, count)]
            others = list(itertools.islice(entries, count * bool(flags & _HAS_PROOFS) + bool(flags & _HAS_SHA256)))
            if any(xorb not in server.xorbs for xorb, _, _ in runs):
                return self.refuse(400)
            data = b"".join(chunk for xorb, first, end in runs for chunk in server.xorbs[xorb].chunks[first:end])
            digest, name = hashlib.sha256(data).hexdigest(), _hex(header[:32])
            if flags & _HAS_SHA256 and _hex(others[-1][:32]) != digest:
                return self.refuse(400)
            server.files[name], server.hashes[digest], server.hub.large_files[digest] = runs, name, data
        return self.send({"result": 1})

    def reconstruction(self, name):
        if not self.has_scope("read", "write"):
            return None
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        first_byte, last_byte = map(int, wanted.groups()) if wanted else (0, float("inf"))
        terms, places, skipped, at = [], {}, 0, 0
        for xorb_name, first, end in self.server.files[name]:
            xorb, chunks = self.server.xorbs[xorb_name], {"start": first, "end": end}
            size = sum(map(len, xorb.chunks[first:end]))
            if at + size <= first_byte:
                skipped += size
            elif at <= last_byte:
                terms.append({"hash": xorb_name, "range": chunks, "unpacked_length": size})
                stored = {"start": xorb.offsets[first], "end": xorb.offsets[end] - 1}
                place = {"url": f"{self.server.url}/xorbs/{xorb_name}", "range": chunks, "url_range": stored}
                places.setdefault(xorb_name, []).append(place)
            at += size
        if not terms:
            return self.refuse(416)
        return self.send({"offset_into_first_range": first_byte - skipped, "terms": terms, "fetch_info": places})
