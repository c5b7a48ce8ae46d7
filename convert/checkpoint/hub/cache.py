"""The Hub client's cache, in place of a Hub that cannot be reached.

A snapshot holds only the files that someone asked for, so a file that it lacks may well be in the model. Only the
commit's list of files, which the client keeps beside it, tells the two apart.
"""

import posixpath
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors

from gguf_tools.common.errors import Error, some

from ..folder import Folder
from .errors import Unreachable

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth")
# For messages alone: files that a conversion would do without, and so give another result.
_OPTIONAL_FILES = (
    "chat_template.jinja",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "generation_config.json",
    "hf_quant_config.json",
    "adapter_config.json",
    "modules.json",
    "config_sentence_transformers.json",
    "sentence_bert_config.json",
    "hadamard_packing.json",
    "README.md",
)


class CommitFolder(Folder):
    """One commit of a Hub model, whose list of files is known."""

    def __init__(self, repo: str, commit: str, files: list[str]) -> None:
        super().__init__(repo, repo)
        self.commit: str = commit
        self._files = set(files)

    def names(self, subfolder: str = "") -> list[str]:
        """The sorted names of the commit's files directly in `subfolder`."""
        return sorted(name for name in self._files if posixpath.dirname(name) == subfolder.rstrip("/"))

    def has(self, name: str) -> bool:
        """Whether the commit has such a file."""
        return name in self._files


class _CachedFolder(CommitFolder):
    def __init__(self, repo: str, commit: str, files: list[str], outage: Unreachable) -> None:
        super().__init__(repo, commit, files)
        self._outage = outage

    def fetch(self, names: list[str]) -> list[Path]:
        """The paths of the files in the cache. Raises `Error`, naming those that are not there."""
        found = {name: cached_path(self.label, self.commit, name) for name in names}
        paths = [path for path in found.values() if path]
        if len(paths) < len(found):
            needed = dict.fromkeys([*names, *filter(self.has, _OPTIONAL_FILES)])
            lacking = [name for name in needed if not cached_path(self.label, self.commit, name)]
            raise Error(f"The cached copy of {self.label} lacks {some(lacking, 50)}. {self._outage}")
        return paths


def cached_path(repo: str, commit: str, name: str) -> Path | None:
    """Where the cache has a file of a commit, if it does."""
    found = hub.try_to_load_from_cache(repo, name, revision=commit)
    return Path(found) if isinstance(found, str) else None


def has_cached_weights(repo: str, revision: str | None) -> bool:
    """Whether the cache holds a file of weights of this revision, and so may serve without the Hub."""
    try:
        commit = hub.resolve_revision(repo, revision=revision, local_files_only=True).resolved
        names = [file.path for file in hub.get_cached_repo_tree(repo, revision=commit)]
    except (errors.RevisionResolutionError, errors.CachedRepoTreeNotFoundError):
        return False
    return any(cached_path(repo, commit, name) for name in names if name.endswith(_WEIGHT_SUFFIXES))


def open_cached(repo: str, revision: str | None, outage: Unreachable) -> Folder:
    """Open the commit that `revision` named when it was last looked up. `outage` says why the Hub cannot be asked.

    Raises `Error` if there is no such commit, or if it is not known which files it has.
    """
    try:
        commit = hub.resolve_revision(repo, revision=revision, local_files_only=True).resolved
    except errors.RevisionResolutionError:
        raise outage from outage.__cause__
    try:
        listing = hub.get_cached_repo_tree(repo, revision=commit)
    except errors.CachedRepoTreeNotFoundError:
        # The client gives None for a file that is neither cached nor marked as absent.
        unknown = [name for name in _OPTIONAL_FILES if hub.try_to_load_from_cache(repo, name, revision=commit) is None]
        unknown.append("additional_chat_templates/")  # no mark says that a folder is absent
        raise Error(
            f"The cache has no list of the files of {repo}, so it is unknown whether the model has "
            f"{', '.join(unknown)}. {outage}"
        ) from outage
    return _CachedFolder(repo, commit, [file.path for file in listing], outage)
