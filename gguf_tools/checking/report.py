"""What gguf-check finds. `--json` prints it, and `schemas/check.json` describes it."""

from typing import Any, Literal

from pydantic import Field

from ..common.diagnostics import Diagnostic
from ..common.records import Record
from ..runtimes.backends import BackendFit

Gpu = Literal["blackwell", "other"]
MmqPrec = Literal["auto", "q4", "q8"]


class RoleSize(Record):
    """The tensors that do one job in the model. Scales count with their weights."""

    role: str
    tensors: int
    parameters: int
    size_bytes: int
    bits_per_weight: float
    types: list[str]


class TokenizerSummary(Record):
    """The tokenizer that the file carries."""

    model: str | None
    pre: str | None = Field(description="The name of llama.cpp's pre-tokenizer.")
    tokens: int
    has_chat_template: bool


class TransformSummary(Record):
    """What --transform did to the source's tensors."""

    steps: list[str] = Field(description="scale, hadamard or both, in the order in which they were applied.")
    scaled_tensors: int
    rotated_tensors: int
    block_size: int | None = Field(description="Of the Hadamard rotation.")


class Activation(Record):
    """One FP4 tensor."""

    name: str
    type: str
    prec_a4: bool = Field(description="Its tag; true if it has none.")
    precision: Literal["W4A4", "W4A8"] = Field(description="What it runs at, for the report's gpu and mmq_prec.")


class KeyDifference(Record):
    """Long values are shortened; null means that the key is absent."""

    key: str
    value: str | None
    other_value: str | None


class TensorDifference(Record):
    """How one tensor compares with its namesake in the other file."""

    name: str
    type: str | None = Field(description="Null if the tensor is absent.")
    other_type: str | None
    relative_error: float | None = Field(description="RMS distance from the other's values, over the other's RMS.")
    note: str | None = Field(description="Why there is no relative_error.")


class Difference(Record):
    """How the file differs from another. Only keys that differ are listed, but every tensor is."""

    other: str
    metadata: list[KeyDifference]
    tensors: list[TensorDifference]


class ListedKey(Record):
    """One key of the metadata."""

    key: str
    type: str = Field(description="Such as uint32, or string[] for an array.")
    value: Any = Field(description="In full. NaN and infinity are given as text, since JSON has no such numbers.")


class ListedTensor(Record):
    """One tensor."""

    name: str
    shape: list[int] = Field(description="In PyTorch's order: the row length comes last.")
    type: str
    size_bytes: int
    part: int = Field(description="The number of the file that holds it, from 1.")
    offset: int = Field(description="Where its data begins, from the start of that file.")


class CheckReport(Record):
    """The result of gguf-check. If the header cannot be read, only the problems are filled in."""

    schema_version: Literal[1] = 1
    file: str
    passed: bool
    problems: list[str]
    warnings: list[str] = Field(
        [], description="What may be wrong in some uses, or with that text model. They do not fail it."
    )
    diagnostics: list[Diagnostic] = Field([], description="The warnings, with their codes and subjects.")
    text_model: str | None = None
    fits_text_model: bool | None = Field(None, description="If not, the problems say why. Null with no text_model.")
    data_checked: bool = False
    architecture: str | None = None
    name: str | None = None
    parts: int = 0
    size_bytes: int = 0
    parameters: int = 0
    bits_per_weight: float = 0
    roles: list[RoleSize] = []
    tokenizer: TokenizerSummary | None = None
    transform: TransformSummary | None = None
    runtime_requirements: list[str] = Field([], description="Why the file needs a recent llama.cpp.")
    accepted: dict[str, str] = Field({}, description="How it differs from its source, by the name that was accepted.")
    gpu: Gpu
    mmq_prec: MmqPrec
    activations: list[Activation] = []
    a4_share: float | None = Field(
        None, description="The share of the layers' matmul work that is W4A4 by those; null with no FP4 tensor."
    )
    backends: list[BackendFit] = Field([], description="What each leaves to the CPU. That fails no file.")
    diff: Difference | None = None
    keys: list[ListedKey] | None = Field(None, description="With --list-keys.")
    tensors: list[ListedTensor] | None = Field(None, description="With --list-tensors.")
