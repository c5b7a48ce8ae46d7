"""The repository on the Hub that a model is released to."""

import contextlib
import hashlib
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import huggingface_hub as hub
from huggingface_hub import errors

from gguf_tools.common.errors import Error

from ..checkpoint.hub.retries import retried
from . import manifest
from .manifest import Build, Manifest, read_manifest
from .recipe import Entry

T = TypeVar("T")


class Repository:
    def __init__(self, entry: Entry, warnings: list[str], *, create: bool) -> None:
        """Makes sure that we may write, before any work is done. Without `create`, nothing is changed."""
        self._api = hub.HfApi()
        self.id = entry.repo or f"{entry.name}-GGUF"
        self.manifest: Manifest | None = None
        self._digests: dict[str, str | None] = {}
        if not hub.get_token():
            raise Error("Uploading needs a token with write access. Set HF_TOKEN, or pass --no-upload.")
        if not entry.repo:
            self.id = f"{self._call(self._api.whoami)['name']}/{self.id}"
        if create:
            self._call(lambda: self._api.create_repo(self.id, private=entry.private, exist_ok=True))
        elif not self._call(lambda: self._api.repo_exists(self.id)):
            return
        self._call(lambda: self._api.auth_check(self.id, write=True))
        info = self._call(lambda: self._api.model_info(self.id, files_metadata=True))
        self._digests = {it.rfilename: it.lfs.sha256 if it.lfs else it.blob_id for it in info.siblings or []}
        if manifest.NAME in self._digests:
            path = self._call(lambda: self._api.hf_hub_download(self.id, manifest.NAME, revision=info.sha))
            self.manifest = read_manifest(Path(str(path)), warnings)

    def holds(self, build: Build) -> bool:
        return all(self._digests.get(file.name) == file.sha256 for file in build.files)

    def release(self, new: Manifest, folder: Path, texts: list[Path]) -> str | None:
        """One commit, which also removes the files that only the last release had. None if nothing differs."""
        files = [file for build in new.builds for file in build.files]
        added = [folder / file.name for file in files if self._digests.get(file.name) != file.sha256]
        added += [path for path in texts if self._digests.get(path.name) != _git_digest(path)]
        earlier = {file.name for build in (self.manifest.builds if self.manifest else []) for file in build.files}
        removed = earlier - {file.name for file in files}
        if not added and not removed & self._digests.keys():
            return None

        def commit() -> str:
            # A try that seemed to fail may have landed, and the Hub refuses to delete a file twice.
            present = {it.rfilename for it in self._api.model_info(self.id).siblings or []} if removed else set()
            operations: list[hub.CommitOperation] = [
                *(hub.CommitOperationAdd(path.name, path) for path in added),
                *(hub.CommitOperationDelete(name) for name in sorted(removed & present)),
            ]
            message = f"Release {', '.join(build.label for build in new.builds)} of revision {new.source.revision[:12]}"
            return str(self._api.create_commit(self.id, operations, commit_message=message).oid)

        return self._call(commit)

    def _call(self, request: Callable[[], T]) -> T:
        with self._explained():
            return retried(request)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause = error.__cause__ if isinstance(error, RuntimeError) and error.__cause__ else error
            status = cause.response.status_code if isinstance(cause, errors.HfHubHTTPError) else None
            if status in (401, 403):
                raise Error(
                    f"The Hub refuses the token for {self.id} (HTTP {status}). Set HF_TOKEN to one with write access."
                ) from None
            # A storage URL is signed, so none is shown.
            told = getattr(cause, "server_message", None) if status else f"{type(cause).__name__}: {cause}"
            detail = re.sub(r"https?://\S+", "<URL>", str(told or "")).replace(hub.get_token() or "\0", "<token>")
            raise Error(
                f"Cannot publish to {self.id}: {f'HTTP {status} ' if status else ''}{detail:.300}. "
                "The files are kept, so a rerun only uploads."
            ) from None


def _git_digest(path: Path) -> str:
    data = path.read_bytes()
    return hashlib.sha1(b"blob %d\0" % len(data) + data, usedforsecurity=False).hexdigest()
