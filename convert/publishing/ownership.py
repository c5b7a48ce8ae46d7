"""Which files a release may replace or remove: those that a record shows it wrote, and that have not changed since."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence

from gguf_tools.common.errors import Error, some

from .manifest import UNKNOWN_DIGEST, File, Manifest, Origin
from .recipe import Entry


class Destination(ABC):
    """The output folder, or the repository. `written` has the name and the SHA-256 of each file that we put there."""

    def __init__(self, label: str) -> None:
        self.label = label
        self.written: set[tuple[str, str]] = set()
        self.removed: list[str] = []  # by this run

    @abstractmethod
    def size_of(self, name: str) -> int | None:
        """None, if there is no such file."""

    @abstractmethod
    def digest_of(self, name: str) -> str:
        """The SHA-256 of a file that is there."""

    def has(self, name: str) -> bool:
        """Whether there is a file of that name."""
        return self.size_of(name) is not None

    def holds(self, files: Sequence[File]) -> bool:
        """Whether each of these files is there, with the same content."""
        is_there = all(self.size_of(file.name) == file.size_bytes for file in files)
        return is_there and all(self.digest_of(file.name) == file.sha256 for file in files)

    def is_ours(self, name: str) -> bool:
        """Whether there is such a file, as we wrote it."""
        digests = {digest for each, digest in self.written if each == name}
        return bool(digests) and self.has(name) and (UNKNOWN_DIGEST in digests or self.digest_of(name) in digests)

    def is_foreign(self, name: str) -> bool:
        """Whether there is such a file that we may not replace."""
        return self.has(name) and not self.is_ours(name)

    def has_content(self, name: str, content: bytes) -> bool:
        """Whether there is such a file, with these bytes."""
        return self.size_of(name) == len(content) and self.digest_of(name) == hashlib.sha256(content).hexdigest()

    def check_plan(self, files: Sequence[File]) -> None:
        """Raise `Error` if a file that is not ours is in the way of one build, which may be only planned."""
        sizes = [self.size_of(file.name) for file in files]
        if files[0].sha256 or sum(filter(None, sizes)) != sum(file.size_bytes for file in files) or None in sizes:
            self.check_free({file.name: file.sha256 for file in files})
        # Else they may be the very bytes that will be built, as when a manifest was lost. That shows afterwards.

    def check_free(self, digests: Mapping[str, str]) -> None:
        """Raise `Error` unless files with these names and digests can be put there with no loss."""
        taken = [name for name in digests if self.is_foreign(name)]
        if foreign := [name for name in taken if not digests[name] or self.digest_of(name) != digests[name]]:
            raise self.in_the_way(foreign)

    def in_the_way(self, names: Iterable[str]) -> Error:
        """The refusal to replace these files."""
        return Error(
            f"{self.label} has {some(names)}, which gguf-publish did not write for this model, or which was changed "
            "since. It is not replaced. Rename or delete it there, or give the release's file another name."
        )

    def check_same_model(self, earlier: Manifest, entry: Entry, source: Origin, recipe: str | None = None) -> None:
        """Raise `Error` if the files of another model's release are there, unless the entry `replaces` that.

        With `recipe`, the name of the recipe's file, also if another recipe released them.
        """
        others = {}
        if earlier.name != entry.name:
            others[earlier.name] = f"under the name {earlier.name}"
        if earlier.source.name != source.name and earlier.source.revision != source.revision:
            others[earlier.source.name] = f"from the source {earlier.source.name}"
        if recipe and earlier.recipe and earlier.recipe != recipe:
            others[earlier.recipe] = f"by the recipe {earlier.recipe}"
        if others and entry.replaces not in others and any(self.has(file.name) for file in earlier.files):
            raise Error(
                f"{self.label} holds a release that was made {' and '.join(others.values())}. Give this model another "
                f'name or repo. Or, to replace that release and its files, add replaces = "{next(iter(others))}".'
            )
