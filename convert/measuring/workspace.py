"""Where calibration keeps what it has finished."""

from contextlib import ExitStack
from pathlib import Path

from gguf_tools.storage.saved_work import SavedWork
from gguf_tools.storage.scratch import Scratch

from ..running.resume_state import ResumeState


class Workspace(ExitStack):
    """Each step's files: among the `saved` work of a run with --resume, or else nameless, `near` the output.

    They are closed when its `with` block ends, so write the outputs inside that.
    """

    def __init__(self, near: Path, saved: SavedWork | None) -> None:
        super().__init__()
        self.near, self._saved = near, saved

    def scratch(self, step: str) -> Scratch:
        """Open the file for a step's bulky results. Call it before `resume_state`, since it empties a damaged one."""
        return self.enter_context(Scratch(self._saved.folder, f"{step}.data") if self._saved else Scratch(self.near))

    def resume_state(self, step: str) -> ResumeState | None:
        """How far a step has come, if that is recorded."""
        return ResumeState(self._saved.folder / f"{step}.data") if self._saved else None
