"""All that one run of the pipeline is given."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from gguf_tools.options import CalibrationOptions, OllamaOptions, PathLike, RunOptions, TypeOptions, files_named
from gguf_tools.options.declaration import Options
from gguf_tools.planning.named_types import patterns_of
from gguf_tools.planning.output_spec import OutputSpec

from ..opening import Reading
from ..options import CheckpointOptions


@dataclass
class Request:
    """A source, and the outputs that are to share one read and one calibration of it."""

    location: PathLike  # a folder, a Hub id or a GGUF file
    reading: Reading
    outputs: Sequence[OutputSpec]
    calibration: CalibrationOptions = field(default_factory=CalibrationOptions)
    run: RunOptions = field(default_factory=RunOptions)
    already_read: Sequence[Path] = ()  # inputs that no option names any longer, and that no output may replace
    ollama: OllamaOptions = field(default_factory=OllamaOptions)

    def __post_init__(self) -> None:
        if self.run.scheduler:  # the workers do not have this machine's download cache
            self.reading = streamed(self.reading)
        without_pipe = cache(_without_pipe)  # for the outputs that share their options
        self.outputs = [replace(output, types=without_pipe(output.types)) for output in self.outputs]

    @property
    def runs_the_model(self) -> bool:
        """Whether it needs torch."""
        return self.calibration.calibrate is not None or any(it.types.runs_the_model for it in self.outputs)

    @property
    def groups(self) -> list[Options]:
        """All its options."""
        of_outputs = (group for output in self.outputs for group in output.groups)
        return [self.reading, self.calibration, self.run, self.ollama, *of_outputs]

    @property
    def named_files(self) -> list[Path]:
        """The input files that its options name."""
        return [*files_named(*self.groups), *self.already_read]


def _without_pipe(types: TypeOptions) -> TypeOptions:
    """A `--tensor-type-file` that is a pipe can be read only once, and several steps want its patterns."""
    if types.tensor_type_file and types.tensor_type_file.is_fifo():
        return types.replace(tensor_types=patterns_of(types), tensor_type_file=None)
    return types


def streamed(reading: Reading) -> Reading:
    """The same, but a Hub model's weights are not downloaded."""
    if isinstance(reading, CheckpointOptions):
        return reading.replace(source=reading.source.replace(remote=True))
    return reading
