"""A model on the Hugging Face Hub. Each file is downloaded when it is first needed, all from one commit."""

import contextlib
import posixpath
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors

from gguf_tools.errors import Error

from .folder import Folder, LocalFolder

_PARALLEL_DOWNLOADS = 4


class HubFolder(Folder):
    def __init__(self, repo: str, commit: str, files: list[str]) -> None:
        super().__init__(repo, repo)
        self.commit = commit
        self._files = set(files)

    def names(self, subfolder: str = "") -> list[str]:
        return sorted(name for name in self._files if posixpath.dirname(name) == subfolder)

    def has(self, name: str) -> bool:
        return name in self._files

    def fetch(self, names: list[str]) -> list[Path]:
        failed = threading.Event()

        def download(name: str) -> Path:
            if failed.is_set():
                return Path()
            with explained(self.label, self.commit, name):
                return Path(hub.hf_hub_download(self.label, name, revision=self.commit))

        pool = ThreadPoolExecutor(_PARALLEL_DOWNLOADS)
        try:
            return list(pool.map(download, names))
        finally:
            failed.set()
            pool.shutdown(wait=False)


def open_hub(repo: str, revision: str | None) -> Folder:
    try:
        with explained(repo, revision):
            info = hub.model_info(repo, revision=revision, timeout=30)
    except Unreachable:
        cached = hub.try_to_load_from_cache(repo, "config.json", revision=revision)
        if not isinstance(cached, str):
            raise
        return _CachedFolder(repo, Path(cached).parent)
    _remember(repo, revision, str(info.sha))
    return HubFolder(repo, str(info.sha), [sibling.rfilename for sibling in info.siblings or []])


def _remember(repo: str, revision: str | None, commit: str) -> None:
    """Record which commit a branch names, as a download by that branch would, for a later run with no network."""
    if revision != commit:
        with contextlib.suppress(errors.HfHubHTTPError, errors.EntryNotFoundError, OSError):
            hub.hf_hub_download(repo, "config.json", revision=revision)


class _CachedFolder(LocalFolder):
    def __init__(self, repo: str, snapshot: Path) -> None:
        super().__init__(snapshot)
        self.label = f"{repo} (the cached copy, since the Hub cannot be reached)"


class Unreachable(Error):
    pass


@contextlib.contextmanager
def explained(repo: str, revision: str | None = None, name: str | None = None) -> Iterator[None]:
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
        return Unreachable(f"{subject} is not in the cache, and HF_HUB_OFFLINE is set. Unset it, or give a folder.")
    if isinstance(error, OSError) and error.filename:
        return Error(f"Cannot store {subject}: {error.strerror}. Check the cache's disk, or move it with HF_HOME.")
    cause = f"HTTP {status}" if status else (str(error).strip().splitlines() or [type(error).__name__])[0][:200]
    return Unreachable(f"Cannot download {subject}: {cause}. Check the network and the cache's disk; {again}.")
