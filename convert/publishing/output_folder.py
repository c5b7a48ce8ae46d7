"""The folder in which a model's release is built."""

import contextlib
import os
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from gguf_tools.common.errors import Error
from gguf_tools.container.header import MAGIC
from gguf_tools.container.parts import whole_path
from gguf_tools.container.reader import read_gguf
from gguf_tools.storage.digests import remember_digest
from gguf_tools.storage.renaming import Replacement, replace_all
from gguf_tools.storage.saved_work import discard_saved_work_in
from gguf_tools.storage.targets import existing_folder, explained
from gguf_tools.storage.temporaries import resume_folder

from .manifest import File, sha256_of
from .ownership import Destination


class OutputFolder(Destination):
    """Each file is made in `staging`, and gets its place only once its digest is on record.

    So a run that is killed leaves no file that the next would have to take for somebody else's.
    `inputs` are the files that the recipe reads, which are never replaced.
    """

    def __init__(self, path: Path, inputs: Collection[Path]) -> None:
        super().__init__(str(path))
        self.path, self.staging = path, path / ".building"
        self._inputs = inputs
        self._sizes: set[tuple[str, int]] = set()  # of the GGUF files that we wrote

    def recognize(self, files: Iterable[File]) -> None:
        """Take note of their sizes, by which one that is damaged is still known as ours."""
        self._sizes |= {(file.name, file.size_bytes) for file in files}

    def size_of(self, name: str) -> int | None:
        """None, if there is no such file. What is no regular file has the size -1."""
        path = self.path / name
        return path.stat().st_size if path.is_file() else -1 if os.path.lexists(path) else None

    def digest_of(self, name: str) -> str:
        """The SHA-256 of a file that is there."""
        return sha256_of(self.path / name) if (self.path / name).is_file() else "no file"

    def is_ours(self, name: str) -> bool:
        """Whether there is such a file as we wrote it, or what is left of one."""
        return super().is_ours(name) or self._is_wreck(name)

    def _is_wreck(self, name: str) -> bool:
        """No program could load it, and it has the size that we gave it, or is a GGUF file that was cut short."""
        path, size = self.path / name, self.size_of(name) or 0
        sizes = [each for listed, each in self._sizes if listed == name and each >= size]
        if not sizes or not path.is_file():
            return False
        with contextlib.suppress(Error):
            read_gguf(path)
            return False
        with explained(path), path.open("rb") as file:
            return size in sizes or MAGIC.startswith(file.read(len(MAGIC)))

    def check_free(self, digests: Mapping[str, str]) -> None:
        """Raise `Error` unless files with these names and digests can be put there with no loss."""
        if read := [name for name in digests if self._is_input(name)]:
            raise Error(f"The output {self.path / read[0]} is also an input of the recipe. Move it, or give a label.")
        super().check_free(digests)

    @contextlib.contextmanager
    def staged(self) -> Iterator[None]:
        """For the steps that make files in `staging`. If they fail, the work that a rerun resumes from stays."""
        self._clear_staging()
        try:
            yield
            self.discard_saved_work()  # of types that the recipe no longer has
        finally:
            self._clear_staging()

    def has_saved_work(self, files: Sequence[File]) -> bool:
        """Whether an interrupted run had begun the build with these parts."""
        return resume_folder(self.staging / files[0].name).exists()

    def discard_saved_work(self) -> None:
        """Delete all that interrupted runs have kept to resume from."""
        for folder in (self.path, self.staging):
            discard_saved_work_in(folder)

    def room(self) -> int:
        """The free bytes of its disk, with those that an interrupted run left in `staging` to be used or deleted."""
        with explained(self.path):
            left = [path.lstat() for path in self.staging.rglob("*")]
            free = shutil.disk_usage(existing_folder(self.staging)).free
        return free + sum(min(it.st_size, 512 * getattr(it, "st_blocks", it.st_size)) for it in left)

    def _clear_staging(self) -> None:
        with contextlib.suppress(OSError):
            for path in self.staging.glob("[!.]*"):
                if path.is_dir():  # of a download
                    shutil.rmtree(path)
                else:
                    path.unlink()
            self.staging.rmdir()

    def install(self, staged: Mapping[str, Path], digests: Mapping[str, str], kept: Collection[str] = ()) -> None:
        """Give each staged file the name that is its key. `check_free` must have passed for its digest.

        Our earlier files of the same build go, if they are split or named otherwise, unless they are to be `kept`.
        """
        names = self._written_like([*staged, *(path.name for path in staged.values())])
        obsolete = self._removable([name for name in names if name not in staged and name not in kept])
        with explained(self.path):
            replace_all(
                {self.path / name: path for name, path in staged.items()},
                Replacement([self.path / it for it in obsolete]),
            )
        for name in staged:
            remember_digest(self.path / name, digests[name])
        self.removed += obsolete

    def earlier_files(self, files: Sequence[File]) -> list[str]:
        """The names of our files of the build with these parts, however they are split."""
        return self._removable(self._written_like(file.name for file in files))

    def _written_like(self, names: Iterable[str]) -> list[str]:
        wholes = {whole_path(Path(name)).name for name in names}
        return sorted({name for name, _ in self.written if whole_path(Path(name)).name in wholes})

    def size_of_all(self, names: Iterable[str]) -> int:
        """The bytes of these files together."""
        return sum(self.size_of(name) or 0 for name in names)

    def is_foreign(self, name: str) -> bool:
        """Whether there is such a file that we may not replace. An input of the recipe is one."""
        return super().is_foreign(name) or self._is_input(name)

    def remove(self, names: Sequence[str]) -> None:
        """Remove those of these files that are ours."""
        for name in self._removable(names):
            with explained(self.path / name):
                (self.path / name).unlink()
            self.removed.append(name)

    def _removable(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if self.is_ours(name) and not self._is_input(name)]

    def _is_input(self, name: str) -> bool:
        return (self.path / name).exists() and any(map((self.path / name).samefile, self._inputs))
