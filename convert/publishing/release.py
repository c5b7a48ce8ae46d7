"""Bring one model's release up to date: build what is stale, check it, and upload it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gguf_tools.common.diagnostics import note
from gguf_tools.common.errors import Error
from gguf_tools.common.extras import lacking
from gguf_tools.common.records import readable, warning_fields
from gguf_tools.common.steps import log_step
from gguf_tools.container.parts import read_model
from gguf_tools.storage.outputs import write_text

from ..text.chunks import generating_once
from . import manifest
from .about import about, license_of
from .building import Builder
from .card import Card
from .card_file import CardFile
from .checks import Checks
from .held_out import with_held_out_text
from .inputs import pin
from .manifest import File, sha256_of
from .output_folder import OutputFolder
from .privacy import why_private
from .recipe import Entry, ModelRecipe
from .record import ReleaseRecord
from .release_file import ReleaseFile, together
from .report import BuildReport, ModelReport
from .repository import Repository
from .runtimes import try_runtimes
from .settings import Settings

_VERIFY_NEEDS = ("llama_cpp", "torch", "transformers", "greenlet")


def folder_of(entry: Entry, settings: Settings) -> Path:
    """Where a model's files are built."""
    return settings.out / f"{entry.name}-GGUF"


def _can_verify(recipe: ModelRecipe, files: Sequence[ReleaseFile]) -> bool:
    """Raises `Error` if the recipe asks for gguf-verify, and that is not installed."""
    level = recipe.entry.verify
    if level == "none" or not lacking(*_VERIFY_NEEDS):
        return level != "none"
    install = "Install the `verify` extra: pip install 'hf2gguf[verify]'"
    if any(file.max_kld is not None for file in files):
        raise Error(f"max_kld needs gguf-verify. {install}.")
    if recipe.must_verify:
        raise Error(f'verify = "{level}" needs gguf-verify. {install}. Or set verify = "none" to go without.')
    return False


class Release:
    """One model of a recipe, on its way to the Hub.

    Making one checks write access and pins the source, and raises `Error` if either fails. It changes nothing.
    """

    def __init__(self, recipe: ModelRecipe, files: Sequence[ReleaseFile], settings: Settings) -> None:
        recipe = with_held_out_text(recipe)
        self.entry = entry = recipe.entry
        self.settings, self.files, self.warnings = settings, {file.key: file for file in files}, [*recipe.warnings]
        can_verify = _can_verify(recipe, files)
        self.repository = Repository(entry, self.warnings) if settings.upload else None
        self.inputs = inputs = pin(recipe, remote=settings.remote)
        if self.repository and (reason := why_private(inputs)):
            self.repository.keep_private(reason)
        template = recipe.home / entry.card_template if entry.card_template else None
        self.folder = folder = OutputFolder(folder_of(entry, settings), [*inputs.digests, *inputs.parts])
        self.checks = Checks(files, inputs, settings, self.warnings, can_verify=can_verify)
        self.card = CardFile(folder.path, template, self.warnings)
        self.record = ReleaseRecord(files, inputs, folder, self.repository, self.checks, self.card)
        self.builds = self.record.builds
        self.builder = Builder(self.record, settings, self.warnings)
        self.checked: dict[str, Path] = {}  # the builds that this run has checked

    def run(self) -> ModelReport:
        """Build what is missing, check it, and publish if all passed. Raises `Error` if building or uploading fails."""
        self.record.load(self.warnings)
        stale = [file for key, file in self.files.items() if key not in self.builds]
        self._plan(stale)  # so that a mistake in the recipe leaves nothing behind
        commit = None
        if not self.settings.dry_run:
            if self.repository:
                self.repository.create()  # before building, since only this shows that the token may
            with self.folder.staged():
                with generating_once():
                    self._build(stale)
                self._check()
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
            folder=readable(str(self.folder.path)),
            revision=self.inputs.origin.revision,
            repo=self.repository and self.repository.id,
            private=self.repository and self.repository.is_private,
            commit=commit,
            builds=builds,
            **self.removals(is_planned=has_passed and self.settings.dry_run),
            **warning_fields(self.warnings),
        )

    def removals(self, *, is_planned: bool = False) -> dict[str, Any]:
        """The fields of the report that list what was removed; or if it `is_planned`, the builds that would be."""
        from_repo = self.repository.removed if self.repository else []
        if is_planned and self.repository and (last := self.repository.manifest):
            kept = [file.name for build in self.builds.values() for file in build.files] + last.other_files
            from_repo = self.repository.obsolete(kept + [self.builder.matrix_path.name] * self.record.wants_matrix)
        return {"removed_from_repo": from_repo, "removed_from_folder": self.folder.removed}

    def _plan(self, stale: list[ReleaseFile]) -> None:
        """The side files come first, since a projector takes a share of the memory that the text model is to fit."""
        self.builds |= self.record.editable
        new = [file for file in stale if file.key not in self.builds]
        for group in together(sorted(new, key=lambda file: file.role == "model")):
            self.builds |= {build.type: build for build in self.builder.plan(group)}
        if len({build.files[0].name for build in self.builds.values()}) < len(self.builds):
            raise Error("auto gives the file name of another type in the recipe. Leave one of the two out.")
        self._check_places()

    def _check_places(self) -> None:
        """Raise `Error` before any work if a file that is not ours is in the way. That is checked again at the end."""
        planned, matrix = [build.files for build in self.builds.values()], self.record.matrix
        if self.record.wants_matrix:
            unmeasured = File(name=self.builder.matrix_path.name, size_bytes=-1, sha256="")
            planned.append([matrix.file if matrix else unmeasured])
        for parts in planned:
            if self.repository:
                self.repository.check_plan(parts)
            if not parts[0].sha256:
                self.folder.check_plan(parts)

    def _build(self, stale: list[ReleaseFile]) -> None:
        record = self.record
        if record.matrix and any(file.uses_matrix for file in stale):
            self._bring_to_disk([record.matrix.file])
        elif not record.matrix and record.wants_matrix:
            record.matrix = self.builder.measure_matrix()
            record.install([record.matrix.file], [self.folder.staging / record.matrix.file.name])
        for group in together(file for file in stale if file.key in record.editable):
            self._edit(group)
        for group in together(file for file in stale if file.key not in record.editable):
            log_step("Converting %s to %s", self.entry.name, ", ".join(file.key for file in group))
            for build, parts in self.builder.build(group):
                self.builds[build.type] = build
                record.install(build.files, parts)

    def _edit(self, group: list[ReleaseFile]) -> None:
        """Those that turn out to need other tensors are no longer `editable` afterwards."""
        earlier = {file.key: self.record.editable.pop(file.key) for file in group}
        for build in earlier.values():
            self._bring_to_disk(build.files)
        for (build, parts), changed in self.builder.edit(group, {key: self._path_of(key) for key in earlier}):
            self.builds[build.type], self.record.editable[build.type] = build, earlier[build.type]
            self.checks.inherit(build, earlier[build.type], changed)
            self.record.install(build.files, parts)

    def _bring_to_disk(self, files: Sequence[File]) -> None:
        if self.repository and not self.folder.holds(files):
            self.folder.check_plan(files)
            self.repository.fetch(files, self.folder.staging)
            self.record.install(files, [self.folder.staging / file.name for file in files])

    def _path_of(self, key: str) -> Path:
        return self.folder.path / self.builds[key].files[0].name

    def _check(self) -> None:
        """Check all files but those on the Hub that have passed what the recipe asks for."""
        for key, build in self.builds.items():
            is_published = self.record.found[key] == "published"
            if not is_published or not self.checks.is_acceptable(build):
                self.checked[key] = self._path_of(key)
                if is_published:
                    self._bring_to_disk(build.files)
        self.checks.run(self.builds, self.checked)
        if self.checked:
            self.record.save()

    def _describe(self) -> None:
        """Learn what the card is to tell from the files that are on disk. What was known of the others stays."""
        keys = [key for key in self.files if key in self.checked or self.folder.holds(self.builds[key].files)]
        on_disk = {self._path_of(key): self.builds[key] for key in keys}
        if first := next((path for path, build in on_disk.items() if build.role == "model"), None):
            model = read_model(first)
            self.record.license, self.record.about = license_of(model), about(model, self.inputs.folder)
            if self.entry.verify == "full":
                try_runtimes(on_disk, self.record.about, self.settings, self.warnings)

    def _publish(self) -> str | None:
        """Write the card and the manifest, and upload. Gives the commit, or None if nothing was uploaded."""
        if self.repository and self.checked:
            self.repository.refresh()  # the work may have taken hours, in which the repository was changed
            self.record.release_on_hub()
        self.card.read(self.repository)
        content = self.record.manifest()
        memories = [file.memory for file in self.files.values() if file.memory]
        repo = self.repository.id if self.repository else self.entry.repo
        card = Card(content, repo, self.entry.context_length, memories, can_plot=not lacking("matplotlib"))
        with self.folder.staged():
            content.other_digests = self._write_beside(card)
        content.other_files = list(content.other_digests)
        self.card.write(card)
        if self.repository:
            content.own_text_sha256 = self.card.own_digest
        write_text(self.folder.path / manifest.NAME, content.text())
        self.record.save()  # with the earlier digest of the card's text, should the upload fail
        commit = self.repository.release(content, self.folder.path, self.card.path) if self.repository else None
        self.card.uploaded_digest = content.own_text_sha256
        self.record.close(content)
        return commit

    def _write_beside(self, card: Card) -> dict[str, str]:
        """Write the card's plot and its Modelfile, if it has them, and give their digests by name."""
        staged = {name: self.folder.staging / name for name in (card.plot_name, card.modelfile_name)}
        if card.points:
            log_step("Drawing %s", card.plot_name)
            from ..verifying.plot import draw  # matplotlib is slow to import

            draw(card.points, staged[card.plot_name])
        if card.modelfile:
            write_text(staged[card.modelfile_name], card.modelfile)
        digests = {name: sha256_of(path) for name, path in staged.items() if path.exists()}
        self.record.claim(digests)
        for name in digests:
            self.folder.install({name: staged[name]}, digests)
        self.folder.remove([name for name in staged if name not in digests])
        return digests

    def _warn_of_needless_files(self, reports: list[BuildReport]) -> None:
        first_with: dict[str, str] = {}  # by digest
        for report in reports:
            name, digest = report.files[0], self.builds[report.type].digest
            if report.outdone_by:
                text = f"{name} is both larger than {report.outdone_by} and further from the source."
                self.warnings.append(note("outdone-file", name, text))
            elif digest.strip("+") and first_with.setdefault(digest, name) != name:
                text = f"{name} is the same file as {first_with[digest]}. Leave one of them out."
                self.warnings.append(note("duplicate-file", name, text))

    def _report_of(self, key: str) -> BuildReport:
        build = self.builds[key]
        better = self.record.manifest().better_than(build) if build.role == "model" else None
        return BuildReport(
            type=key,
            found=self.record.found[key],
            edited=key in self.record.editable,
            files=[file.name for file in build.files],
            size_bytes=build.size_bytes,
            mean_kld=build.mean_kld,
            outdone_by=better and better.files[0].name,
            runtimes=build.runtimes,
            accepted=list(build.differences),
            problems=self.checks.problems[key],
        )
