"""Open a model by what the user typed: a folder or a Hub id."""

import os
import re
from pathlib import Path

from gguf_tools.common.errors import Error

from .folder import Folder, LocalFolder

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


def open_folder(source: str | os.PathLike[str], revision: str | None = None, *, remote: bool = False) -> Folder:
    """`remote` streams the weights of a Hub model."""
    text, path = os.fspath(source), Path(source)
    if os.path.isdir(path):  # noqa: PTH112 - it never raises
        if revision:
            raise Error(f"--revision is for a Hub id, but {text} is a folder. Leave it out.")
        return LocalFolder(path)
    if os.path.lexists(path):
        remedy = "use gguf-requant" if path.suffix == ".gguf" else "give the folder that holds config.json"
        raise Error(f"{text} is a file, not a model's folder: {remedy}.")
    if not _HUB_ID.fullmatch(text.replace(os.sep, "/")):
        raise Error(f"There is no folder {text}. Give a model's folder, or a Hub id such as org/name.")

    from .hub.folder import open_hub

    return open_hub(text.replace(os.sep, "/"), revision, remote)
