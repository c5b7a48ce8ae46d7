"""The files of a model, on disk or on the Hub."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gguf_tools.common.system_errors import os_errors
from gguf_tools.storage.documents import read_object
from gguf_tools.storage.inputs import InputFile

from .raw import RawTensor


class Folder(ABC):
    """The files of one model. Their names are relative, with `/` between their parts."""

    is_local = False
    streams_weights = False  # its safetensors files are read over HTTP, and are never on disk
    is_only_planned = False  # set for a dry run of a Hub model, which streams what it can
    commit: str | None = None  # if it is from the Hub

    def __init__(self, label: str, model_id: str) -> None:
        self.label = label  # what messages call it
        self.model_id = model_id  # "org/name" or "name"
        self.opened: list[Path] = []  # every file that was read: no output replaces one, and each is in the fingerprint
        self.streamed: dict[str, str] = {}  # the ETag of each file that is read over HTTP, by name

    @property
    def sides(self) -> tuple["Folder", ...]:
        """The folders that are seen as this one: for most, only itself."""
        return (self,)

    @abstractmethod
    def names(self, subfolder: str = "") -> list[str]:
        """The sorted names of the files directly in `subfolder`; none if it does not exist."""

    @abstractmethod
    def has(self, name: str) -> bool:
        """Whether there is such a file. Nothing is downloaded."""

    @abstractmethod
    def fetch(self, names: list[str]) -> list[Path]:
        """Where the files are on disk, once any download is done."""

    def prepare_weights(self, names: list[str]) -> None:
        """Announce weight files that are about to be opened, so that any downloads can run side by side."""
        self.fetch(names)

    def file(self, name: str) -> InputFile:
        """Open a file, downloading it if need be. Raises `Error` if it cannot be read."""
        path = self.fetch([name])[0]
        self.opened.append(path)
        return InputFile.at(path)

    def json(self, name: str) -> dict[str, Any]:
        """The object in a JSON file, or an empty one if there is no such file. Raises `Error` if it is damaged."""
        return read_object(self.file(name)) if self.has(name) else {}


class LocalFolder(Folder):
    """A model's folder on disk."""

    is_local = True

    def __init__(self, path: Path) -> None:
        full = Path(os.path.abspath(path))  # noqa: PTH100 - a link's own name is the one that the user chose
        super().__init__(str(path), _model_id(full))
        self.path = path

    def names(self, subfolder: str = "") -> list[str]:
        """The sorted names of the files in `subfolder`. Raises `Error` if it cannot be listed."""
        directory = self.path / subfolder
        with os_errors("list", self.path):
            entries = list(directory.iterdir()) if directory.is_dir() else []
        return sorted(entry.relative_to(self.path).as_posix() for entry in entries if not entry.is_dir())

    def has(self, name: str) -> bool:
        """Whether there is such a file or link."""
        # A dangling link counts, so that it is reported, and not taken for a file that the model lacks.
        return os.path.lexists(self.path / name)

    def fetch(self, names: list[str]) -> list[Path]:
        """The paths of the files, whether or not they exist."""
        return [self.path / name for name in names]


class HeldFolder(LocalFolder):
    """A model or an adapter that is in memory. Its small files are in a temporary folder, and its tensors in none."""

    def __init__(self, path: Path, label: str, model_id: str, tensors: Sequence[RawTensor]) -> None:
        super().__init__(path)
        self.label, self.model_id, self.tensors = label, model_id, tensors


def _model_id(path: Path) -> str:
    """The folder's name; or `org/name`, for `models--org--name/snapshots/COMMIT` in the Hub's cache."""
    cached = re.fullmatch(r"models--(.+)", path.parent.parent.name)
    if cached and path.parent.name == "snapshots":
        return cached[1].replace("--", "/")
    return path.name
