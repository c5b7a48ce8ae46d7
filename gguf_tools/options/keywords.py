"""The options as Python callers give them, for type checkers, editors and `validation`.

Each class mirrors the class of options that it is named after, which has the help and the defaults.
"""

from collections.abc import Mapping, Sequence
from typing import Annotated, Literal, TypeAlias, TypedDict

from annotated_types import Ge, Le

from . import PathLike, Progress
from .values import KeyValue

Count: TypeAlias = Annotated[int, Ge(1)]
Index: TypeAlias = Annotated[int, Ge(0)]
Size: TypeAlias = int | float | str  # bytes, or text such as "4.5GB"
Texts: TypeAlias = str | Sequence[str]
Paths: TypeAlias = PathLike | Sequence[PathLike]
# For overloads, in which `Sequence[str]` would take one name too.
SeveralTypes: TypeAlias = list[str] | tuple[str, ...]


class TypeKeywords(TypedDict, total=False):
    """Which type each weight gets."""

    mix: bool
    pure: bool
    imatrix: PathLike | None
    include_weights: Texts
    exclude_weights: Texts
    tensor_types: Mapping[str, str]
    tensor_type_file: PathLike | None
    types_from: PathLike | None
    quantized_layers: PathLike | None
    output_tensor_type: str | None
    token_embedding_type: str | None
    leave_output_tensor: bool
    fallback: Literal["q8_0", "nearest", "error"] | None
    target_size: Size | None
    target_bpw: Annotated[float, Ge(1), Le(32)] | None
    budget_types: Texts
    transform: Literal["none", "scale", "hadamard", "auto"]
    a4_share: Annotated[float, Ge(0), Le(1)] | None
    a4_max_kld: Annotated[float, Ge(0)] | None


class KeyKeywords(TypedDict, total=False):
    """Changes to the file's metadata."""

    general_name: str | None
    general_description: str | None
    chat_template: str | None
    chat_template_file: PathLike | None
    chat_template_config: PathLike | None
    special_tokens: Mapping[str, str]
    special_token_ids: Mapping[str, Index]
    token_types: Mapping[str, str]
    token_types_by_id: Mapping[Index, str]
    pooling: Literal["mean", "cls", "last", "none"] | None
    remove_metadata: Texts
    override_kv: Mapping[str, KeyValue]
    prec_a4: Mapping[str, bool]
    pre_tokenizer: str | None


class SplitKeywords(TypedDict, total=False):
    """How the output is cut into parts."""

    split_max_size: Size | None
    split_max_tensors: Index | None
    no_tensor_first_split: bool


class OllamaKeywords(TypedDict, total=False):
    """Whether a Modelfile is written, and which other files it names."""

    modelfile: bool
    modelfile_projector: PathLike | None
    modelfile_adapter: PathLike | None


class CopyKeywords(TypedDict, total=False):
    """How a file is written on this machine."""

    threads: Count | None
    dry_run: bool
    overwrite: bool
    progress: Progress | None


class RunKeywords(CopyKeywords, total=False):
    """How the plans are carried out."""

    scheduler: str | None
    resume: bool


class SampleKeywords(TypedDict, total=False):
    """How much text the source model is run on, and where."""

    chunks: Count | None
    context: Annotated[int, Ge(2)] | None
    device: str


class CalibrationKeywords(SampleKeywords, total=False):
    """What the source model is run for."""

    calibrate: PathLike | None
    layer_progress: Progress | None


class RequantKeywords(
    TypeKeywords, CalibrationKeywords, KeyKeywords, SplitKeywords, OllamaKeywords, RunKeywords, total=False
):
    """The keywords of `requantize`."""

    include: Texts
    keep: Texts
    keep_quantized: bool
    profiles: Paths
    prune_layers: str | Sequence[Index]
    keep_split: bool


class EditKeywords(KeyKeywords, SplitKeywords, OllamaKeywords, CopyKeywords, total=False):
    """The keywords of `edit`."""

    split: bool
    merge: bool
    delete_splits: bool
