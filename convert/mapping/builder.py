"""Collect the keys and the named sources that an architecture maps a checkpoint to."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from gguf_tools.common.arrays import Floats, Indices
from gguf_tools.common.errors import Error
from gguf_tools.container.values import Kind, Metadata, array, natural
from gguf_tools.tensors.operations import apply, take
from gguf_tools.tensors.sources import Source

from ..checkpoint.folder import Folder
from .weights import Absent, Weights


class Role(Enum):
    MATMUL = auto()
    EMBEDDING = auto()
    FLOAT = auto()  # always F32


@dataclass(frozen=True)
class Mapped:
    source: Source
    role: Role


@dataclass(frozen=True)
class Scope:
    """A place in the output and its counterpart in the checkpoint, such as `blk.3.` and `layers.3.`."""

    model: "Model"
    target: str = ""
    origin: str = ""
    index: int = 0

    def at(self, module: str) -> "Scope":
        return Scope(self.model, self.target, f"{self.origin}{module}.", self.index)

    def has(self, prefix: str) -> bool:
        return self.model.weights is not None and self.model.weights.has(self.origin + prefix)

    def read(self, name: str, *shape: int, transposed: bool = False) -> Source:
        if self.model.weights is None:
            return Absent(origin=name, shape=shape, stored_as="nothing")
        return self.model.weights.take(self.origin + name, shape, transposed=transposed)

    def put(self, name: str, source: Source, role: Role = Role.FLOAT) -> None:
        self.model.tensors[self.target + name] = Mapped(source, role)

    def linear(
        self,
        name: str,
        module: str,
        outputs: int,
        inputs: int,
        *,
        bias: bool = False,
        order: Indices | None = None,
        role: Role = Role.MATMUL,
        transposed: bool = False,
    ) -> None:
        """`order` rearranges the outputs."""
        weight = self.read(f"{module}.weight", outputs, inputs, transposed=transposed)
        self.put(f"{name}.weight", weight if order is None else take(weight, -2, order), role)
        if bias:
            offsets = self.read(f"{module}.bias", outputs)
            self.put(f"{name}.bias", offsets if order is None else take(offsets, -1, order))

    def norm(self, name: str, module: str, size: int, *, bias: bool = False) -> None:
        weight = self.read(f"{module}.gamma" if self.has(f"{module}.gamma") else f"{module}.weight", size)
        self.put(f"{name}.weight", apply(weight, plus_one) if self.model.norms_start_at_zero else weight)
        if bias:
            self.put(
                f"{name}.bias", self.read(f"{module}.beta" if self.has(f"{module}.beta") else f"{module}.bias", size)
            )

    def leave_out(self, pattern: str) -> list[str]:
        """Drop the tensors whose names go on with a match, and return their stored names."""
        return self.model.weights.drop(f"{re.escape(self.origin)}({pattern})") if self.model.weights else []


def plus_one(values: Floats) -> Floats:
    return values + np.float32(1)


class Model:
    """With no `weights`, only the keys count: that is `--vocab-only`."""

    def __init__(self, folder: Folder, weights: Weights | None) -> None:
        self.folder, self.weights = folder, weights
        self.architecture = ""
        self.keys: Metadata = {}
        self.tensors: dict[str, Mapped] = {}
        self.warnings: list[str] = []
        self.norms_start_at_zero = False  # the checkpoint stores each norm's weight minus one
        self.root = Scope(self)

    def set(self, keys: Mapping[str, bool | int | float | str | list[int] | list[bool] | None]) -> None:
        """Set keys under the architecture's name, and pass over those that are None."""
        for key, value in keys.items():
            if isinstance(value, list):
                self.keys[f"{self.architecture}.{key}"] = array(
                    Kind.BOOL if type(value[0]) is bool else Kind.INT32, value
                )
            elif value is not None:
                self.keys[f"{self.architecture}.{key}"] = natural(value)

    def layers(self, count: int, prefix: str = "layers") -> Iterator[Scope]:
        for index in range(count if self.weights else 0):
            yield Scope(self, f"blk.{index}.", f"{prefix}.{index}.", index)

    def require(self, condition: object, feature: str) -> None:
        """Refuse a config that llama.cpp would load and then compute differently."""
        if not condition:
            raise Error(
                f"config.json asks for {feature}, which llama.cpp's {self.architecture} architecture cannot run. "
                "Use another checkpoint of the model, or correct the config if it is wrong."
            )
