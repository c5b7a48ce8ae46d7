"""Turn all that was found in one file into its verdict."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gguf_tools.checking.check import check
from gguf_tools.common.diagnostics import Diagnostic, note
from gguf_tools.common.records import readable, warning_fields
from gguf_tools.container.parts import GgufModel, read_model
from gguf_tools.runtimes.accepted import NEEDLESS_ACCEPT, read_accepted
from gguf_tools.runtimes.installed import Runtime

from ..reports import FileVerdict
from .differences import Mismatch, is_accepted
from .runtime_verdicts import Observed, with_runtimes

_MOST_SUSPECTS = 10


@dataclass(frozen=True)
class Demands:
    """The arguments of `verify` that apply to each file."""

    max_kld: float | None
    accept: tuple[str, ...]
    threads: int | None
    exact_only: bool = False
    activations: bool = False
    suggest_tags: bool = True
    runtimes: Sequence[Runtime] = ()


@dataclass(frozen=True)
class Evidence:
    """What comparing a file with its source, and running it, has shown."""

    differences: list[Mismatch]
    problems: list[str] = field(default_factory=list)  # those that cannot be accepted
    outcome: str | None = None  # what was wrong with the run
    warnings: list[Diagnostic] = field(default_factory=list)
    measures: dict[str, Any] = field(default_factory=dict)  # further fields of the verdict
    observations: Sequence[Observed] = ()  # one for each runtime


def verdict_on(path: Path, examine: Callable[[GgufModel], Evidence], demands: Demands) -> FileVerdict:
    """Apply gguf-check to a file, and then `examine` it, if its header can be read."""
    label = readable(str(path))
    checked = check(path, threads=demands.threads)
    if not checked.parts:
        return FileVerdict(file=label, passed=False, problems=checked.problems, suspects=[], warnings=[], size_bytes=0)

    model = read_model(path)
    found = examine(model)
    # A file's own record accepts only what a conversion can: never a tensor or a key.
    recorded = read_accepted(model.metadata).keys() & {each.names[0] for each in found.differences if each.is_declared}
    patterns = [*demands.accept, *recorded]
    accepted = [each for each in found.differences if each.is_chosen or is_accepted(each, patterns)]
    others = [each for each in found.differences if not (each.is_chosen or is_accepted(each, patterns))]
    faults = [each for each in others if each.is_fault]
    remarks = [note("harmless-change", each.names[0], each.text) for each in others if not each.is_fault]
    problems = [*checked.problems, *found.problems, *_texts(faults), *filter(None, [found.outcome])]
    verdict = FileVerdict(
        file=label,
        passed=not problems,
        problems=list(map(readable, problems)),
        suspects=list(dict.fromkeys(readable(fault.names[0]) for fault in faults))[:_MOST_SUSPECTS],
        accepted=_texts(accepted),
        **warning_fields([*found.warnings, *remarks, *_unused(demands.accept, found.differences)]),
        size_bytes=checked.size_bytes,
        transform=checked.transform,
        **found.measures,
    )
    return with_runtimes(verdict, found.observations, patterns)


def _texts(differences: list[Mismatch]) -> list[str]:
    return list(dict.fromkeys(readable(difference.text) for difference in differences))


def _unused(patterns: Sequence[str], differences: list[Mismatch]) -> list[Diagnostic]:
    unused = [pattern for pattern in patterns if not any(is_accepted(each, [pattern]) for each in differences)]
    return [
        note(NEEDLESS_ACCEPT, pattern, f"--accept '{pattern}' matches nothing that differs from the source.")
        for pattern in unused
    ]
