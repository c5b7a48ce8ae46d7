"""A model on the Hugging Face Hub. Each file is downloaded when it is first needed, all from one commit."""

import contextlib
import posixpath
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors

from gguf_tools.common.errors import Error
from gguf_tools.storage.inputs import InputFile

from ..folder import Folder, LocalFolder
from .errors import Unreachable, explained
from .remote import RemoteFile
from .retries import retried

_PARALLEL_DOWNLOADS = 4


class HubFolder(Folder):
    def __init__(self, repo: str, commit: str, files: list[str]) -> None:
        super().__init__(repo, repo)
        self.commit: str = commit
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


class _StreamedFolder(HubFolder):
    def prepare_weights(self, names: list[str]) -> None:
        if pickled := [name for name in names if not name.endswith(".safetensors")]:
            raise Error(f"Only safetensors can be streamed, and {self.label} has {pickled[0]}. Run without --remote.")

    def file(self, name: str) -> InputFile:
        return RemoteFile.on_hub(self.label, self.commit, name) if name.endswith(".safetensors") else super().file(name)


def open_hub(repo: str, revision: str | None, remote: bool) -> Folder:
    try:
        with explained(repo, revision):
            info = retried(lambda: hub.model_info(repo, revision=revision, timeout=30), attempts=3)
    except Unreachable:
        cached = hub.try_to_load_from_cache(repo, "config.json", revision=revision)
        if not isinstance(cached, str):
            raise
        return _CachedFolder(repo, Path(cached).parent)
    _remember(repo, revision, str(info.sha))
    return (_StreamedFolder if remote else HubFolder)(
        repo, str(info.sha), [sibling.rfilename for sibling in info.siblings or []]
    )


def _remember(repo: str, revision: str | None, commit: str) -> None:
    """Record which commit a branch names, as a download by that branch would, for a later run with no network."""
    if revision != commit:
        with contextlib.suppress(errors.HfHubHTTPError, errors.EntryNotFoundError, OSError):
            hub.hf_hub_download(repo, "config.json", revision=revision)


class _CachedFolder(LocalFolder):
    def __init__(self, repo: str, snapshot: Path) -> None:
        super().__init__(snapshot)
        self.commit = snapshot.name
        self.label = f"{repo} (the cached copy, since the Hub cannot be reached)"
