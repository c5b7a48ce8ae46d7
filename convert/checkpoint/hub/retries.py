"""Try a request to the Hub again, as its documentation asks: wait as long as it says, else longer each time."""

import re
import time
from collections.abc import Callable
from typing import TypeVar

from huggingface_hub.errors import HfHubHTTPError

T = TypeVar("T")

_LONGEST_WAIT = 310  # the Hub counts requests in windows of five minutes
_PASSING_STATUSES = {408, 429, 500, 502, 503, 504}


def retried(request: Callable[[], T], attempts: int = 6) -> T:
    for attempt in range(attempts - 1):
        try:
            return request()
        except Exception as error:
            if (wait := _wait_after(error, 0.5 * 2**attempt)) is None:
                raise
            time.sleep(min(wait, _LONGEST_WAIT))
    return request()


def _wait_after(error: BaseException | None, usual: float) -> float | None:
    """None if another try cannot help."""
    while error:
        if isinstance(error, HfHubHTTPError):
            headers = error.response.headers
            told = re.fullmatch(r"(\d+)", headers.get("Retry-After", ""))
            if error.response.status_code == 429:
                told = told or re.search(r"\bt=(\d+)", headers.get("RateLimit", ""))
            return None if error.response.status_code not in _PASSING_STATUSES else float(told[1]) if told else usual
        # By name, because the client has changed its HTTP library between versions.
        if any(kind.__name__ == "TransportError" for kind in type(error).__mro__):
            return usual
        error = error.__cause__
    return None
