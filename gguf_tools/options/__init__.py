"""The options of the commands that write GGUF files, parsed once and then frozen.

Each class holds what one step needs, and that step asks for no more. A command's options inherit from all of its
steps'. To add an option, add a field: see `declaration.option`. `--help` imports this package, so no numpy.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Literal, TypeAlias

import click

from ..common.errors import Error
from ..container.types import GgmlType
from . import values
from .declaration import Options, declarations, option
from .values import Fallback, KeyValue, PathLike

__all__ = [
    "CalibrationOptions",
    "KeyOptions",
    "PathLike",
    "PlanOptions",
    "Progress",
    "RequantOptions",
    "RunOptions",
    "SampleOptions",
    "SelectionOptions",
    "SplitOptions",
    "ThreadOptions",
    "TypeOptions",
    "WorkerOptions",
    "files_named",
]

# It is called with the work that is done, and with all the work.
Progress: TypeAlias = Callable[[int, int], None]


class TypeOptions(Options):
    """Which type each weight gets, beyond the type that is asked of the whole file."""

    mix: bool = option(False, "Take a plain type as llama-quantize's recipe of that name.", recipe_type=bool)
    pure: bool = option(False, "Give every tensor of a mix its base type.")
    imatrix: Path | None = option(
        None,
        "An importance matrix, in llama.cpp's GGUF or legacy format.",
        metavar="FILE",
        parse=values.input_file,
        recipe_type=str | None,
    )
    tensor_types: Mapping[str, GgmlType] = option(
        {},
        "A type for the matching weights. Repeatable; the first match wins.",
        flags=("--tensor-type",),
        metavar="PATTERN=TYPE",
        multiple=True,
        from_text=values.type_patterns,
        parse=values.types_by_pattern,
        recipe_type=dict[str, str],
    )
    tensor_type_file: Path | None = option(
        None, "More PATTERN=TYPE entries.", metavar="FILE", parse=values.input_file, recipe_type=str | None
    )
    output_tensor_type: GgmlType | None = option(
        None, "A type for the output head.", metavar="TYPE", parse=values.tensor_type, recipe_type=str | None
    )
    token_embedding_type: GgmlType | None = option(
        None, "A type for the token embedding.", metavar="TYPE", parse=values.tensor_type, recipe_type=str | None
    )
    leave_output_tensor: bool = option(False, "Do not quantize the output head.")
    fallback: Fallback | None = option(
        None,
        "For rows that a type's blocks do not divide. Default: q8_0, or nearest in a mix.",
        type=click.Choice([fallback.value for fallback in Fallback], case_sensitive=False),
        parse=values.fallback_named,
    )

    def check(self) -> None:
        """Raise `Error` if the options contradict each other."""
        super().check()
        if self.mix and self.pure:
            raise Error("--mix and --pure contradict each other. Give one.")

    @property
    def names_tensor_types(self) -> bool:
        """Whether any option gives a type to particular tensors."""
        return bool(self.tensor_types or self.tensor_type_file or self.output_tensor_type or self.token_embedding_type)


class KeyOptions(Options):
    """Changes to the file's metadata."""

    override_kv: Mapping[str, KeyValue] = option(
        {},
        "Set a key; TYPE is int, float, bool or str. Repeatable.",
        metavar="KEY=TYPE:VALUE",
        multiple=True,
        from_text=values.key_overrides,
        parse=values.key_values,
    )
    prec_a4: Mapping[str, bool] = option(
        {},
        "Allow or bar 4-bit activations for the matching FP4 tensors. Repeatable; a later pattern wins. "
        "@FILE reads entries from a file.",
        metavar="PATTERN=true|false",
        multiple=True,
        from_text=values.precision_patterns,
        parse=values.tag_patterns,
    )


class SplitOptions(Options):
    """How the output is cut into parts."""

    split_max_size: int | None = option(
        None,
        "Split into files of at most this size, such as 500M or 48G.",
        metavar="SIZE",
        parse=values.size_limit,
        recipe_type=int | str | None,
    )
    split_max_tensors: int | None = option(
        None, "Split by tensor count.", metavar="N", type=click.IntRange(min=0), parse=values.count_limit
    )
    no_tensor_first_split: bool = option(False, "Put only the metadata in the first part.")

    @property
    def splits(self) -> bool:
        """Whether any option asks for parts."""
        return bool(self.split_max_size or self.split_max_tensors or self.no_tensor_first_split)


class PlanOptions(SplitOptions, KeyOptions, TypeOptions):
    """All that decides what the output holds."""


class ThreadOptions(Options):
    """Every command has this."""

    threads: int | None = option(None, "Default: the cores available.", metavar="N", type=click.IntRange(min=1))


class WorkerOptions(ThreadOptions):
    """Where the jobs run. It never changes the bytes."""

    scheduler: str | None = option(None, "Run the jobs on this Dask cluster.", metavar="ADDRESS")


class RunOptions(WorkerOptions):
    """How the plans are carried out. `progress` is called with the bytes written and the total."""

    dry_run: bool = option(False, "Show each tensor's type, size and reason; write nothing.")
    resume: bool = option(False, "Record finished work, and go on from what an interrupted run recorded.")
    progress: Progress | None = option(None, None)


class SampleOptions(Options):
    """How much text the source model is run on, and where."""

    chunks: int | None = option(
        None,
        "The most chunks of text to run. Default: all in gguf-calibrate, 8 in gguf-verify, and else 64.",
        metavar="N",
        type=click.IntRange(min=1),
        recipe_type=int | None,
    )
    context: int | None = option(None, "The tokens in a chunk. Default: 512.", metavar="N", type=click.IntRange(min=2))
    device: str = option(
        "auto", "Where the source model runs: auto, cpu, cuda[:N] (ROCm too), mps, xpu or directml.", metavar="DEVICE"
    )


class CalibrationOptions(Options):
    """What the source model is run for. `layer_progress` is called with the layers calibrated and their number."""

    calibrate: Path | None = option(
        None,
        "Quantize with error feedback, from the model's activations on this file. "
        "With `self`, on text that the model generates.",
        metavar="TEXT|self",
        parse=values.input_file,
        recipe_type=str | None,
    )
    effort: str = option(
        "normal",
        "How hard --calibrate works. high takes about three times as long.",
        type=click.Choice(values.EFFORTS),
        parse=values.effort_named,
        recipe_type=Literal["normal", "high"],
    )
    target_size: int | None = option(
        None,
        "Pick the types for the least divergence within this size, such as 4.5GB.",
        metavar="SIZE",
        parse=values.size,
    )
    target_bpw: float | None = option(
        None, "Likewise, within these bits per weight.", metavar="BITS", type=click.FloatRange(1, 32)
    )
    layer_progress: Progress | None = option(None, None)

    def check(self) -> None:
        """Raise `Error` if the options contradict each other."""
        super().check()
        if self.effort != "normal" and not self.calibrate:
            raise Error("--effort says how hard --calibrate works. Add --calibrate, with a text or with `self`.")

    @property
    def has_budget(self) -> bool:
        """Whether the types are to be picked for a size."""
        return bool(self.target_size or self.target_bpw)

    @property
    def runs_the_model(self) -> bool:
        """Whether the command needs torch."""
        return self.has_budget or self.calibrate is not None


class SelectionOptions(Options):
    """Which tensors of a GGUF file may get another type, and whether they stay in their parts."""

    include: tuple[str, ...] = option(
        (), "Also choose these tensors. Repeatable.", metavar="PATTERN", multiple=True, parse=values.one_or_several
    )
    keep: tuple[str, ...] = option(
        (),
        "Leave these tensors as they are. Repeatable.",
        metavar="PATTERN",
        multiple=True,
        parse=values.one_or_several,
    )
    keep_quantized: bool = option(False, "Leave tensors that are already quantized as they are.")
    profiles: tuple[PathLike, ...] = option(
        (),
        "Which tensors are matmul weights, such as llama.cpp-vision. Repeatable. Default: the built-in ones.",
        flags=("--profile",),
        metavar="NAME|FILE",
        multiple=True,
        parse=values.one_or_several,
    )
    keep_split: bool = option(False, "Split the output as the input is split.")


class RequantOptions(RunOptions, SampleOptions, CalibrationOptions, PlanOptions, SelectionOptions):
    """The options of gguf-requant."""

    def check(self) -> None:
        """Raise `Error` if the options contradict each other."""
        super().check()
        if self.keep_split and (self.split_max_size or self.split_max_tensors):
            raise Error("--keep-split and --split-max-* contradict each other. Give one.")
        if self.calibrate and self.scheduler:
            raise Error("--calibrate runs on one machine. Leave out --scheduler.")

    @property
    def asks_for_a_change(self) -> bool:
        """Whether there is work to do even with no type for the whole file."""
        return bool(self.names_tensor_types or self.has_budget or self.override_kv or self.prec_a4 or self.splits)


def files_named(options: Options) -> list[Path]:
    """The input files that the options name, which no output may replace."""
    names = [each.name for each in declarations(type(options)) if each.parse is values.input_file]
    files = [path for name in names if (path := getattr(options, name)) and not values.is_generated(path)]
    if isinstance(options, KeyOptions) and isinstance(options.prec_a4, values.TagPatterns):
        files += options.prec_a4.files
    if isinstance(options, SelectionOptions):
        files += map(Path, options.profiles)
    return files
