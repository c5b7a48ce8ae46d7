"""The licence files of a release's sources. Most licences ask that whoever passes the weights on pass these on too."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from gguf_tools.common import limits
from gguf_tools.common.errors import Error
from gguf_tools.storage.documents import read_bytes
from gguf_tools.storage.inputs import InputFile

from ..checkpoint.folder import Folder, LocalFolder
from .about import stated_in
from .licence_names import DOCUMENT, is_licence

_INSIDE = re.compile(r"(\w[\w. -]*/)*\w[\w. -]*")
_TAKEN = ("readme.md", "template", "params", "system")  # by the release's other files


@dataclass
class LicenceFiles:
    """Their bytes, by the names that they have in the release."""

    contents: dict[str, bytes] = field(default_factory=dict)
    linked: str | None = None  # the one that `license_link` names

    def add(self, folder: Folder, name: str) -> str:
        """Take a file in, and give its name. One that another source has too, with other terms, gets a number."""
        content = _content_of(folder, name)
        wanted = re.sub(r"[^A-Za-z0-9._-]", "_", PurePosixPath(name).name).lstrip(".-")
        stem, dot, suffix = wanted.rpartition(".") if re.search(r"\.[a-z]+$", wanted) else (wanted, "", "")
        taken = {*_TAKEN, *(each.lower() for each, other in self.contents.items() if other != content)}
        choices = [wanted, *(f"{stem}-{number}{dot}{suffix}" for number in range(2, len(taken) + 2))]
        free = next(each for each in choices if each.lower() not in taken)
        free = next((each for each in self.contents if each.lower() == free.lower()), free)
        self.contents[free] = content
        return free


def licence_files(folders: Sequence[Folder], link: str) -> LicenceFiles:
    """Those of all the folders, and the document that `link` names. Raises `Error` if one cannot be read."""
    found, name = LicenceFiles(), link.removeprefix("./")
    if _INSIDE.fullmatch(name) and DOCUMENT.fullmatch(PurePosixPath(name).name):
        holders = [folder for folder in folders if name in folder.names(name.rpartition("/")[0])]
        if holders:  # of an adapter and its base, the one whose card has the link
            holders.sort(key=lambda folder: str(stated_in(folder).get("license_link")).removeprefix("./") != name)
            found.linked = found.add(holders[0], name)
    for folder in folders:
        for each in filter(is_licence, folder.names()):
            found.add(folder, each)
    return found


def licence_beside(gguf: Path, link: str) -> LicenceFiles:
    """Only the licence that a GGUF file's own link names: what else lies beside it need not be the model's."""
    found, folder, name = LicenceFiles(), LocalFolder(gguf.parent), link.removeprefix("./")
    if is_licence(name) and name in folder.names():
        found.linked = found.add(folder, name)
    return found


def _content_of(folder: Folder, name: str) -> bytes:
    (path,) = folder.fetch([name])
    if isinstance(folder, LocalFolder):  # in a stranger's clone, a link could lead to any file of the publisher's
        home, target = folder.path.resolve(), path.resolve()
        if not (target.is_relative_to(_cache_of(home) or home) or is_licence(target.name)):
            raise Error(f"{path} leads to {target}, outside the model, which is not published. Copy the licence in.")
    return read_bytes(InputFile.at(path, limits.MAX_SETTINGS_BYTES))


def _cache_of(folder: Path) -> Path | None:
    """The Hub client's cache, if the folder is in it. All files there are links."""
    return next((each.parent for each in folder.parents if each.name.startswith("models--")), None)
