"""Where calibration keeps what it has finished."""

from dataclasses import dataclass
from pathlib import Path

from gguf_tools.storage.scratch import Scratch

from ..running.bookmark import Bookmark


@dataclass(frozen=True)
class Workspace:
    """A folder for each step's scratch file. Unless it `is_kept` for resuming, nothing in it outlasts the process."""

    folder: Path
    is_kept: bool = False

    def scratch(self, step: str) -> Scratch:
        """The file for a step's bulky results."""
        return Scratch(self.folder, f"{step}.data" if self.is_kept else None)

    def bookmark(self, step: str) -> Bookmark | None:
        """How far a step has come. One whose scratch file is gone starts afresh."""
        if not self.is_kept:
            return None
        if not (self.folder / f"{step}.data").exists():
            (self.folder / f"{step}.bookmark").unlink(missing_ok=True)
        return Bookmark(self.folder, step)
