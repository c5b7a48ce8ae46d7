"""Turn what the Hub's client raises into a cause and a remedy."""

import contextlib
from collections.abc import Iterator

from huggingface_hub import errors

from gguf_tools.common.errors import Error
from gguf_tools.common.system_errors import cause_and_remedy


class Unreachable(Error):
    """The Hub gave no usable answer, so a cached copy may serve instead."""


@contextlib.contextmanager
def explained(repo: str, revision: str | None = None, name: str | None = None) -> Iterator[None]:
    """Raise any failure in the block as an `Error` about `repo`, or about its file `name`."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        raise _explain(error, repo, revision, f"{name} of {repo}" if name else repo) from error


def _explain(error: BaseException, repo: str, revision: str | None, subject: str) -> Error:
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    log_in = "set HF_TOKEN or run `hf auth login`"
    again = "finished downloads are kept, so a rerun resumes"
    if isinstance(error, errors.GatedRepoError):
        return Error(f"{repo} is gated. Accept its terms on its Hub page, and {log_in}.")
    if isinstance(error, errors.RevisionNotFoundError):
        return Error(f"{repo} has no revision '{revision}'. Give a branch, a tag or a commit that it has.")
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return Error(f"{subject} is not on the Hub. Try another --revision.")
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError) or status in (401, 403, 404):
        return Error(f"{repo} is neither a folder nor a Hub model that you can read. Check the name, or {log_in}.")
    if status == 429:
        return Unreachable(f"The Hub's rate limit stopped the download of {subject}. Wait, or {log_in}; {again}.")
    if isinstance(error, errors.OfflineModeIsEnabled):
        return Unreachable(f"Cannot download {subject}, since HF_HUB_OFFLINE is set. Unset it, or give a folder.")
    if isinstance(error, OSError) and error.filename:
        return Error(f"Cannot store {subject}: {cause_and_remedy(error)} HF_HOME moves the cache.")
    if status:
        cause = f"HTTP {status}"
    else:
        lines = str(error).strip().splitlines()
        cause = lines[0][:200] if lines else type(error).__name__
    return Unreachable(f"Cannot download {subject}: {cause}. Check the network and the cache's disk; {again}.")
