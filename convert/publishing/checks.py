"""Check a release's files with gguf-check and gguf-verify, and remember which have failed."""

import glob
import tempfile
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from gguf_tools import check
from gguf_tools.options.values import special_token_key
from gguf_tools.planning.edit_keys import PRE_TOKENIZER_KEY
from gguf_tools.runtimes.chat_templates import TEMPLATE_KEY
from gguf_tools.runtimes.precision import PREC_A4_KEY

from ..conversion import convert
from ..reports import CANNOT_RUN, FileVerdict
from .inputs import Inputs
from .manifest import EXACT_CHECKS, Build
from .settings import Settings
from .wanted import WantedFile

_KEYS_CHANGED_BY = {
    **dict.fromkeys(("chat_template", "chat_template_file", "chat_template_config"), f"{TEMPLATE_KEY}*"),
    "general_name": "general.name",
    "pre_tokenizer": PRE_TOKENIZER_KEY,
    "prec_a4": PREC_A4_KEY,
}


class Checks:
    """The checks of one model. `problems` goes by the files' keys, and `failures` by `_failure_keys`."""

    def __init__(
        self, files: Sequence[WantedFile], inputs: Inputs, settings: Settings, warnings: list[str], *, can_verify: bool
    ) -> None:
        self._files = {file.key: file for file in files}
        self._inputs, self._settings, self._warnings = inputs, settings, warnings
        self._level, self._can_verify = inputs.entry.verify, can_verify
        self.problems: dict[str, list[str]] = {key: [] for key in self._files}
        self.failures: dict[str, list[str]] = {}

    def is_acceptable(self, build: Build) -> bool:
        """Whether it meets the recipe's limit, on the recipe's text, and is not known to have failed."""
        limit = self._files[build.type].max_kld
        meets_limit = limit is None or ("gguf-verify" in build.checks and (build.mean_kld or 0) <= limit)
        is_on_other_text = "gguf-verify" in build.checks and build.verify_text != self._inputs.verify_text
        has_failed = any(key in self.failures for key in _failure_keys(build))
        return meets_limit and not has_failed and not (is_on_other_text and self._can_verify)

    def inherit(self, build: Build, earlier: Build, changed: set[str]) -> None:
        """An edited file has the tensors of the `earlier` one. Its verdicts hold, if the changed keys are only text."""
        for new, old in zip(_failure_keys(build), _failure_keys(earlier), strict=True):
            if old in self.failures:
                self.failures[new] = self.failures[old]
        is_only_text = all(key.startswith(("general.", TEMPLATE_KEY)) for key in changed)
        if is_only_text and "general.architecture" not in changed and len(build.files) == len(earlier.files):
            for name in ("mean_kld", "mean_kld_error", "top1_agreement", "embedding_error", "verify_text", "runtimes"):
                setattr(build, name, getattr(earlier, name))
            build.checks = [name for name in earlier.checks if name != "gguf-check"]

    def run(self, builds: Mapping[str, Build], paths: Mapping[str, Path]) -> None:
        """Give each build that has a path the checks that it still lacks."""
        for key, path in paths.items():
            build = builds[key]
            if "gguf-check" not in build.checks:
                text_model = self._text_model(builds, paths) if build.role == "mmproj" else None
                self.problems[key] = check(path, text_model=text_model, threads=self._settings.threads).problems
                build.checks = [] if self.problems[key] else ["gguf-check", *build.checks]
        due = [self._files[key] for key in paths if self._needs_verifying(builds[key])]
        groups: dict[object, list[WantedFile]] = {}  # each takes a run of the source
        for file in due if self._can_verify else []:
            groups.setdefault((file.stem, file.max_kld, file.accept, changed_on_purpose(file)), []).append(file)
        for group in groups.values():
            files, text_model = [paths[file.key] for file in group], self._text_model(builds, paths)
            verdicts = verify_group(group[0], files, text_model, self._inputs, self._settings)
            for file, verdict in zip(group, verdicts, strict=True):
                self._record(builds[file.key], verdict)
        if due and not self._can_verify and self._level != "none":
            self._warnings.append("The files were not run in llama.cpp. Install the `verify` extra for that.")

    def _text_model(self, builds: Mapping[str, Build], paths: Mapping[str, Path]) -> Path | None:
        """The most precise file of the text model that is on disk, and has no known fault."""
        keys = [key for key in paths if builds[key].role == "model" and not self.problems[key]]
        return paths[max(keys, key=lambda key: builds[key].size_bytes)] if keys else None

    def _needs_verifying(self, build: Build) -> bool:
        enough = {"gguf-verify", EXACT_CHECKS} if self._level == "exact" else {"gguf-verify"}
        return not self.problems[build.type] and (enough.isdisjoint(build.checks) or not self.is_acceptable(build))

    def _record(self, build: Build, verdict: FileVerdict) -> None:
        self.problems[build.type] = verdict.problems
        build.checks = ["gguf-check"]
        full, exact = _failure_keys(build)
        self.failures.pop(exact, None)
        if not verdict.passed:
            self.failures[exact if self._level == "exact" else full] = verdict.problems
        elif self._level == "exact":
            build.checks.append(EXACT_CHECKS)
        else:
            build.checks.append("gguf-verify")
            build.verify_text = self._inputs.verify_text
            self.failures.pop(full, None)
            if build.role != "mtp":  # a head is compared, and not run
                build.runtimes = {f"llama-cpp-python {version('llama-cpp-python')}": True} | build.runtimes
        if found := verdict.divergence:
            build.mean_kld, build.mean_kld_error = float(f"{found.mean_kld:.4g}"), float(f"{found.mean_kld_error:.2g}")
            build.top1_agreement = round(found.top1_agreement, 4)
        if verdict.embedding_error is not None:
            build.embedding_error = float(f"{verdict.embedding_error:.4g}")
        implied = tuple(f"--accept '{pattern}'" for pattern in changed_on_purpose(self._files[build.type]))
        self._warnings += [warning for warning in verdict.warnings if not warning.startswith(implied)]

    def recall_failures(self, builds: Mapping[str, Build]) -> None:
        """Where gguf-verify cannot judge a file again, or only in part, its last verdict stands.

        A recipe that asks for less excuses a file that llama.cpp could not run, since that is what the key is for.
        """
        asks_for_less = self._level != "full"
        if self._can_verify and not asks_for_less:
            return
        remedy = 'Set verify = "full"' if asks_for_less else "Install the `verify` extra"
        for key, build in builds.items():
            full, exact = _failure_keys(build)
            earlier = self.failures.get(full, []) + ([] if self._can_verify else self.failures.get(exact, []))
            if earlier := [each for each in earlier if not (asks_for_less and each.startswith(CANNOT_RUN))]:
                notice = f"This same file failed gguf-verify in an earlier run. {remedy} to try it again."
                self.problems[key] += [notice, *dict.fromkeys(earlier)]


def _failure_keys(build: Build) -> tuple[str, str]:
    """Where a failure of all of gguf-verify is recorded, and where one of its exact checks alone."""
    return build.digest, f"exact:{build.digest}"


def changed_on_purpose(file: WantedFile) -> tuple[str, ...]:
    """Globs for the keys in which the recipe makes a file differ from its source."""
    given = file.keywords
    roles = (*given.get("special_tokens", ()), *given.get("special_token_ids", ()))
    keys = (*given.get("override_kv", ()), *given.get("remove_metadata", ()), *map(special_token_key, roles))
    return (*map(glob.escape, keys), *(key for option, key in _KEYS_CHANGED_BY.items() if option in given))


def verify_group(
    like: WantedFile, paths: Sequence[Path], text_model: Path | None, inputs: Inputs, settings: Settings
) -> list[FileVerdict]:
    """A verdict on each file. An adapter runs on `text_model`, or if the release has none on disk, on a fresh one."""
    from ..verifying.verify import verify  # it needs the `verify` extra

    running: dict[str, Any] = {
        "device": settings.device,
        "threads": settings.threads,
        "progress": settings.layer_progress,
        "exact_only": inputs.entry.verify == "exact",
        "text": inputs.entry.verify_text and inputs.home / inputs.entry.verify_text,
    }
    if like.adapter is None:
        accept = (*like.accept, *changed_on_purpose(like))
        return verify(inputs.source, paths, **inputs.reading, max_kld=like.max_kld, accept=accept, **running).files
    adapter, running["remote"] = inputs.adapters[like.adapter.name], inputs.reading["remote"]
    with tempfile.TemporaryDirectory(dir=paths[0].parent) as scratch:
        base = text_model or convert(inputs.source, scratch, **inputs.reading, threads=settings.threads).output
        return [verify(adapter.source, base, lora=path, **adapter.reading, **running).files[0] for path in paths]
