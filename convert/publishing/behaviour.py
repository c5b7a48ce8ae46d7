"""Which runtimes a release's files are tried in, and what each finding means for the release."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from gguf_tools.common.diagnostics import Diagnostic, note
from gguf_tools.common.errors import Error
from gguf_tools.runtimes.installed import Runtime, identified, programs_in

from ..reports import Behaviour, FileVerdict, RuntimeVerdict
from .manifest import Build

# The template and the stop tokens are ours to mend. How a runtime computes a file that has passed gguf-verify is not.
_SHIPPED: tuple[Behaviour, ...] = ("chat", "tools", "thinking", "stop")
_UNSOUND: tuple[Behaviour, ...] = ("loading", "probabilities")  # then no other finding is a sign of the file's fault
_NOT_TRIED = "runtime-not-tried"


class Trials:
    """The runtimes of `--runtimes`, or with no such folders those on PATH."""

    def __init__(self, folders: Sequence[Path], warnings: list[Diagnostic]) -> None:
        self._folders, self._warnings = folders, warnings

    @cached_property
    def _runtimes(self) -> list[Runtime]:
        for folder in self._folders:
            if not programs_in([folder]):
                text = f"{folder} has no llama-server, so the files were not tried in that llama.cpp. Build it too."
                self._warnings.append(note(_NOT_TRIED, str(folder), text))
        found: dict[str, Runtime] = {}
        for program in programs_in(self._folders):
            try:
                runtime = identified(program)
                found.setdefault(runtime.name, runtime)
            except Error as error:
                self._warnings.append(note(_NOT_TRIED, str(program), f"{error} The files were not tried in it."))
        return list(found.values())

    def untried(self, build: Build) -> tuple[Runtime, ...]:
        """Those that have no verdict on the build, or could not be started for it."""
        known = {each.runtime for each in build.behaviour if "loading" not in each.not_checked}
        return tuple(runtime for runtime in self._runtimes if runtime.name not in known)

    def are_owed(self, build: Build) -> bool:
        """Whether a published file must be tried after all. A runtime that merely is on PATH is worth no download."""
        return bool(self._folders and self.untried(build))

    def recorded(self, build: Build, verdict: FileVerdict) -> FileVerdict:
        """The verdict with only those problems that stop a release. If it has none, the build keeps what was seen."""
        of_runtimes = [text for each in verdict.runtimes for text in each.problems().values()]
        problems = [text for text in verdict.problems if text not in of_runtimes]
        problems += [text for each in verdict.runtimes for text in _faults(each)]
        if not problems:
            tried = {each.runtime for each in verdict.runtimes}
            build.behaviour = [each for each in build.behaviour if each.runtime not in tried] + verdict.runtimes
            name = build.files[0].name
            self._warnings += [note("fails-in-runtime", name, f"{name} fails in {text}") for text in of_runtimes]
        return verdict.model_copy(update={"passed": not problems, "problems": problems})


def _faults(verdict: RuntimeVerdict) -> list[str]:
    if any(behaviour in verdict.failed for behaviour in _UNSOUND):
        return []
    return [
        f'{text} To publish it anyway, add accept = ["runtime-{behaviour}"].'
        for behaviour, text in verdict.problems().items()
        if behaviour in _SHIPPED
    ]
