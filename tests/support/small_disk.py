"""A folder that passes for a disk of a given size."""

import os
import shutil
from contextlib import suppress
from pathlib import Path


class SmallDisk:
    """`peak` is the most that it has held. That is taken before each removal or renaming, so none is missed.

    It does not see files with no name. It refuses no write: the test holds `peak` against `size`.
    """

    def __init__(self, root, size, monkeypatch):
        self.root, self.size, self.peak = root, size, 0
        usage = shutil.disk_usage(root)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=self.size - self.used()))
        for name in ("unlink", "replace", "rename"):
            monkeypatch.setattr(os, name, self._watching(getattr(os, name)))

    def used(self):
        sizes = {}
        for folder, _, names in os.walk(self.root):
            for name in names:
                with suppress(FileNotFoundError):
                    status = Path(folder, name).lstat()
                    sizes[status.st_ino] = 512 * status.st_blocks
        self.peak = max(self.peak, sum(sizes.values()))
        return sum(sizes.values())

    def leave(self, free):
        """Take the size at which so much is free now, and forget the peak."""
        self.size = self.peak = self.used()
        self.size += free

    def _watching(self, call):
        def watched(*arguments, **options):
            self.used()
            return call(*arguments, **options)

        return watched
