"""The files of a model, on disk or on the Hub."""

import os
import re
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from gguf_tools.common.errors import Error
from gguf_tools.storage.documents import read_object
from gguf_tools.storage.inputs import InputFile


class Folder(ABC):
    """Names are relative, with `/` between their parts."""

    is_local = False
    commit: str | None = None  # if it is from the Hub

    def __init__(self, label: str, model_id: str) -> None:
        self.label = label
        self.model_id = model_id  # "org/name" or "name"
        self.opened: list[Path] = []

    @abstractmethod
    def names(self, subfolder: str = "") -> list[str]: ...

    @abstractmethod
    def has(self, name: str) -> bool: ...

    @abstractmethod
    def fetch(self, names: list[str]) -> list[Path]:
        """Where the files are on disk, once any download is done."""

    def prepare_weights(self, names: list[str]) -> None:
        """They are about to be opened, so any downloads can run side by side."""
        self.fetch(names)

    def file(self, name: str) -> InputFile:
        path = self.fetch([name])[0]
        self.opened.append(path)
        return InputFile.at(path)

    def json(self, name: str) -> dict[str, Any]:
        """The file's object; an empty one if there is no such file."""
        return read_object(self.file(name)) if self.has(name) else {}


class LocalFolder(Folder):
    is_local = True

    def __init__(self, path: Path) -> None:
        full = Path(os.path.abspath(path))  # noqa: PTH100 - a link's own name is the one that the user chose
        cached = re.fullmatch(r"models--(.+)", full.parent.parent.name) if full.parent.name == "snapshots" else None
        super().__init__(str(path), cached[1].replace("--", "/") if cached else full.name)
        self.path = path

    def names(self, subfolder: str = "") -> list[str]:
        try:
            entries = list((self.path / subfolder).iterdir()) if (self.path / subfolder).is_dir() else []
        except OSError as error:
            raise Error(f"Cannot list {self.path}: {error.strerror}. Check its permissions.") from error
        return sorted(entry.relative_to(self.path).as_posix() for entry in entries if not entry.is_dir())

    def has(self, name: str) -> bool:
        # A dangling link counts, so that it is reported, and not taken for a file that the model lacks.
        return os.path.lexists(self.path / name)

    def fetch(self, names: list[str]) -> list[Path]:
        return [self.path / name for name in names]
