"""The repository on the Hub that a model is released to."""

import hashlib
import re
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

import huggingface_hub as hub
from huggingface_hub import errors

from gguf_tools.common.errors import Error
from gguf_tools.common.steps import log_step

from ..checkpoint.hub.retries import retried
from . import manifest
from .manifest import File, Manifest, read_manifest, sha256_of
from .recipe import Entry

T = TypeVar("T")


class Repository:
    """A model's repository: its `id`, its files, and the `manifest` of its last release.

    Making one changes nothing on the Hub. It raises `Error` if the token is known not to write there, or if the recipe
    asks for a private repository and this one is public.
    """

    def __init__(self, entry: Entry, warnings: list[str]) -> None:
        self._api = hub.HfApi()
        self._private = entry.private
        self._warnings = warnings
        self.id = entry.repo or f"{entry.name}-GGUF"
        self.manifest: Manifest | None = None
        self._commit: str | None = None
        self._digests: dict[str, str | None] = {}  # by file name: the SHA-256 of an LFS file, else git's blob id
        if not hub.get_token():
            raise Error("Uploading needs a token with write access. Set HF_TOKEN, or pass --no-upload.")
        if not entry.repo:
            self.id = f"{self._writer()}/{self.id}"
        self._exists = self._call(lambda: self._api.repo_exists(self.id))
        if self._exists:
            self.refresh()
        elif entry.repo:
            self._writer()  # with no repository to ask about, the token's role is all that can be checked

    def create(self) -> None:
        """Create the repository, unless it exists. Raises `Error` if the Hub refuses."""
        if not self._exists:
            self._call(lambda: self._api.create_repo(self.id, private=self._private, exist_ok=True))
            self._exists = True
            self.refresh()  # someone else may have created it meanwhile

    def _writer(self) -> str:
        """The name of the token's user. Raises `Error` if the token is unknown, or may only read."""
        account = self._call(self._api.whoami)
        token = account.get("auth", {}).get("accessToken", {})
        if token.get("role") == "read":
            raise self._refused("it may only read")
        return str(account["name"])

    def refresh(self) -> None:
        """Read the list of its files, and its manifest."""
        self._call(lambda: self._api.auth_check(self.id, write=True))
        info = self._call(lambda: self._api.model_info(self.id, files_metadata=True))
        self._check_privacy(info)
        for file in info.siblings or []:
            self._digests[file.rfilename] = file.lfs.sha256 if file.lfs else file.blob_id
        self._commit = info.sha
        if path := self.small_file(manifest.NAME):
            self.manifest = read_manifest(path, self._warnings)

    def small_file(self, name: str) -> Path | None:
        """Where a copy of a file of the repository is, in the Hub's cache; None if it has no such file."""
        if name not in self._digests:
            return None
        return Path(str(self._call(lambda: self._api.hf_hub_download(self.id, name, revision=self._commit))))

    def fetch(self, files: Sequence[File], folder: Path) -> None:
        """Download files that it `holds` into `folder`. Raises `Error` if that fails, or one arrives damaged."""
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".") as scratch:  # the client leaves records of its own
            for file in files:
                log_step("Downloading %s from %s", file.name, self.id, has_own_bar=True)
                self._call(partial(self._download, file.name, scratch))
                if sha256_of(Path(scratch, file.name)) != file.sha256:
                    raise Error(f"{file.name} came damaged from {self.id}. Run again.")
                Path(scratch, file.name).replace(folder / file.name)

    def _download(self, name: str, folder: str) -> None:
        self._api.hf_hub_download(self.id, name, revision=self._commit, local_dir=folder)

    def _check_privacy(self, info: hub.ModelInfo) -> None:
        if self._private and not info.private:
            raise Error(
                f"{self.id} is public, but the recipe says private = true. "
                "Make it private in its settings on the Hub, or name another repo."
            )

    def holds(self, files: Sequence[File]) -> bool:
        """Whether each of these files is on the Hub, with the same content."""
        return all(self._digests.get(file.name) == file.sha256 for file in files)

    def release(self, new: Manifest, folder: Path, small: list[Path]) -> str | None:
        """Upload the GGUF files in `folder` and the `small` ones, as far as they differ from the Hub's, in one commit.

        The commit also removes the files that only the last release had. Gives its id, or None if nothing differs.
        Raises `Error` if the Hub refuses it, or if a repository that must be private no longer is.
        """
        added = [folder / file.name for file in new.files if not self.holds([file])]
        added += [path for path in small if self._digests.get(path.name) not in (_git_digest(path), sha256_of(path))]
        removed = _names_in(self.manifest) - _names_in(new) if self.manifest else set()
        if not added and removed.isdisjoint(self._digests):
            return None
        labels = ", ".join(build.label for build in new.builds)
        message = f"Release {labels} of revision {new.source.revision[:12]}"
        log_step("Uploading %d files to %s", len(added), self.id, has_own_bar=True)

        def commit() -> str:
            # Building and uploading can each take hours, in which the repository may have been made public.
            self._check_privacy(self._api.model_info(self.id))
            additions = [hub.CommitOperationAdd(path.name, path) for path in added]
            self._api.preupload_lfs_files(self.id, additions)
            info = self._api.model_info(self.id)
            self._check_privacy(info)
            # A try that seemed to fail may have landed, and the Hub refuses to delete a file twice.
            present = {file.rfilename for file in info.siblings or []}
            deletions = [hub.CommitOperationDelete(name) for name in sorted(removed & present)]
            return str(self._api.create_commit(self.id, [*additions, *deletions], commit_message=message).oid)

        return self._call(commit)

    def _call(self, request: Callable[[], T]) -> T:
        try:
            return retried(request)
        except Error:
            raise
        except Exception as error:
            raise self._explain(error) from None  # a traceback of the cause could show a signed URL

    def _refused(self, why: str) -> Error:
        return Error(f"The Hub refuses the token for {self.id} ({why}). Set HF_TOKEN to one with write access.")

    def _explain(self, error: BaseException) -> Error:
        if isinstance(error, RuntimeError) and error.__cause__:  # the client wraps the failure of an upload
            error = error.__cause__
        if isinstance(error, errors.HfHubHTTPError):
            status = error.response.status_code
            if status in (401, 403):
                return self._refused(f"HTTP {status}")
            cause = f"HTTP {status} {_without_secrets(str(error.server_message or ''))}"
        else:
            cause = _without_secrets(f"{type(error).__name__}: {error}")
        return Error(f"Cannot publish to {self.id}: {cause}. The files are kept, so a rerun only uploads.")


def _names_in(release: Manifest) -> set[str]:
    return {file.name for file in release.files} | set(release.other_files)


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
