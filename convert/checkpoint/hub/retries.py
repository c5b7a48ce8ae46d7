"""Try a request to the Hub again, as its documentation asks: wait as long as it says, else longer each time."""

import logging
import time
from collections.abc import Callable
from typing import TypeVar

from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

from .timeouts import time_limited

logger = logging.getLogger(__name__)

T = TypeVar("T")

_FIRST_WAIT = 0.5  # in seconds; it doubles with each attempt
_LONGEST_WAIT = 310  # the Hub counts requests in windows of five minutes
_TEMPORARY_STATUSES = {408, 429, 500, 502, 503, 504}


def retried(request: Callable[[], T], attempts: int = 6) -> T:
    """Call `request` with a timeout until it succeeds. Raises its error once no further try can help."""
    for attempt in range(1, attempts):
        try:
            with time_limited():
                return request()
        except Exception as error:
            cause = _temporary_cause(error)
            if cause is None:
                raise
            wait = _requested_wait(cause)
            if wait is None:
                wait = _FIRST_WAIT * 2 ** (attempt - 1)
            wait = min(wait, _LONGEST_WAIT)
            logger.info("Attempt %d of %d failed (%s); trying again in %g s", attempt, attempts, _summary(cause), wait)
            time.sleep(wait)
    with time_limited():
        return request()


def _temporary_cause(error: BaseException | None) -> BaseException | None:
    """The failure of the network or the server behind an error, if it is one that may pass."""
    while error:
        if isinstance(error, HfHubHTTPError):
            return error if error.response.status_code in _TEMPORARY_STATUSES else None
        # By name, because the client has changed its HTTP library between versions.
        if any(kind.__name__ == "TransportError" for kind in type(error).__mro__):
            return error
        error = error.__cause__
    return None


def _requested_wait(cause: BaseException) -> float | None:
    """The seconds that the server asks us to wait, if it says."""
    if not isinstance(cause, HfHubHTTPError):
        return None
    headers = cause.response.headers
    retry_after = headers.get("Retry-After", "")
    if retry_after.isdecimal():
        return float(retry_after)
    # Every answer may carry the rate limit's headers, but only a 429 is caused by it.
    limit = parse_ratelimit_headers(headers)
    if limit and cause.response.status_code == 429:
        return limit.reset_in_seconds
    return None


def _summary(cause: BaseException) -> str:
    """Never the error's own text, which may hold a signed URL."""
    if isinstance(cause, HfHubHTTPError):
        return f"HTTP {cause.response.status_code}"
    return type(cause).__name__
