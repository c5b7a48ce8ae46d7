"""Read a file on the Hub by HTTP range requests, so that it never takes disk space."""

import re
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import huggingface_hub as hub
import numpy as np
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from gguf_tools.common.arrays import Bytes
from gguf_tools.common.errors import Error
from gguf_tools.storage.inputs import InputFile

from .errors import explained
from .retries import retried

# Scales and norms are many and tiny, and mostly lie side by side, so small reads share pages.
_PAGE = 1 << 16
_TIMEOUT_SECONDS: float = 60
_SLAB = 8 << 20  # the most that a strided read asks for at once


class _Answer(NamedTuple):
    data: bytes
    file_size: int


@dataclass(frozen=True)
class RemoteFile(InputFile):
    """A file that is read over HTTP. It holds no token: each process that reads it uses its own."""

    url: str

    def __getstate__(self) -> dict[str, object]:
        return self.__dict__

    @classmethod
    def on_hub(cls, repo: str, commit: str, name: str) -> "RemoteFile":
        """Open a file of one commit. Raises `Error` if the server refuses, or ignores range requests."""
        url = hub.hf_hub_url(repo, name, revision=commit)
        label = Path(repo, name)
        return cls(path=label, size=_page(url, label, 0).file_size, modified=0, url=url)

    def read(self, offset: int, size: int) -> Bytes:
        """Fetch `size` bytes from `offset` on. Raises `Error` if that fails even after retries."""
        if size >= _PAGE:
            data = _range(self.url, self.path, offset, size).data
        else:
            pages = range(offset // _PAGE, (offset + size - 1) // _PAGE + 1)
            joined = b"".join(_page(self.url, self.path, page).data for page in pages)
            start = offset % _PAGE
            data = joined[start : start + size]
        if len(data) != size:
            raise self._changed()
        return np.frombuffer(data, np.uint8).copy()

    def read_strided(self, offset: int, size: int, stride: int, count: int) -> Bytes:
        """Fetch `count` pieces of `size` bytes that begin `stride` bytes apart, one to a row."""
        pieces = np.empty((count, size), np.uint8)
        step = max(_SLAB // stride, 1)
        for first in range(0, count, step):
            rows = min(step, count - first)
            slab = self.read(offset + first * stride, (rows - 1) * stride + size)
            pieces[first : first + rows] = np.ndarray((rows, size), np.uint8, slab.data, 0, (stride, 1))
        return pieces


@lru_cache(maxsize=256)
def _page(url: str, label: Path, page: int) -> _Answer:
    return _range(url, label, page * _PAGE, _PAGE)


def _range(url: str, label: Path, offset: int, size: int) -> _Answer:
    headers = build_hf_headers() | {"Range": f"bytes={offset}-{offset + size - 1}", "Accept-Encoding": "identity"}

    def request() -> _Answer:
        # Streamed, so that a server which sends the whole file is left before it has.
        with hub.get_session().stream(
            "GET", url, headers=headers, follow_redirects=True, timeout=_TIMEOUT_SECONDS
        ) as response:
            hf_raise_for_status(response)
            given = re.fullmatch(rf"bytes {offset}-\d+/(\d+)", response.headers.get("Content-Range", ""))
            if response.status_code != 206 or not given:
                raise Error(f"The server ignores range requests for {label}. Run without --remote and --scheduler.")
            return _Answer(response.read(), file_size=int(given[1]))

    with explained("/".join(label.parts[:-1]), None, label.name):
        return retried(request)
