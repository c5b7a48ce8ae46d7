"""Range requests. The Hub counts each redirect against its rate limit, so the address that it signs is kept."""

import re
import threading
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urljoin, urlsplit

import huggingface_hub as hub
import numpy as np
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from gguf_tools.common.arrays import Bytes
from gguf_tools.common.buffers import reused
from gguf_tools.common.errors import Error

from .errors import explained
from .retries import Outage, retried

_TIMEOUT_SECONDS: float = 60
_MOST_REDIRECTS = 10
_EXPIRED_STATUSES = {400, 401, 403, 404, 410}  # storage services differ in what they answer

_addresses: dict[str, str] = {}  # by the file's URL on the Hub
_resolving: dict[str, threading.Lock] = defaultdict(threading.Lock)
_outages: dict[Path, Outage] = defaultdict(Outage)  # by repository


class RangesIgnored(Error):
    """The server sends whole files only."""


class Answer(NamedTuple):
    """The bytes of a range, which are fewer if the file ends in it."""

    data: Bytes
    file_size: int


def start_anew(url: str, label: Path) -> None:
    """Forget what an earlier run in this process learnt about a file, whose token may have been another."""
    _addresses.pop(url, None)
    _outages.pop(label.parent, None)


def fetch_range(url: str, label: Path, offset: int, size: int) -> Answer:
    """Raises `Error` if it fails even after retries. `label` is the repository and the file's name."""

    def request() -> Answer:
        if known := _addresses.get(url):
            try:
                return _get(url, known, label, offset, size)
            except HfHubHTTPError as error:
                if error.response.status_code not in _EXPIRED_STATUSES:
                    raise
        with _resolving[url]:
            address = _addresses.get(url)
            if address is None or address is known:  # otherwise another thread has just renewed it
                address = _addresses[url] = _resolve(url)
        return _get(url, address, label, offset, size)

    with explained(label.parent.as_posix(), None, label.name):
        return retried(request, outage=_outages[label.parent])


def _resolve(url: str) -> str:
    """Where the bytes are. It asks for no range, so that the address is signed for all of the file."""
    address = url
    for _ in range(_MOST_REDIRECTS):
        headers = _headers(url, address)
        response = hub.get_session().head(address, headers=headers, follow_redirects=False, timeout=_TIMEOUT_SECONDS)
        if not response.has_redirect_location:
            hf_raise_for_status(response)
            break
        address = urljoin(address, response.headers["Location"])
        if not _is_on_hub(url, address):
            break
    return address


def _is_on_hub(url: str, address: str) -> bool:
    return urlsplit(address)[:2] == urlsplit(url)[:2]


def _headers(url: str, address: str) -> dict[str, str]:
    """The token goes to the Hub alone."""
    return build_hf_headers(token=None if _is_on_hub(url, address) else False) | {"Accept-Encoding": "identity"}


def _get(url: str, address: str, label: Path, offset: int, size: int) -> Answer:
    headers = _headers(url, address) | {"Range": f"bytes={offset}-{offset + size - 1}"}
    session = hub.get_session()
    # Streamed, so that a server which sends the whole file is left before it has.
    with session.stream("GET", address, headers=headers, follow_redirects=True, timeout=_TIMEOUT_SECONDS) as response:
        hf_raise_for_status(response)
        given = re.fullmatch(rf"bytes {offset}-(\d+)/(\d+)", response.headers.get("Content-Range", ""))
        data = _body(response, size) if response.status_code == 206 and given else None
        if data is None or not given:
            raise RangesIgnored(f"The server ignores range requests for {label}. Run without --remote and --scheduler.")
        return Answer(data, file_size=int(given[2]))


def _body(response: Any, size: int) -> Bytes | None:
    """None if it is longer than `size`."""
    data: Bytes = reused(size, np.uint8)
    filled = 0
    for chunk in response.iter_bytes():
        if filled + len(chunk) > size:
            return None
        data.data[filled : filled + len(chunk)] = chunk
        filled += len(chunk)
    return data[:filled]
