"""Bring a release's GGUF files up to date: plan, build and check them, in rounds if the disk cannot hold them all."""

from collections.abc import Sequence
from pathlib import Path

from gguf_tools.common.diagnostics import Diagnostic, note
from gguf_tools.common.errors import Error, some
from gguf_tools.common.steps import log_step
from gguf_tools.options.declaration import naming

from ..text.chunks import generating_once
from .building import Builder
from .checks import Checks
from .footprints import download_size, footprints_of, matrix_size
from .manifest import File
from .record import ReleaseRecord
from .release_file import ReleaseFile, together
from .schedule import Schedule, schedule_of
from .settings import Settings
from .upload import Upload


class Ladder:
    """All types of one model, and its side files. Each method raises `Error` if it cannot do its work.

    Without an `upload`, every file stays in the folder.
    """

    def __init__(
        self,
        record: ReleaseRecord,
        checks: Checks,
        upload: Upload | None,
        settings: Settings,
        warnings: list[Diagnostic],
    ) -> None:
        self._record, self._folder, self._builds = record, record.folder, record.builds
        self._checks, self._upload, self._settings, self._warnings = checks, upload, settings, warnings
        self.builder = Builder(record, settings, warnings)
        self.stale = [file for file in record.files if file.key not in record.builds]
        # All but those on the Hub that have passed what the recipe asks for.
        self.due = [
            file
            for file in record.files
            if record.found[file.key] != "published" or not checks.is_acceptable(record.builds[file.key])
        ]
        self.schedule = Schedule([[file.key for file in self.due]])
        self.skipped: set[str] = set()  # the keys of those whose round never came

    @property
    def has_passed(self) -> bool:
        """Whether no file is known to have a fault."""
        return not any(self._checks.problems.values())

    def plan(self) -> None:
        """Give each stale file its name and its size, and write nothing."""
        record, upload = self._record, self._upload
        self._builds |= record.editable
        # The side files come first, since a projector takes a share of the memory that the text model is to fit.
        for group in together(sorted(self._new(self.stale), key=lambda file: file.role == "model")):
            self._builds |= {build.type: build for build in self.builder.plan(group)}
        planned = [build.files for build in self._builds.values()]
        if record.wants_matrix:
            unmeasured = File(name=self.builder.matrix_path.name, size_bytes=-1, sha256="")
            planned.append([record.matrix.file if record.matrix else unmeasured])
        for parts in planned:  # what is in the way is checked again at the end
            if upload:
                upload.repository.check_plan(parts)
            if not parts[0].sha256:
                self._folder.check_plan(parts)

    def fit_to_the_disk(self, *, verifies: bool) -> None:
        """Make the `schedule`. A dry run only warns of too small a disk, since the real one may have another."""
        record, settings = self._record, self._settings
        if not self.stale and all(record.found[file.key] == "built" for file in self.due):
            return  # they are all there
        files = list(footprints_of(self.due, record, self.builder, settings, verifies=verifies))
        download = download_size(record) if verifies or self._new(self.stale) else 0
        matrix, name = matrix_size(record, self.builder, self.stale), record.inputs.recipe.entry.name
        try:
            self.schedule = schedule_of(files, record, download=download, matrix=matrix, uploads=settings.upload)
        except Error as error:
            if not settings.dry_run:
                raise
            self._warnings.append(note("too-little-disk", name, str(error)))
        if self.schedule.reason:
            self._warnings.append(note("small-disk", name, self.schedule.reason))
        whole = [[file.key for file in group] for group in together(self._new(self.stale))]
        for keys in self.schedule.rounds:  # a file may be refused apart from the others
            for group in together(self._new([file for file in self.stale if file.key in keys])):
                if (own := [file.key for file in group]) not in whole:
                    with naming(f"For lack of disk space, {some(own)} must be built apart from the other types"):
                        self.builder.plan_apart(group)

    def _new(self, files: Sequence[ReleaseFile]) -> list[ReleaseFile]:
        return [file for file in files if file.key not in self._record.editable]

    def climb(self) -> None:
        """Build and check each round's files, until one fails. Those of the last round are left to the commit."""
        folder, rounds = self._folder, self.schedule.rounds
        self.recall_failures([key for key in self._builds if all(key not in keys for keys in rounds)])
        folder.remove(self.schedule.in_the_way)
        with folder.staged(), generating_once():
            self._bring_matrix()
            for number, keys in enumerate(rounds):
                if number and not self.has_passed:
                    self.skipped = {key for later in rounds[number:] for key in later}
                    return
                if number:
                    self._upload_and_remove(rounds[number - 1])
                if len(rounds) > 1:
                    log_step("Round %d of %d", number + 1, len(rounds))
                    if not any(folder.has_saved_work(self._builds[key].files) for key in keys):
                        folder.discard_saved_work()  # it was counted as room
                self._build([file for file in self.stale if file.key in keys])
                self._check([file.key for file in self.due if file.key in keys])

    def clear_last_round(self) -> None:
        """After the commit. On so small a disk, the next model needs the room."""
        if len(self.schedule.rounds) > 1:
            self._folder.remove([file.name for key in self.schedule.rounds[-1] for file in self._builds[key].files])

    def recall_failures(self, keys: Sequence[str]) -> None:
        """Hold these files to the verdicts of earlier runs."""
        self._checks.recall_failures({key: self._builds[key] for key in keys})

    def _upload_and_remove(self, keys: Sequence[str]) -> None:
        assert self._upload
        self._folder.remove(self._upload.send([file for key in keys for file in self._builds[key].files]))
        self._upload.repository.remedy = "Run again. The files that were removed for lack of room are then built again."

    def _bring_matrix(self) -> None:
        record = self._record
        if record.matrix and any(file.uses_matrix for file in self.stale):
            self._bring_to_disk([record.matrix.file])
        elif not record.matrix and record.wants_matrix:
            record.matrix = self.builder.measure_matrix()
            record.install([record.matrix.file], [self._folder.staging / record.matrix.file.name])

    def _build(self, files: Sequence[ReleaseFile]) -> None:
        record = self._record
        for group in together(file for file in files if file.key in record.editable):
            self._edit(group)
        for group in together(self._new(files)):
            log_step("Converting %s to %s", record.inputs.recipe.entry.name, ", ".join(file.key for file in group))
            for build, parts in self.builder.build(group):
                self._builds[build.type] = build
                record.install(build.files, parts)

    def _edit(self, group: Sequence[ReleaseFile]) -> None:
        """Those that turn out to need other tensors are no longer `editable` afterwards."""
        earlier = {file.key: self._record.editable.pop(file.key) for file in group}
        for build in earlier.values():
            self._bring_to_disk(build.files)
        for (build, parts), changed in self.builder.edit(group, {key: self._path_of(key) for key in earlier}):
            self._builds[build.type], self._record.editable[build.type] = build, earlier[build.type]
            self._checks.inherit(build, earlier[build.type], changed)
            self._record.install(build.files, parts)

    def _check(self, keys: Sequence[str]) -> None:
        for key in keys:
            if self._record.found[key] == "published":
                self._bring_to_disk(self._builds[key].files)
        if keys:
            self._checks.run(self._builds, {key: self._path_of(key) for key in (*keys, *self._text_model_for(keys))})
            self._record.save()
        self.recall_failures(keys)

    def _text_model_for(self, keys: Sequence[str]) -> list[str]:
        """If these are all side files, the largest published model that is on disk, to check them with."""
        if any(self._builds[key].role == "model" for key in keys):
            return []
        due = {file.key for file in self.due}
        others = [build for key, build in self._builds.items() if build.role == "model" and key not in due]
        others.sort(key=lambda build: -build.size_bytes)
        return next(([build.type] for build in others if self._folder.holds(build.files)), [])

    def _bring_to_disk(self, files: Sequence[File]) -> None:
        folder = self._folder
        if self._upload and not folder.holds(files):
            folder.check_plan(files)
            self._upload.repository.fetch(files, folder.staging)
            self._record.install(files, [folder.staging / file.name for file in files])

    def _path_of(self, key: str) -> Path:
        return self._folder.path / self._builds[key].files[0].name
