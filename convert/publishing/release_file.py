"""One file of a release: an output of the pipeline, and what publishing adds to it."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from gguf_tools.options import CalibrationOptions
from gguf_tools.options.values import is_corpus
from gguf_tools.planning.output_spec import OutputSpec

from ..opening import Reading
from .manifest import Role


@dataclass(frozen=True, kw_only=True)
class ReleaseFile(OutputSpec):
    """It holds what the recipe says, and nothing of the run, such as the device or the source's commit."""

    key: str  # what the manifest and the report call it, such as `q8_0` or `mmproj:f16`
    role: Role
    stem: str  # what its name has before the type
    label: str | None = None  # what its name has in place of the type
    reading: Reading
    calibration: CalibrationOptions = field(default_factory=CalibrationOptions)
    uses_matrix: bool = False  # the one that is measured for the release
    adapter: str | None = None  # by the recipe's name for it
    memory: int | None = None  # its budget is this, less what the runtime holds beside the weights
    max_kld: float | None = None
    accept: tuple[str, ...] = ()  # names of differences, for the conversion; and globs, for gguf-verify

    @property
    def uses_corpus(self) -> bool:
        """Whether its GPTQ, budget or tags need the built-in corpus. A single chunk goes to the recipe's own text."""
        text = self.calibration.calibrate
        return (is_corpus(text) or self.calibration.chunks != 1) if text else self.types.runs_the_model

    @property
    def measures_tags(self) -> bool:
        """Whether the activation precision of any FP4 weights follows from running the model."""
        return self.types.picks_a4 or self.calibration.calibrate is not None


def together(files: Iterable[ReleaseFile]) -> list[list[ReleaseFile]]:
    """The groups that can each be one request, with one read of the source and one calibration."""
    groups: dict[object, list[ReleaseFile]] = {}
    for file in files:
        shared = repr([value for options in (file.reading, file.calibration) for _, value in options.items()])
        # Without GPTQ, a budget or a choice of tags runs the model, and the other files need not.
        needs_own_run = file.types.runs_the_model and not file.calibration.calibrate
        groups.setdefault((file.stem, shared, needs_own_run), []).append(file)
    return list(groups.values())
