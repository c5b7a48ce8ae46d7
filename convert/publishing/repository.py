"""The repository on the Hub that a model is released to."""

import hashlib
import logging
import re
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import huggingface_hub as hub
from huggingface_hub import errors

from gguf_tools.common.errors import Error

from ..checkpoint.hub.retries import retried
from . import manifest
from .manifest import Build, Manifest, read_manifest
from .recipe import Entry

logger = logging.getLogger(__name__)

T = TypeVar("T")


class Repository:
    """A model's repository: its `id`, its files, and the `manifest` of its last release.

    Making one raises `Error` unless the token may write, so that shows before any work is done. Without `create`,
    nothing on the Hub is changed.
    """

    def __init__(self, entry: Entry, warnings: list[str], *, create: bool) -> None:
        self._api = hub.HfApi()
        self.id = entry.repo or f"{entry.name}-GGUF"
        self.manifest: Manifest | None = None
        self._digests: dict[str, str | None] = {}  # by file name: the SHA-256 of an LFS file, else git's blob id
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
        for file in info.siblings or []:
            self._digests[file.rfilename] = file.lfs.sha256 if file.lfs else file.blob_id
        if manifest.NAME in self._digests:
            path = self._call(lambda: self._api.hf_hub_download(self.id, manifest.NAME, revision=info.sha))
            self.manifest = read_manifest(Path(str(path)), warnings)

    def holds(self, build: Build) -> bool:
        """Whether every file of this build is on the Hub, with the same content."""
        return all(self._digests.get(file.name) == file.sha256 for file in build.files)

    def release(self, new: Manifest, folder: Path, texts: list[Path]) -> str | None:
        """Upload the GGUF files in `folder` and the `texts`, as far as they differ from the Hub's, in one commit.

        The commit also removes the files that only the last release had. Gives its id, or None if nothing differs.
        Raises `Error` if the Hub refuses it.
        """
        files = [file for build in new.builds for file in build.files]
        added = [folder / file.name for file in files if self._digests.get(file.name) != file.sha256]
        added += [path for path in texts if self._digests.get(path.name) != _git_digest(path)]
        earlier_builds = self.manifest.builds if self.manifest else []
        earlier = {file.name for build in earlier_builds for file in build.files}
        removed = earlier - {file.name for file in files}
        if not added and removed.isdisjoint(self._digests):
            return None
        labels = ", ".join(build.label for build in new.builds)
        message = f"Release {labels} of revision {new.source.revision[:12]}"
        logger.info("Uploading %d files to %s", len(added), self.id)

        def commit() -> str:
            # A try that seemed to fail may have landed, and the Hub refuses to delete a file twice.
            present = self._file_names() if removed else set()
            operations: list[hub.CommitOperation] = [
                *(hub.CommitOperationAdd(path.name, path) for path in added),
                *(hub.CommitOperationDelete(name) for name in sorted(removed & present)),
            ]
            return str(self._api.create_commit(self.id, operations, commit_message=message).oid)

        return self._call(commit)

    def _file_names(self) -> set[str]:
        return {file.rfilename for file in self._api.model_info(self.id).siblings or []}

    def _call(self, request: Callable[[], T]) -> T:
        try:
            return retried(request)
        except Exception as error:
            raise Error(self._explain(error)) from None  # a traceback of the cause could show a signed URL

    def _explain(self, error: BaseException) -> str:
        if isinstance(error, RuntimeError) and error.__cause__:  # the client wraps the failure of an upload
            error = error.__cause__
        if isinstance(error, errors.HfHubHTTPError):
            status = error.response.status_code
            if status in (401, 403):
                return (
                    f"The Hub refuses the token for {self.id} (HTTP {status}). Set HF_TOKEN to one with write access."
                )
            cause = f"HTTP {status} {_without_secrets(str(error.server_message or ''))}"
        else:
            cause = _without_secrets(f"{type(error).__name__}: {error}")
        return f"Cannot publish to {self.id}: {cause}. The files are kept, so a rerun only uploads."


def _without_secrets(text: str) -> str:
    """The start of a message, without the token, and without URLs, since those for storage are signed."""
    text = re.sub(r"https?://\S+", "<URL>", text)
    if token := hub.get_token():
        text = text.replace(token, "<token>")
    return text[:300]


def _git_digest(path: Path) -> str:
    """The id that git gives a file with this content."""
    data = path.read_bytes()
    return hashlib.sha1(b"blob %d\0" % len(data) + data, usedforsecurity=False).hexdigest()
