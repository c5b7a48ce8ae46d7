"""A model on the Hugging Face Hub. Each file is downloaded when it is first needed, all from one commit."""

import contextlib
import glob
import logging
import posixpath
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils.tqdm import tqdm

from gguf_tools.common.errors import Error, some
from gguf_tools.storage.inputs import InputFile

from ..folder import Folder, LocalFolder
from .errors import Unreachable, explained
from .remote import RemoteFile
from .retries import retried

logger = logging.getLogger(__name__)

_PARALLEL_DOWNLOADS = 4


class _TerminalBar(tqdm):
    """The client's progress bar, shown only on a terminal. Its count of files would otherwise fill logs."""

    def __init__(self, *args: Any, disable: bool | None = None, **kwargs: Any) -> None:
        super().__init__(*args, disable=disable, **kwargs)  # type: ignore[no-untyped-call]


class HubFolder(Folder):
    """One commit of a Hub model, whose files are downloaded into the Hub client's cache."""

    def __init__(self, repo: str, commit: str, files: list[str]) -> None:
        super().__init__(repo, repo)
        self.commit: str = commit
        self._files = set(files)

    def names(self, subfolder: str = "") -> list[str]:
        """The sorted names of the commit's files directly in `subfolder`."""
        return sorted(name for name in self._files if posixpath.dirname(name) == subfolder)

    def has(self, name: str) -> bool:
        """Whether the commit has such a file."""
        return name in self._files

    def fetch(self, names: list[str]) -> list[Path]:
        """The paths of the files in the cache, downloading those that are not there yet."""
        paths = []
        for name in names:
            with explained(self.label, self.commit, name):
                paths.append(Path(hub.hf_hub_download(self.label, name, revision=self.commit)))
        return paths

    def prepare_weights(self, names: list[str]) -> None:
        """Download these files and no others, several at a time. Raises `Error` if one fails."""
        # When interrupted, the client first finishes the files that it has begun. On a thread, it cannot delay Ctrl-C.
        background = ThreadPoolExecutor(max_workers=1)
        download = background.submit(
            hub.snapshot_download,
            self.label,
            revision=self.commit,
            allow_patterns=[glob.escape(name) for name in names],
            max_workers=_PARALLEL_DOWNLOADS,
            tqdm_class=_TerminalBar,
        )
        background.shutdown(wait=False)
        with explained(self.label, self.commit, some(names)):
            download.result()


class _StreamedFolder(HubFolder):
    streams_weights = True

    def prepare_weights(self, names: list[str]) -> None:
        """Download nothing. Raises `Error` if a file is of a kind that cannot be streamed."""
        if pickled := [name for name in names if not name.endswith(".safetensors")]:
            raise Error(f"Only safetensors can be streamed, and {self.label} has {pickled[0]}. Run without --remote.")

    def file(self, name: str) -> InputFile:
        """Open weights for range requests. Other files are downloaded."""
        if name.endswith(".safetensors"):
            return RemoteFile.on_hub(self.label, self.commit, name)
        return super().file(name)


def open_hub(repo: str, revision: str | None, remote: bool) -> Folder:
    """Open a Hub model at the commit that `revision` names now. `remote` streams its weights.

    If the Hub cannot be reached, this gives the cached copy. Raises `Error` if there is none, or if the Hub refuses.
    """
    try:
        with explained(repo, revision):
            info = retried(lambda: hub.model_info(repo, revision=revision, timeout=30), attempts=3)
    except Unreachable:
        cached = hub.try_to_load_from_cache(repo, "config.json", revision=revision)
        if not isinstance(cached, str):
            raise
        snapshot = Path(cached).parent
        logger.info("The Hub cannot be reached; using the cached commit %s of %s", snapshot.name, repo)
        return _CachedFolder(repo, snapshot)

    commit = str(info.sha)
    logger.info("Pinned %s to commit %s", repo, commit)
    _remember(repo, revision, commit)
    files = [sibling.rfilename for sibling in info.siblings or []]
    if remote:
        return _StreamedFolder(repo, commit, files)
    return HubFolder(repo, commit, files)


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
