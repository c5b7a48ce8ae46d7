"""Bring one model's release up to date: build what is stale, check it, and upload it."""

import logging
from collections.abc import Sequence
from pathlib import Path

from gguf_tools.common.errors import Error
from gguf_tools.common.extras import lacking
from gguf_tools.common.records import readable
from gguf_tools.common.steps import log_step
from gguf_tools.common.version import build as tool_version
from gguf_tools.container.parts import read_model, whole_path
from gguf_tools.storage.outputs import write_text
from gguf_tools.storage.saved_work import discard_saved_work_in

from ..chunks import generating_once
from ..drafts.mapped import PROJECTOR_ADVICE
from . import manifest
from .about import about, license_of
from .building import Builder, Built, together
from .card_file import CardFile
from .checks import Checks, changed_on_purpose
from .inputs import pin
from .manifest import About, Build, File, Manifest, Matrix, WorkInProgress, file_at, read_manifest, read_progress
from .recipe import RECIPE_OPTIONS, Entry
from .report import BuildReport, ModelReport, State
from .repository import Repository
from .runtimes import try_runtimes
from .settings import Settings
from .wanted import WantedFile, files_of, plain_type_warnings

logger = logging.getLogger(__name__)

_PROGRESS = ".built.json"
_VERIFY_NEEDS = ("llama_cpp", "torch", "transformers", "greenlet")


def folder_of(entry: Entry, settings: Settings) -> Path:
    """Where a model's files are built."""
    return settings.out / f"{entry.name}-GGUF"


class Release:
    """One model of a recipe, on its way to the Hub.

    Making one checks write access and pins the source, and raises `Error` if either fails. It changes nothing.
    `files`, `builds`, `found` and `editable` go by `WantedFile.key`.
    """

    def __init__(self, entry: Entry, settings: Settings) -> None:
        self.entry, self.settings, self.folder = entry, settings, folder_of(entry, settings)
        files = files_of(entry)
        self.files = {file.key: file for file in files}
        self.warnings = plain_type_warnings(entry, files)
        can_verify = entry.verify != "none" and not lacking(*_VERIFY_NEEDS)
        if entry.verify == "exact" and not can_verify:
            raise Error("""verify = "exact" needs the `verify` extra: pip install 'hf2gguf[verify]'.""")
        if any(file.max_kld is not None for file in files) and not can_verify:
            raise Error("max_kld needs gguf-verify. Install the `verify` extra: pip install 'hf2gguf[verify]'.")
        self.repository = Repository(entry, self.warnings) if settings.upload else None
        self.inputs = pin(entry, settings.home, remote=settings.remote)
        self.builder = Builder(self.inputs, self.folder, settings)
        self.checks = Checks(files, self.inputs, settings, self.warnings, can_verify=can_verify)
        self.builds: dict[str, Build] = {}
        self.found: dict[str, State] = dict.fromkeys(self.files, "missing")
        self.editable: dict[str, Build] = {}  # earlier builds with the right tensors, and stale metadata
        self.matrix: Matrix | None = None
        self.about: About | None = None
        self.license: dict[str, str] = {}
        self.card = CardFile(
            self.folder, settings.home / entry.card_template if entry.card_template else None, self.warnings
        )

    def run(self) -> ModelReport:
        """Build what is missing, check it, and publish if all passed. Raises `Error` if building or uploading fails."""
        self._take_stock()
        stale = [file for key, file in self.files.items() if key not in self.builds]
        self._plan(stale)  # so that a mistake in the recipe leaves nothing behind
        commit = None
        if not self.settings.dry_run:
            if self.repository:
                self.repository.create()  # before building, since only this proves that the token may
            with generating_once():
                self._build(stale)
            discard_saved_work_in(self.folder)  # of types that the recipe no longer has
            unpublished = {key: self._path_of(key) for key in self.files if self.found[key] != "published"}
            self.checks.run(self.builds, unpublished)
            if unpublished:
                self._save_progress()
        self.checks.recall_failures(self.builds)
        has_passed = not any(self.checks.problems.values())
        if has_passed and not self.settings.dry_run:
            self._describe()
            commit = self._publish()
        builds = list(map(self._report_of, self.files))
        self._warn_of_needless_files(builds)
        return ModelReport(
            name=self.entry.name,
            outcome="done" if has_passed else "check failed",
            folder=readable(str(self.folder)),
            revision=self.inputs.origin.revision,
            repo=self.repository and self.repository.id,
            commit=commit,
            builds=builds,
            warnings=self._warnings_for_recipes(),
        )

    def _take_stock(self) -> None:
        """Adopt each earlier build that is still current, and whose files are on the Hub or on disk."""
        on_hub = self.repository.manifest if self.repository else None
        progress = read_progress(self.folder / _PROGRESS, self.warnings)
        on_disk = read_manifest(self.folder / manifest.NAME, self.warnings)
        if progress:
            self.checks.failures = progress.all_failures()
        if last_run := progress or on_disk:
            self.card.uploaded_digest = last_run.own_text_sha256
        self.card.read(self.repository)  # so that a conflict shows before any work
        for earlier in filter(None, [on_hub, progress, on_disk]):
            for build in earlier.builds:
                if self.found.get(build.type) == "missing" and self._adopt(build):
                    self.license, self.about = earlier.license, earlier.about
            is_wanted = any(file.uses_matrix for file in self.files.values()) and not self.matrix
            if is_wanted and (matrix := earlier.matrix) and matrix.fingerprint == self.inputs.matrix_fingerprint:
                self.matrix = matrix if self._is_on_hub([matrix.file]) or self._is_on_disk([matrix.file]) else None

    def _adopt(self, build: Build) -> bool:
        whole, of_weights = self.inputs.fingerprints(self.files[build.type])
        if build.weights_fingerprint != of_weights:
            return False
        is_current, is_on_hub = build.fingerprint == whole, self._is_on_hub(build.files)
        if is_current and is_on_hub and self.checks.is_acceptable(build):
            self.found[build.type] = "published"
        elif is_current and self._is_on_disk(build.files):
            self.found[build.type] = "built"
        else:
            if not is_current and (is_on_hub or self._is_on_disk(build.files)):
                self.editable[build.type] = build
            return False
        logger.info("%s: %s is already %s", self.entry.name, build.label, self.found[build.type])
        self.builds[build.type] = build
        self.editable.pop(build.type, None)
        return True

    def _is_on_hub(self, files: Sequence[File]) -> bool:
        return self.repository is not None and self.repository.holds(files)

    def _is_on_disk(self, files: Sequence[File]) -> bool:
        paths = {self.folder / file.name: file for file in files}
        is_there = all(path.is_file() and path.stat().st_size == file.size_bytes for path, file in paths.items())
        return is_there and all(file_at(path) == file for path, file in paths.items())

    def _bring_to_disk(self, files: Sequence[File]) -> None:
        if self.repository and not self._is_on_disk(files):
            self.repository.fetch(files, self.folder)

    def _path_of(self, key: str) -> Path:
        return self.folder / self.builds[key].files[0].name

    def _plan(self, stale: list[WantedFile]) -> None:
        """The side files come first, since a projector takes a share of the memory that the text model is to fit."""
        for key, build in self.editable.items():
            self.builds[key] = build
        new = [file for file in stale if file.key not in self.editable]
        for files in ([it for it in new if it.role != "model"], [it for it in new if it.role == "model"]):
            projector = self.builds.get(f"mmproj:{self.entry.mmproj[0]}") if self.entry.mmproj else None
            self.builder.projector_bytes = projector.size_bytes if projector else 0
            for key, planned in self.builder.plan(files).items():
                self._add(key, planned)
        if len({build.files[0].name for build in self.builds.values()}) < len(self.builds):
            raise Error("auto gives the file name of another type in the recipe. Leave one of the two out.")

    def _build(self, stale: list[WantedFile]) -> None:
        if self.matrix and any(file.uses_matrix for file in stale):
            self._bring_to_disk([self.matrix.file])
        elif not self.matrix and any(file.uses_matrix for file in self.files.values()):
            self.matrix = self.builder.measure_matrix(self.warnings)
            self._note_change()
        for key, earlier in list(self.editable.items()):
            self._bring_to_disk(earlier.files)
            log_step("Editing the metadata of %s", earlier.files[0].name)
            if edited := self.builder.edit(self.files[key], self._path_of(key)):
                self._add(key, edited[0])
                self.checks.inherit(self.builds[key], earlier, edited[1])
                self._note_change()
            else:
                del self.editable[key]
        for group in together([file for file in stale if file.key not in self.editable]):
            log_step("Converting %s to %s", self.entry.name, ", ".join(file.key for file in group))
            for key, built in self.builder.build(group).items():
                self._add(key, built)
            self._note_change()

    def _add(self, key: str, built: Built) -> None:
        """Take note of a file that was written, or only planned. One that is planned has no digest."""
        file, report, paths = self.files[key], built.report, list(map(Path, built.report.files))
        if report.dry_run:
            files = [File(name=path.name, size_bytes=report.size_bytes // len(paths), sha256="") for path in paths]
        else:
            files = list(map(file_at, paths))
        whole, of_weights = self.inputs.fingerprints(file)
        self.builds[key] = Build(
            type=key,
            role=file.role,
            label=whole_path(paths[0]).stem.removeprefix(file.stem),
            fingerprint=whole,
            weights_fingerprint=of_weights,
            command=built.command,
            calibration=file.calibration,
            accepted=[*file.accept, *changed_on_purpose(file)],
            files=files,
            bits_per_weight=round(report.bits_per_weight, 3),
            runtime_requirements=report.runtime_requirements,
        )
        self.warnings += report.warnings

    def _warnings_for_recipes(self) -> list[str]:
        """Each warning once. The one about a tower names a flag, where a recipe has a key."""
        wanted = [warning for warning in self.warnings if not (self.entry.mmproj and PROJECTOR_ADVICE in warning)]
        return list(dict.fromkeys(it.replace(PROJECTOR_ADVICE, "add `mmproj = true` to the recipe.") for it in wanted))

    def _note_change(self) -> None:
        """The manifest and the card describe files that are now replaced."""
        self._save_progress()
        (self.folder / manifest.NAME).unlink(missing_ok=True)
        self.card.withdraw()

    def _describe(self) -> None:
        """Learn what the card is to tell from the files that are on disk. What was known of the others stays."""
        keys = [key for key in self.files if self.found[key] != "published" or self._is_on_disk(self.builds[key].files)]
        on_disk = {self._path_of(key): self.builds[key] for key in keys}
        if first := next((path for path, build in on_disk.items() if build.role == "model"), None):
            model = read_model(first)
            self.license, self.about = license_of(model), about(model, self.inputs.folder)
            if self.about.use == "chat" and not self.about.prompt_format:
                self.warnings.append("The chat template fails on a plain chat, or leaves its text out. Check it.")
            if self.entry.verify == "full":
                try_runtimes(on_disk, self.about, self.settings, self.warnings)

    def _manifest(self) -> Manifest:
        options = {name: value for name, value in self.entry.given().items() if name in RECIPE_OPTIONS and value}
        return Manifest(
            name=self.entry.name,
            source=self.inputs.origin,
            base=self.inputs.base,
            tool_version=tool_version(),
            options=self.inputs.recorded(options | ({"no_mtp": True} if self.entry.mtp else {})),
            license=self.license,
            about=self.about,
            matrix=self.matrix,
            own_text_sha256=self.card.uploaded_digest,
            adapters={name: adapter.origin for name, adapter in self.inputs.adapters.items()},
            builds=[self.builds[key] for key in self.files if self.builds[key].files[0].sha256],
        )

    def _save_progress(self) -> None:
        progress = WorkInProgress(**dict(self._manifest()), failures=self.checks.failures)
        write_text(self.folder / _PROGRESS, progress.text())

    def _publish(self) -> str | None:
        """Write the card and the manifest, and upload. Gives the commit, or None if nothing was uploaded."""
        if self.repository and any(state != "published" for state in self.found.values()):
            self.repository.refresh()  # the work may have taken hours, in which the card was changed
        self.card.read(self.repository)
        content = self._manifest()
        memories = [file.memory for file in self.files.values() if file.memory]
        repo = self.repository.id if self.repository else self.entry.repo
        content.other_files = self.card.write(content, repo, self.entry.context_length, memories)
        if self.repository:
            content.own_text_sha256 = self.card.own_digest
        write_text(self.folder / manifest.NAME, content.text())
        self._save_progress()  # with the earlier digest of the card's text, should the upload fail
        small = [self.card.path, *(self.folder / name for name in (manifest.NAME, *content.other_files))]
        commit = self.repository.release(content, self.folder, small) if self.repository else None
        self.card.uploaded_digest = content.own_text_sha256
        if self.checks.failures:  # of files that this release does not have, but a later recipe may ask for again
            self._save_progress()
        else:
            (self.folder / _PROGRESS).unlink()
        return commit

    def _warn_of_needless_files(self, reports: list[BuildReport]) -> None:
        first_with: dict[str, str] = {}  # by digest
        for report in reports:
            name, digest = report.files[0], self.builds[report.type].digest
            if report.outdone_by:
                self.warnings.append(f"{name} is both larger than {report.outdone_by} and further from the source.")
            elif digest.strip("+") and first_with.setdefault(digest, name) != name:
                self.warnings.append(f"{name} is the same file as {first_with[digest]}. Leave one of them out.")

    def _report_of(self, key: str) -> BuildReport:
        build = self.builds[key]
        better = self._manifest().better_than(build) if build.role == "model" else None
        return BuildReport(
            type=key,
            found=self.found[key],
            edited=key in self.editable,
            files=[file.name for file in build.files],
            size_bytes=build.size_bytes,
            mean_kld=build.mean_kld,
            outdone_by=better and better.files[0].name,
            runtimes=build.runtimes,
            problems=self.checks.problems[key],
        )
