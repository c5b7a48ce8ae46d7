"""The options of the commands that write GGUF files, parsed once and then frozen.

Each class holds what one step needs, and that step asks for no more. A command's options are composed of its
steps'. To add an option, add a field (see `declaration.option`) and its line in `keywords`.
`--help` imports this module, so no numpy or pydantic.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Literal, TypeAlias

import click

from ..common.errors import Error
from ..container.types import GgmlType
from . import values
from .declaration import Affects, Options, group, option
from .values import Fallback, KeyValue
from .values import PathLike as PathLike

# It is called with the work that is done, and with all the work.
Progress: TypeAlias = Callable[[int, int], None]


class TypeOptions(Options):
    """Which type each weight gets, beyond the type that is asked of the whole file."""

    mix: bool = option(False, "Take a plain type as llama-quantize's recipe of that name.", recipe_type=bool)
    pure: bool = option(False, "Give every tensor of a mix its base type.", recipe_type=bool)
    imatrix: Path | None = option(
        None,
        "An importance matrix, in llama.cpp's GGUF or legacy format.",
        metavar="FILE",
        parse=values.input_file,
        recipe_type=str | None,
    )
    include_weights: tuple[str, ...] = option(
        (),
        "Use the importance matrix only for tensors with this in their names. Repeatable.",
        metavar="TEXT",
        multiple=True,
        parse=values.one_or_several,
        recipe_type=list[str],
    )
    exclude_weights: tuple[str, ...] = option(
        (),
        "Use the importance matrix for all but the tensors with this in their names. Repeatable.",
        metavar="TEXT",
        multiple=True,
        parse=values.one_or_several,
        recipe_type=list[str],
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
    types_from: Path | None = option(
        None,
        "Give each weight the type that it has in this GGUF file of the same model.",
        metavar="FILE",
        parse=values.input_file,
        recipe_type=str | None,
    )
    quantized_layers: Path | None = option(
        None,
        "Give each weight the type and activation precision that this ModelOpt hf_quant_config.json has for it.",
        metavar="FILE",
        parse=values.input_file,
        recipe_type=str | None,
    )
    output_tensor_type: GgmlType | None = option(
        None, "A type for the output head.", metavar="TYPE", parse=values.tensor_type, recipe_type=str | None
    )
    token_embedding_type: GgmlType | None = option(
        None, "A type for the token embedding.", metavar="TYPE", parse=values.tensor_type, recipe_type=str | None
    )
    leave_output_tensor: bool = option(False, "Do not quantize the output head.", recipe_type=bool)
    fallback: Fallback | None = option(
        None,
        "For rows that a type's blocks do not divide. Default: q8_0, or nearest in a mix.",
        type=click.Choice([fallback.value for fallback in Fallback], case_sensitive=False),
        parse=Fallback,
        recipe_type=Literal["q8_0", "nearest", "error"] | None,
    )
    target_size: int | None = option(
        None,
        "Pick the types for the least KL divergence within this size, such as 4.5GB.",
        metavar="SIZE",
        parse=values.size,
        recipe_type=int | str | None,
    )
    target_bpw: float | None = option(
        None,
        "Pick the types for the least KL divergence within these bits per weight.",
        metavar="BITS",
        type=click.FloatRange(1, 32),
        recipe_type=float | None,
    )
    budget_types: tuple[GgmlType, ...] = option(
        (),
        "Hold --target-size or --target-bpw to these types, such as nvfp4,f8_e4m3,q8_0.",
        metavar="TYPE[,TYPE...]",
        multiple=True,
        parse=values.tensor_types,
        recipe_type=list[str],
    )
    transform: str = option(
        "none",
        "Before quantizing, scale channels (which the source's LoRA adapters do not fit), or rotate them (which "
        "needs a recent llama.cpp). auto takes what suits the model and the type.",
        type=click.Choice(["none", "scale", "hadamard", "auto"]),
        recipe_type=Literal["none", "scale", "hadamard", "auto"],
    )
    a4_share: float | None = option(
        None,
        "Run the FP4 weights that suffer least as W4A4, up to this share of the layers' matmul work, and tag the rest "
        "W4A8. Default: 0.8 of what --calibrate encodes as FP4.",
        metavar="SHARE",
        type=click.FloatRange(0, 1),
        recipe_type=float | None,
    )
    a4_max_kld: float | None = option(
        None,
        "Run as many FP4 weights as W4A4 as add at most this KL divergence.",
        metavar="KLD",
        type=click.FloatRange(min=0),
        recipe_type=float | None,
    )

    def check(self) -> None:
        """Raise `Error` if the options contradict each other."""
        if self.mix and self.pure:
            raise Error("--mix and --pure contradict each other. Give one.")
        if self.include_weights and self.exclude_weights:
            raise Error("--include-weights and --exclude-weights contradict each other. Give one.")
        if self.quantized_layers and self.has_budget:
            raise Error("--quantized-layers gives the types that --target-size or --target-bpw would pick. Give one.")

    def require_budget_for_its_types(self) -> None:
        """Raise `Error` for `--budget-types` with no budget. A recipe may have them for only some of its files."""
        if self.budget_types and not self.has_budget:
            raise Error("--budget-types is for --target-size or --target-bpw. Add one of those, or leave it out.")

    @property
    def has_budget(self) -> bool:
        """Whether the types are to be picked for a size."""
        return bool(self.target_size or self.target_bpw)

    @property
    def budgets_fp4(self) -> bool:
        """Whether there is a budget that may pick an FP4 type."""
        return self.has_budget and any(kind.is_fp4 for kind in self.budget_types)

    @property
    def picks_a4(self) -> bool:
        """Whether an option asks for the activation precision of every FP4 weight to be picked."""
        return self.a4_share is not None or self.a4_max_kld is not None

    @property
    def runs_the_model(self) -> bool:
        """Whether they need the Fisher information, even without `--calibrate`."""
        return self.has_budget or self.picks_a4

    def budget_bytes(self, parameters: int) -> int:
        """The budget for a model of this many weights."""
        return self.target_size or int((self.target_bpw or 0) * parameters / 8)

    @property
    def names_tensor_types(self) -> bool:
        """Whether any option gives a type to particular tensors."""
        by_pattern = self.tensor_types or self.tensor_type_file or self.quantized_layers
        return bool(by_pattern or self.types_from or self.output_tensor_type or self.token_embedding_type)


class KeyOptions(Options):
    """Changes to the file's metadata."""

    affects = Affects.METADATA

    general_name: str | None = option(None, "Set general.name.", metavar="TEXT", recipe_type=str | None)
    general_description: str | None = option(None, "Set general.description.", metavar="TEXT", recipe_type=str | None)
    chat_template: str | None = option(
        None,
        "Replace the chat templates with this one, or with a JSON list of named ones.",
        metavar="TEXT",
        recipe_type=str | None,
    )
    chat_template_file: Path | None = option(
        None,
        "Replace the chat templates with this Jinja file.",
        metavar="FILE",
        parse=values.input_file,
        recipe_type=str | None,
    )
    chat_template_config: Path | None = option(
        None,
        "Replace the chat templates with those in a tokenizer_config.json.",
        metavar="FILE",
        parse=values.input_file,
        recipe_type=str | None,
    )
    special_tokens: Mapping[str, str] = option(
        {},
        "Give a token a role, such as eos, eot or padding. Repeatable.",
        flags=("--special-token",),
        metavar="ROLE TOKEN",
        nargs=2,
        multiple=True,
        from_text=dict,
        parse=values.tokens_by_role,
        recipe_type=dict[str, str],
    )
    special_token_ids: Mapping[str, int] = option(
        {},
        "Give the token with this id a role. Repeatable.",
        flags=("--special-token-by-id",),
        metavar="ROLE ID",
        nargs=2,
        multiple=True,
        from_text=values.token_ids_by_role,
        parse=values.token_ids_by_role,
        recipe_type=dict[str, int],
    )
    token_types: Mapping[str, str] = option(
        {},
        "Make a token normal, control, user-defined or unused. llama.cpp prints a user-defined <think>, and hides a "
        "control token. Repeatable.",
        flags=("--token-type",),
        metavar="TOKEN TYPE",
        nargs=2,
        multiple=True,
        from_text=dict,
        parse=values.types_by_token,
        recipe_type=dict[str, str],
    )
    token_types_by_id: Mapping[str, str] = option(
        {},
        "Give the token with this id a type. Repeatable.",
        flags=("--token-type-by-id",),
        metavar="ID TYPE",
        nargs=2,
        multiple=True,
        from_text=values.token_id_entries,
        parse=values.types_by_token_id,
        recipe_type=dict[str, str],
    )
    pooling: str | None = option(
        None,
        "How the tokens' states become one embedding. Ollama needs one; none gives every token's state.",
        type=click.Choice(["mean", "cls", "last", "none"]),
        recipe_type=Literal["mean", "cls", "last", "none"] | None,
    )
    remove_metadata: tuple[str, ...] = option(
        (),
        "Remove a key. Repeatable.",
        metavar="KEY",
        multiple=True,
        parse=values.one_or_several,
        recipe_type=list[str],
    )
    override_kv: Mapping[str, KeyValue] = option(
        {},
        "Set a key; TYPE is int, float, bool or str. Repeatable.",
        metavar="KEY=TYPE:VALUE",
        multiple=True,
        from_text=values.key_overrides,
        parse=values.frozen,
        recipe_type=dict[str, KeyValue],
    )
    prec_a4: Mapping[str, bool] = option(
        {},
        "Run the matching FP4 tensors as W4A4 (true) or W4A8 (false). Repeatable; a later pattern wins. "
        "@FILE reads entries from a file.",
        metavar="PATTERN=true|false",
        multiple=True,
        from_text=values.precision_patterns,
        parse=values.tag_patterns,
        recipe_type=dict[str, bool],
    )

    @property
    def changes_keys(self) -> bool:
        """Whether any of these options is given."""
        return any(value for _, value in self.items())


class TokenizerOptions(Options):
    """What only the commands that read a GGUF file may change in its tokenizer. A conversion has its own."""

    affects = Affects.METADATA

    pre_tokenizer: str | None = option(None, "Set tokenizer.ggml.pre.", metavar="NAME", recipe_type=str | None)


class SplitOptions(Options):
    """How the output is cut into parts."""

    affects = Affects.METADATA

    split_max_size: int | None = option(
        None,
        "Split into files of at most this size, such as 500M or 48G.",
        metavar="SIZE",
        parse=values.size_limit,
        recipe_type=int | str | None,
    )
    split_max_tensors: int | None = option(
        None,
        "Split by tensor count.",
        metavar="N",
        type=click.IntRange(min=0),
        parse=values.count_limit,
        recipe_type=int | None,
    )
    no_tensor_first_split: bool = option(False, "Put only the metadata in the first part.", recipe_type=bool)

    @property
    def splits(self) -> bool:
        """Whether any option asks for parts."""
        return bool(self.split_max_size or self.split_max_tensors or self.no_tensor_first_split)


class OllamaOptions(Options):
    """Whether a Modelfile is written beside each model, and which other files it names."""

    affects = Affects.NOTHING

    modelfile: bool = option(False, "Write NAME.Modelfile beside NAME.gguf, for `ollama create`.")
    modelfile_projector: Path | None = option(
        None, "The projector for the Modelfile to name.", metavar="FILE", parse=values.input_file
    )
    modelfile_adapter: Path | None = option(
        None, "A LoRA adapter's GGUF file for the Modelfile to name.", metavar="FILE", parse=values.input_file
    )

    def check(self) -> None:
        """Raise `Error` if the options contradict each other."""
        if (self.modelfile_projector or self.modelfile_adapter) and not self.modelfile:
            raise Error("--modelfile-projector and --modelfile-adapter are for --modelfile. Add that.")


class CopyOptions(Options):
    """How a file is written on this machine. `progress` is called with the bytes written and the total."""

    affects = Affects.NOTHING

    threads: int | None = option(None, "Default: the cores available.", metavar="N", type=click.IntRange(min=1))
    dry_run: bool = option(False, "Show what would be written, and write nothing.")
    overwrite: bool = option(False, "Also replace files that you did not name, such as another model's parts.")
    progress: Progress | None = option(None, None)


class RunOptions(CopyOptions):
    """How the plans are carried out."""

    scheduler: str | None = option(None, "Run the jobs on this Dask cluster.", metavar="ADDRESS")
    resume: bool = option(False, "Record finished work, and go on from what an interrupted run recorded.")


class SampleOptions(Options):
    """How much text the source model is run on, and where."""

    chunks: int | None = option(
        None,
        "The most chunks of text to run. Default: 64, or in gguf-verify 8.",
        metavar="N",
        type=click.IntRange(min=1),
        recipe_type=int | None,
    )
    context: int | None = option(
        None, "The tokens in a chunk. Default: 512.", metavar="N", type=click.IntRange(min=2), recipe_type=int | None
    )
    device: str = option(
        "auto", "Where the source model runs: auto, cpu, cuda[:N] (ROCm too), mps or xpu.", metavar="DEVICE"
    )


class CalibrationOptions(SampleOptions):
    """What the source model is run for. `layer_progress` is called with the layers calibrated and their number."""

    calibrate: Path | None = option(
        None,
        "Quantize with GPTQ. `builtin` runs the model on a broad built-in corpus. A file, or `self` for text that the "
        "model generates, takes the place of up to half of that.",
        metavar="TEXT|builtin|self",
        parse=values.input_file,
        recipe_type=str | None,
    )
    layer_progress: Progress | None = option(None, None, affects=Affects.NOTHING)


class GgufOptions(TokenizerOptions):
    """How a GGUF file is read: which tensors may get another type, and whether they stay in their parts."""

    affects = Affects.WEIGHTS

    include: tuple[str, ...] = option(
        (),
        "Also choose these tensors. Repeatable.",
        metavar="PATTERN",
        multiple=True,
        parse=values.one_or_several,
        recipe_type=list[str],
    )
    keep: tuple[str, ...] = option(
        (),
        "Leave these tensors as they are. Repeatable.",
        metavar="PATTERN",
        multiple=True,
        parse=values.one_or_several,
        recipe_type=list[str],
    )
    keep_quantized: bool = option(False, "Leave tensors that are already quantized as they are.", recipe_type=bool)
    profiles: tuple[PathLike, ...] = option(
        (),
        "Which tensors are matmul weights, such as llama.cpp-vision. Repeatable. Default: the built-in ones.",
        flags=("--profile",),
        metavar="NAME|FILE",
        multiple=True,
        parse=values.one_or_several,
        recipe_type=list[str],
    )
    prune_layers: tuple[int, ...] = option(
        (),
        "Leave these layers out, and renumber the others.",
        metavar="N[,N...]",
        multiple=True,
        from_text=values.layer_numbers,
        parse=values.layer_numbers,
        recipe_type=list[int],
    )
    keep_split: bool = option(False, "Split the output as the input is split.", recipe_type=bool)


class RequantOptions(Options):
    """The options of gguf-requant."""

    reading: GgufOptions = group(GgufOptions)
    types: TypeOptions = group(TypeOptions)
    keys: KeyOptions = group(KeyOptions)
    splitting: SplitOptions = group(SplitOptions)
    ollama: OllamaOptions = group(OllamaOptions)
    calibration: CalibrationOptions = group(CalibrationOptions)
    run: RunOptions = group(RunOptions)

    def check(self) -> None:
        """Raise `Error` if the options contradict each other."""
        if self.reading.keep_split and (self.splitting.split_max_size or self.splitting.split_max_tensors):
            raise Error("--keep-split and --split-max-* contradict each other. Give one.")
        if self.reading.prune_layers and (self.calibration.calibrate or self.types.runs_the_model):
            raise Error("A model is calibrated as it is. Run --prune-layers by itself first.")

    @property
    def asks_for_a_change(self) -> bool:
        """Whether there is work to do even with no type for the whole file."""
        changes_tensors = self.types.names_tensor_types or self.types.has_budget or self.reading.prune_layers
        changes_keys = self.keys.changes_keys or self.reading.pre_tokenizer or self.types.picks_a4
        return bool(changes_tensors or self.types.transform != "none" or changes_keys or self.splitting.splits)


class EditOptions(TokenizerOptions):
    """The options of gguf-edit."""

    keys: KeyOptions = group(KeyOptions)
    splitting: SplitOptions = group(SplitOptions)
    ollama: OllamaOptions = group(OllamaOptions)
    run: CopyOptions = group(CopyOptions)
    split: bool = option(False, "Split into parts of 128 tensors, unless a limit is given.")
    merge: bool = option(False, "Join the parts into one file. By default they stay as they are.")
    delete_splits: bool = option(False, "With --merge, remove the parts once the new file is complete.")

    def check(self) -> None:
        """Raise `Error` if the options contradict each other."""
        if self.merge and (self.split or self.splitting.splits):
            raise Error("--merge and the flags that split contradict each other. Give one.")
        if self.delete_splits and not self.merge:
            raise Error("--delete-splits is for --merge. Add that, or leave it out.")

    @property
    def changes_parts(self) -> bool:
        """Whether the tensors are to be split in another way."""
        return self.merge or self.split or self.splitting.splits


def files_named(*groups: Options) -> list[Path]:
    """The input files that the options name, which no output may replace."""
    files: list[Path] = []
    for declaration, value in (pair for options in groups for pair in options.items()):
        if declaration.parse is values.input_file and values.as_file(value):
            files.append(value)
        elif isinstance(value, values.TagPatterns):
            files += value.files
        elif declaration.name == "profiles":
            files += map(Path, value)
    return files
