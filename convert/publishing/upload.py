"""Send a release's files to the Hub's storage, and then make them appear in one commit."""

import hashlib
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.hf_api import RepoSibling
from huggingface_hub.utils.sha import git_hash

from gguf_tools.common.errors import Error, some
from gguf_tools.common.steps import log_step

from .manifest import File, Manifest
from .repository import Repository

_COMMIT_TRIES = 3  # the Hub refuses a commit whose parent is no longer the newest


class Upload:
    """The next commit to a repository. Nobody sees a file that was sent before that is made.

    Nothing of it is on record, since the Hub drops what no commit takes up. So a rerun sends its files again.
    """

    def __init__(self, repository: Repository, folder: Path) -> None:
        self.repository, self._api, self._folder = repository, repository.api, folder
        self._sent: dict[str, hub.CommitOperationAdd] = {}

    def send(self, files: Sequence[File]) -> list[str]:
        """Send those that the repository lacks, from the folder. Gives the names that the commit needs no copy of.

        Raises `Error` if that fails, if a file is in the way there, or if a private repository no longer is.
        """
        repository = self.repository
        lacking = {file.name: file.sha256 for file in files if not repository.holds([file])}
        repository.check_free(lacking)
        if new := {name: digest for name, digest in lacking.items() if name not in self._sent}:
            if gone := [name for name in new if not (self._folder / name).is_file()]:
                raise Error(
                    f"{some(gone)} went from {repository.id} or from {self._folder} during the run, so nothing was "
                    "committed. Run again."
                )
            log_step("Uploading %s to %s", some(new), repository.id, has_own_bar=True)
            self._sent |= repository.call(partial(self._preupload, new))
        # The client lets go of a file that it has stored. A file that the Hub keeps in git goes with the commit.
        return [file.name for file in files if file.name not in lacking or not self._sent[file.name].path_or_fileobj]

    def _preupload(self, digests: Mapping[str, str]) -> dict[str, hub.CommitOperationAdd]:
        self.repository.list_files()  # building can take hours, in which the repository may have been made public
        additions = {name: hub.CommitOperationAdd(name, self._folder / name) for name in digests}
        self._api.preupload_lfs_files(self.repository.id, additions.values())
        if others := [name for name, it in additions.items() if it.upload_info.sha256.hex() != digests[name]]:
            raise Error(
                f"{some(others)} changed in {self._folder} after the checks, so nothing was committed. Run again."
            )
        # The client would leave these out of the commit in silence, and has no public way to tell.
        if ignored := [name for name, it in additions.items() if it._should_ignore]:
            raise Error(f"The .gitignore of {self.repository.id} keeps {some(ignored)} out. Change that file there.")
        return additions

    def commit(self, new: Manifest, small_files: Mapping[str, bytes]) -> str | None:
        """Commit the manifest's GGUF files and the small files, as far as they differ, and remove the obsolete ones.

        Gives the commit's id, or None if nothing differs. Raises `Error` as `send` does, or if the Hub refuses.
        """
        repository = self.repository
        self.send(new.files)
        large = {file.name: file.sha256 for file in new.files if not repository.holds([file])}
        small = {name: content for name, content in small_files.items() if not repository.has_content(name, content)}
        removed = repository.obsolete([*new.digests, *small_files])
        if not (large or small or removed):
            return None
        message = f"Release {', '.join(build.label for build in new.builds)} of revision {new.source.revision[:12]}"
        log_step("Committing to %s", repository.id, has_own_bar=True)
        made = repository.call(partial(self._commit, large, small, removed, message))
        repository.removed += removed
        return made

    def _commit(self, large: Mapping[str, str], small: Mapping[str, bytes], removed: Sequence[str], title: str) -> str:
        """Another's commit meanwhile is built upon, unless it has written one of the same files."""

        def has_landed(name: str, now: RepoSibling) -> bool:
            if name in small:
                return now.blob_id == git_hash(small[name]) or _is_stored_as(
                    now, hashlib.sha256(small[name]).hexdigest()
                )
            return name in large and _is_stored_as(now, large[name])

        repository, tries = self.repository, _COMMIT_TRIES
        while True:
            parent, present = repository.list_files()
            # A try that seemed to fail may have landed, and the Hub refuses to delete a file twice.
            pending = [name for name in (*large, *small) if not (name in present and has_landed(name, present[name]))]
            deleted = [name for name in removed if name in present]
            if changed := [it for it in (*pending, *deleted) if it in present and not repository.listed(present[it])]:
                raise Error(
                    f"{some(changed)} changed in {repository.id} during the run, so nothing was committed. Run again."
                )
            additions = [self._sent[it] if it in large else hub.CommitOperationAdd(it, small[it]) for it in pending]
            operations: list[hub.CommitOperation] = [*additions, *map(hub.CommitOperationDelete, deleted)]
            if not operations:
                return str(parent)
            try:
                return str(
                    self._api.create_commit(repository.id, operations, commit_message=title, parent_commit=parent).oid
                )
            except errors.HfHubHTTPError as error:
                if error.response.status_code != 412 or not (tries := tries - 1):
                    raise


def _is_stored_as(file: RepoSibling, sha256: str) -> bool:
    return file.lfs is not None and file.lfs.sha256 == sha256
