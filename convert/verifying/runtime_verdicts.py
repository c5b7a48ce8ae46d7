"""Add what was seen of a file in users' runtimes to its verdict."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from gguf_tools.common.records import readable, warning_fields
from gguf_tools.runtimes.accepted import NEEDLESS_ACCEPT

from ..reports import Behaviour, FileVerdict, RuntimeVerdict
from .differences import Mismatch, is_accepted


@dataclass
class Observed:
    """A `RuntimeVerdict`, before it is known which differences are accepted."""

    runtime: str
    held: list[Behaviour] = field(default_factory=list)
    differences: dict[Behaviour, Mismatch] = field(default_factory=dict)
    not_checked: dict[Behaviour, str] = field(default_factory=dict)
    mtp_acceptance: float | None = None


def accept_name(behaviour: Behaviour) -> str:
    """The name under which `--accept` lets it differ."""
    return f"runtime-{behaviour}"


def with_runtimes(verdict: FileVerdict, observations: Sequence[Observed], accept: Sequence[str]) -> FileVerdict:
    """Each behaviour that differs is a problem, unless it is minor, or one of the globs accepts it."""
    runtimes = [_judged(observed, accept) for observed in observations]
    problems = [*verdict.problems, *(text for each in runtimes for text in each.problems().values())]
    suspects = [*verdict.suspects, *(accept_name(behaviour) for each in runtimes for behaviour in each.failed)]
    differences = [it for observed in observations for it in observed.differences.values()]
    used = {pattern for pattern in accept if any(is_accepted(it, [pattern]) for it in differences)}
    remarks = [it for it in verdict.diagnostics if not (it.code == NEEDLESS_ACCEPT and it.subject in used)]
    update = {"passed": not problems, "problems": problems, "suspects": list(dict.fromkeys(suspects))}
    return verdict.model_copy(update=update | {"runtimes": runtimes, **warning_fields(remarks)})


def _judged(observed: Observed, accept: Sequence[str]) -> RuntimeVerdict:
    texts = {name: readable(it.text) for name, it in observed.differences.items()}
    failed = [name for name, it in observed.differences.items() if it.is_fault and not is_accepted(it, accept)]
    return RuntimeVerdict(
        runtime=observed.runtime,
        held=observed.held,
        failed={name: texts[name] for name in failed},
        accepted={name: text for name, text in texts.items() if name not in failed},
        not_checked={name: readable(text) for name, text in observed.not_checked.items()},
        mtp_acceptance=observed.mtp_acceptance,
    )
