"""Open a model by what the user typed: a folder or a Hub id."""

import os
import re
from pathlib import Path

from gguf_tools.common.errors import Error

from .folder import Folder, LocalFolder

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


def open_folder(source: str | os.PathLike[str], revision: str | None = None, *, remote: bool = False) -> Folder:
    """Open a folder on disk or, if there is none of that name, a model on the Hub.

    `revision` is a branch, tag or commit of a Hub model, and `remote` streams its weights instead of downloading them.
    Raises `Error` if `source` is neither.
    """
    text, path = os.fspath(source), Path(source)
    if os.path.isdir(path):  # noqa: PTH112 - it never raises
        if revision:
            raise Error(f"--revision is for a Hub id, but {text} is a folder. Leave it out.")
        return LocalFolder(path)
    if os.path.lexists(path):
        remedy = "use gguf-requant" if path.suffix == ".gguf" else "give the folder that holds config.json"
        raise Error(f"{text} is a file, not a model's folder: {remedy}.")
    repo = text.replace(os.sep, "/")
    if not _HUB_ID.fullmatch(repo):
        raise Error(f"There is no folder {text}. Give a model's folder, or a Hub id such as org/name.")

    from .hub.folder import open_hub  # the Hub's client is slow to import

    return open_hub(repo, revision, remote)
