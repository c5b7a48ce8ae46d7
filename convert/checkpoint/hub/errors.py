"""Turn what the Hub's client raises into a cause and a remedy."""

import contextlib
import re
from collections.abc import Iterator

from huggingface_hub import errors

from gguf_tools.common.errors import Error
from gguf_tools.common.system_errors import cause_and_remedy

from .failures import disk_error_behind, failure_behind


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
        raise _explain(error, repo, revision, name) from error


def _explain(error: BaseException, repo: str, revision: str | None, name: str | None) -> Error:
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    subject, failure = f"{name} of {repo}" if name else repo, failure_behind(error)
    status = failure and failure.status
    log_in = "set HF_TOKEN or run `hf auth login`"
    again = "finished downloads are kept, so a rerun resumes"
    if isinstance(error, errors.GatedRepoError):
        return Error(f"{repo} is gated. Accept its terms on its Hub page, and {log_in}.")
    if isinstance(error, errors.RevisionNotFoundError):
        return Error(f"{repo} has no revision '{revision}'. Give a branch, a tag or a commit that it has.")
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return Error(f"{subject} is not on the Hub. Try another --revision.")
    if name and failure and failure.is_refused_address:
        return Error(
            f"The Hub's storage refused the address that the Hub signed for {subject} ({failure.summary}). "
            f"Check this machine's clock and any proxy; {again}."
        )
    if name and status in (401, 403, 404):  # the model itself was found
        return Error(f"The Hub refused {subject} (HTTP {status}). Check that you may read its files, and {log_in}.")
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError) or status in (401, 403, 404):
        return Error(f"{repo} is neither a folder nor a Hub model that you can read. Check the name, or {log_in}.")
    if status == 429:
        return Unreachable(f"The Hub's rate limit stopped the download of {subject}. Wait, or {log_in}; {again}.")
    if isinstance(error, errors.OfflineModeIsEnabled):
        return Unreachable(f"Cannot download {subject}, since HF_HUB_OFFLINE is set. Unset it, or give a folder.")
    if not failure and (of_disk := disk_error_behind(error)):
        return Error(f"Cannot store {subject}: {cause_and_remedy(of_disk)} HF_HOME moves the cache.")
    if failure and status:
        cause = failure.summary
    else:
        lines = re.sub(r"\?\S+", "", str(error)).strip().splitlines()  # a URL's query may be a signature
        cause = lines[0][:200] if lines else type(error).__name__
    return Unreachable(f"Cannot download {subject}: {cause}. Check the network and the cache's disk; {again}.")
