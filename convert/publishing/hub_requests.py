"""Make a request for a release, and say why it failed without showing a secret."""

import re
from collections.abc import Callable
from typing import TypeVar

import huggingface_hub as hub
from huggingface_hub import errors

from gguf_tools.common.errors import Error

from ..checkpoint.hub.retries import retried

T = TypeVar("T")


class TokenRefused(Error):
    """The token, or the lack of one, does not allow a request."""

    def __init__(self, repo: str, why: str) -> None:
        super().__init__(f"The Hub refuses the token for {repo} ({why}). Set HF_TOKEN to one with write access.")


def requested(request: Callable[[], T], repo: str, remedy: str) -> T:
    """What `request` gives, after any retries. Raises `Error`, which ends in `remedy` unless the token is the cause."""
    try:
        return retried(request)
    except Error:
        raise
    except Exception as error:
        raise _explained(error, repo, remedy) from None  # a traceback of the cause could show a signed URL


def _explained(error: BaseException, repo: str, remedy: str) -> Error:
    if isinstance(error, RuntimeError) and error.__cause__:  # the client wraps the failure of an upload
        error = error.__cause__
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        if status in (401, 403):
            return TokenRefused(repo, f"HTTP {status}")
        cause = f"HTTP {status} {_without_secrets(str(error.server_message or ''))}"
    else:
        cause = _without_secrets(f"{type(error).__name__}: {error}")
    return Error(f"Cannot publish to {repo}: {cause}. {remedy}")


def _without_secrets(text: str) -> str:
    """The start of a message, without the token, and without URLs, since those for storage are signed."""
    text = re.sub(r"https?://\S+", "<URL>", text)
    if token := hub.get_token():
        text = text.replace(token, "<token>")
    return text[:300]
