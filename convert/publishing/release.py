"""Bring one model's release up to date: build what is stale, check it, and upload it."""

import logging
from pathlib import Path

from gguf_tools import check
from gguf_tools.common.errors import Error
from gguf_tools.common.extras import lacking
from gguf_tools.common.records import readable
from gguf_tools.common.version import build as tool_version
from gguf_tools.container.parts import read_model, whole_path
from gguf_tools.storage.outputs import write_text
from gguf_tools.storage.saved_work import discard_saved_work_in
from gguf_tools.writing.report import Report

from ..drafts.mapped import PROJECTOR_ADVICE
from ..reports import CANNOT_RUN
from . import manifest
from .building import convert_group, verify_group
from .card import model_card
from .inputs import pin
from .manifest import EXACT_CHECKS, Build, File, Manifest, WorkInProgress, read_manifest, read_progress, sha256_of
from .recipe import Entry
from .report import BuildReport, ModelReport, State
from .repository import Repository
from .settings import Settings
from .wanted import Group, groups_of

logger = logging.getLogger(__name__)

_PROGRESS = ".built.json"
_CARD = "README.md"
_LICENSE_KEYS = {
    "license": "general.license",
    "license_name": "general.license.name",
    "license_link": "general.license.link",
}
_VERIFY_NEEDS = ("llama_cpp", "torch", "transformers", "greenlet")


def folder_of(entry: Entry, settings: Settings) -> Path:
    """Where a model's files are built."""
    return settings.out / f"{entry.name}-GGUF"


class Release:
    """One model of a recipe, on its way to the Hub.

    Making one checks write access and pins the source, and raises `Error` if either fails. It changes nothing.
    `builds`, `found` and `problems` are keyed by `Group.key`, and `failures` by `_failure_keys`.
    """

    def __init__(self, entry: Entry, settings: Settings) -> None:
        self.entry = entry
        self.settings = settings
        self.folder = folder_of(entry, settings)
        self.warnings: list[str] = []
        self.can_verify = entry.verify != "none" and not lacking(*_VERIFY_NEEDS)
        if entry.verify == "exact" and not self.can_verify:
            raise Error("""verify = "exact" needs the `verify` extra: pip install 'hf2gguf[verify]'.""")
        if entry.max_kld is not None and not self.can_verify:
            raise Error("max_kld needs gguf-verify. Install the `verify` extra: pip install 'hf2gguf[verify]'.")
        self.repository = Repository(entry, self.warnings) if settings.upload else None
        self.inputs = pin(entry, settings.home, remote=settings.remote)
        self.builds: dict[str, Build] = {}
        self.license: dict[str, str] = {}
        self.groups = groups_of(entry)
        self.group_of = {group.key(kind): group for group in self.groups for kind in group.types}
        self.found: dict[str, State] = dict.fromkeys(self.group_of, "missing")
        self.problems: dict[str, list[str]] = {key: [] for key in self.group_of}
        self.failures: dict[str, list[str]] = {}

    def run(self) -> ModelReport:
        """Build what is missing, check it, and publish if all passed. Raises `Error` if building or uploading fails."""
        self._take_stock()
        missing = [
            (group, [kind for kind in group.types if group.key(kind) not in self.builds]) for group in self.groups
        ]
        missing = [(group, kinds) for group, kinds in missing if kinds]
        for group, kinds in missing:
            self._build(group, kinds, dry_run=True)  # so that a mistake in the recipe leaves nothing behind
        commit = None
        if self.settings.dry_run:
            self._recall_failures()
        else:
            if self.repository:
                self.repository.create()  # before building, since only this proves that the token may
            for group, kinds in missing:
                self._build(group, kinds, dry_run=False)
            discard_saved_work_in(self.folder)  # of types that the recipe no longer has
            self._check()
            if not any(self.problems.values()):
                commit = self._publish()
        return ModelReport(
            name=self.entry.name,
            outcome="check failed" if any(self.problems.values()) else "done",
            folder=readable(str(self.folder)),
            revision=self.inputs.origin.revision,
            repo=self.repository and self.repository.id,
            commit=commit,
            builds=[self._report_of(kind) for kind in self.group_of],
            warnings=list(dict.fromkeys(self.warnings)),
        )

    def _take_stock(self) -> None:
        """Adopt each earlier build that is still current, and whose files are on the Hub or on disk."""
        on_hub = self.repository.manifest if self.repository else None
        progress = read_progress(self.folder / _PROGRESS, self.warnings)
        on_disk = read_manifest(self.folder / manifest.NAME, self.warnings)
        if progress:
            self.failures = progress.all_failures()
        for earlier in filter(None, [on_hub, progress, on_disk]):
            for build in earlier.builds:
                is_wanted = self.found.get(build.type) == "missing"
                if is_wanted and (state := self._state_of(build)) != "missing":
                    logger.info("%s: %s is already %s", self.entry.name, build.label, state)
                    self.found[build.type] = state
                    self.builds[build.type] = build
                    self.license = earlier.license

    def _state_of(self, build: Build) -> State:
        if build.fingerprint != self.inputs.fingerprint(build.type, self.group_of[build.type].adapter):
            return "missing"
        is_acceptable = self._meets_limit(build) and not self._has_failed(build)
        if self.repository and self.repository.holds(build) and is_acceptable:
            return "published"
        if all(self._is_on_disk(file) for file in build.files):
            return "built"
        return "missing"

    def _is_on_disk(self, file: File) -> bool:
        path = self.folder / file.name
        return path.is_file() and path.stat().st_size == file.size_bytes and sha256_of(path) == file.sha256

    def _meets_limit(self, build: Build) -> bool:
        limit = self.entry.max_kld
        if limit is None or build.role != "model":
            return True
        return "gguf-verify" in build.checks and (build.mean_kld or 0) <= limit

    def _build(self, group: Group, kinds: list[str], *, dry_run: bool) -> None:
        """Convert to all these types from one read of the source. A dry run makes every check, and writes nothing."""
        keys = list(map(group.key, kinds))
        logger.info("%s: %s %s", self.entry.name, "planning" if dry_run else "converting to", ", ".join(keys))
        reports = convert_group(group, kinds, self.inputs, self.folder, self.settings, dry_run=dry_run)
        for key, report in zip(keys, reports, strict=True):
            self.builds[key] = self._build_of(key, report, dry_run=dry_run)
            self.warnings += self._for_recipes(report.warnings)
        if len({build.files[0].name for build in self.builds.values()}) < len(self.builds):
            raise Error("auto gives the file name of another type in the recipe. Leave one of the two out.")
        if not dry_run:
            if group.role == "model":
                self.license = _license_of(Path(reports[0].output))
            for name in (manifest.NAME, _CARD):  # they describe files that are now replaced
                (self.folder / name).unlink(missing_ok=True)
            self._save_progress()

    def _for_recipes(self, warnings: list[str]) -> list[str]:
        """A conversion's warnings. The one about a tower names a flag, where a recipe has a key."""
        if self.entry.mmproj:
            return [warning for warning in warnings if PROJECTOR_ADVICE not in warning]
        return [warning.replace(PROJECTOR_ADVICE, "add `mmproj = true` to the recipe.") for warning in warnings]

    def _build_of(self, kind: str, report: Report, *, dry_run: bool) -> Build:
        paths = list(map(Path, report.files))
        if dry_run:
            files = [File(name=path.name, size_bytes=report.size_bytes // len(paths), sha256="") for path in paths]
        else:
            files = [File(name=path.name, size_bytes=path.stat().st_size, sha256=sha256_of(path)) for path in paths]
        group = self.group_of[kind]
        return Build(
            type=kind,
            role=group.role,
            label=whole_path(paths[0]).stem.removeprefix(group.stem),
            fingerprint=self.inputs.fingerprint(kind, group.adapter),
            files=files,
            bits_per_weight=round(report.bits_per_weight, 3),
            runtime_requirements=report.runtime_requirements,
        )

    def _check(self) -> None:
        """Give each build that is not yet published the checks that it still lacks."""
        local = {
            kind: self.folder / build.files[0].name
            for kind, build in self.builds.items()
            if self.found[kind] != "published"
        }
        for kind, path in local.items():
            build = self.builds[kind]
            if "gguf-check" not in build.checks:
                logger.info("%s: checking %s", self.entry.name, path.name)
                text_model = self._text_model() if build.role == "mmproj" else None
                self.problems[kind] = check(path, text_model=text_model, threads=self.settings.threads).problems
                build.checks = [] if self.problems[kind] else ["gguf-check"]
        due = {kind: path for kind, path in local.items() if self._needs_verifying(kind)}
        if due and self.can_verify:
            for group in self.groups:
                if paths := {key: path for key, path in due.items() if self.group_of[key] is group}:
                    self._verify(group, paths)
        elif due and self.entry.verify != "none":
            self.warnings.append("The files were not run in llama.cpp. Install the `verify` extra for that.")
        self._recall_failures()
        if local:
            self._save_progress()

    def _text_model(self) -> Path | None:
        """The most precise file of the text model that is on disk, and has no known fault."""
        keys = [key for key, group in self.group_of.items() if group.role == "model" and not self.problems[key]]
        builds = [self.builds[key] for key in keys if self.found[key] != "published"]
        best = max(builds, key=lambda build: build.size_bytes, default=None)
        return self.folder / best.files[0].name if best else None

    def _has_failed(self, build: Build) -> bool:
        return any(key in self.failures for key in _failure_keys(build))

    def _recall_failures(self) -> None:
        """Where gguf-verify cannot judge a file again, or only in part, its last verdict stands.

        A recipe that asks for less excuses a file that llama.cpp could not run, since that is what the key is for.
        """
        asks_for_less = self.entry.verify != "full"
        if self.can_verify and not asks_for_less:
            return
        remedy = 'Set verify = "full"' if asks_for_less else "Install the `verify` extra"
        for kind, build in self.builds.items():
            full, exact = _failure_keys(build)
            earlier = self.failures.get(full, []) + ([] if self.can_verify else self.failures.get(exact, []))
            if earlier := [each for each in earlier if not (asks_for_less and each.startswith(CANNOT_RUN))]:
                notice = f"This same file failed gguf-verify in an earlier run. {remedy} to try it again."
                self.problems[kind] += [notice, *dict.fromkeys(earlier)]

    def _needs_verifying(self, kind: str) -> bool:
        if self.problems[kind]:
            return False
        build = self.builds[kind]
        enough = {"gguf-verify", EXACT_CHECKS} if self.entry.verify == "exact" else {"gguf-verify"}
        return self._has_failed(build) or enough.isdisjoint(build.checks) or not self._meets_limit(build)

    def _verify(self, group: Group, paths: dict[str, Path]) -> None:
        files = list(paths.values())
        verdicts = verify_group(group, files, self._text_model(), self.inputs, self.settings, self.entry)
        is_exact = self.entry.verify == "exact"
        for kind, verdict in zip(paths, verdicts, strict=True):
            self.problems[kind] = verdict.problems
            build = self.builds[kind]
            build.checks = ["gguf-check"]
            full, exact = _failure_keys(build)
            self.failures.pop(exact, None)
            if not verdict.passed:
                self.failures[exact if is_exact else full] = verdict.problems
            elif is_exact:
                build.checks.append(EXACT_CHECKS)
            else:
                build.checks.append("gguf-verify")
                self.failures.pop(full, None)
            if verdict.divergence:
                build.mean_kld = float(f"{verdict.divergence.mean_kld:.4g}")
                build.top1_agreement = round(verdict.divergence.top1_agreement, 4)
            if verdict.embedding_error is not None and group.role == "mmproj":
                build.embedding_error = float(f"{verdict.embedding_error:.4g}")
            self.warnings += verdict.warnings

    def _manifest(self) -> Manifest:
        return Manifest(
            name=self.entry.name,
            source=self.inputs.origin,
            base=self.inputs.base,
            tool_version=tool_version(),
            options=self.inputs.recorded,
            license=self.license,
            adapters={name: adapter.origin for name, adapter in self.inputs.adapters.items()},
            builds=[
                self.builds[key] for key in self.group_of if self.builds[key].files[0].sha256
            ],  # not those only planned
        )

    def _save_progress(self) -> None:
        progress = WorkInProgress(**dict(self._manifest()), failures=self.failures)
        write_text(self.folder / _PROGRESS, progress.text())

    def _publish(self) -> str | None:
        """Write the manifest and the card, and upload. Gives the commit, or None if nothing was uploaded."""
        content = self._manifest()
        write_text(self.folder / manifest.NAME, content.text())
        repo = self.repository.id if self.repository else self.entry.repo
        write_text(self.folder / _CARD, model_card(content, repo))
        if self.failures:  # of files that this release does not have, but a later recipe may ask for again
            self._save_progress()
        else:
            (self.folder / _PROGRESS).unlink(missing_ok=True)
        if self.repository is None:
            return None
        return self.repository.release(content, self.folder, [self.folder / _CARD, self.folder / manifest.NAME])

    def _report_of(self, kind: str) -> BuildReport:
        build = self.builds[kind]
        return BuildReport(
            type=kind,
            found=self.found[kind],
            files=[file.name for file in build.files],
            size_bytes=build.size_bytes,
            mean_kld=build.mean_kld,
            problems=self.problems[kind],
        )


def _failure_keys(build: Build) -> tuple[str, str]:
    """Where a failure of all of gguf-verify is recorded, and where one of its exact checks alone."""
    return build.digest, f"exact:{build.digest}"


def _license_of(path: Path) -> dict[str, str]:
    """A GGUF file's licence, under the names that a model card uses."""
    metadata = read_model(path).metadata
    return {name: readable(str(metadata[key].decode())) for name, key in _LICENSE_KEYS.items() if key in metadata}
