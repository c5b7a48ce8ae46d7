"""The stored tensors that make up one weight."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from gguf_tools.common.errors import Error
from gguf_tools.tensors.sources import Source

from ..checkpoint.raw import FLOATS, RawTensor


@dataclass
class Module:
    """Parts are asked for by the names that a linear layer gives them, and checked against the config's shape."""

    name: str  # as the checkpoint has it
    key: str  # its canonical name
    shape: tuple[int, ...]  # of the decoded weight, with inputs last
    tensors: Mapping[str, RawTensor]
    is_parameter: bool  # not a layer but a bare parameter, such as fused experts, whose parts are `name_part`
    is_transposed: bool = False  # its matrices are stored with inputs first
    used: list[str] = field(default_factory=list)

    @property
    def inputs(self) -> int:
        return self.shape[-1]

    @property
    def outputs(self) -> int:
        return math.prod(self.shape[-2:-1])

    def has(self, part: str) -> bool:
        return self._key_of(part) in self.tensors

    def dtype(self, part: str) -> str | None:
        return self.tensors[self._key_of(part)].dtype if self.has(part) else None

    def part(self, part: str, dtypes: str | tuple[str, ...], *shapes: tuple[int, ...]) -> RawTensor:
        """A part that must exist, with one of the dtypes and, if any are given, one of the shapes."""
        if not self.has(part):
            raise self.error(f"its {part} is missing")
        self.used.append(self._key_of(part))
        tensor = self.tensors[self.used[-1]]
        if self.is_transposed and len(tensor.shape) == len(self.shape):
            tensor = tensor.transposed()
        dtypes = (dtypes,) if isinstance(dtypes, str) else dtypes
        if tensor.dtype not in dtypes:
            raise self.error(f"its {part} is {tensor.dtype}, not {' or '.join(dtypes)}")
        if shapes and tensor.shape not in shapes:
            wanted = [*shapes[0][:-2], *shapes[0][:-3:-1]] if tensor.is_transposed else list(shapes[0])
            raise Error(
                f"{tensor.name} is {tensor.description}, but the config implies the shape {wanted}. "
                "Use the config.json that was saved with these weights."
            )
        return tensor

    def as_linear(self) -> "Module":
        """For producers that replace a transposed layer with a plain one of their own."""
        return replace(self, is_transposed=False)

    def skip(self, *parts: str) -> None:
        """Leave out parts that only the producer's own kernels use."""
        self.used += [self._key_of(part) for part in parts if self.has(part)]

    def floats(self) -> Source:
        dtype = self.dtype("weight")
        if dtype and dtype not in FLOATS:
            raise self.error(f"its weight is {dtype}, but the checkpoint's config does not say how it is quantized")
        return self.part("weight", FLOATS, self.shape).source()

    def scale(self, part: str, *, inverse: bool = False) -> tuple[float, ...]:
        """A scale of the whole weight, given once or for each expert; the result has one for each matrix."""
        matrices = math.prod(self.shape[:-2])
        tensor = self.part(part, FLOATS)
        if tensor.count not in (1, matrices):
            raise self.error(f"its {part} is {tensor.description}, where one number for each matrix is needed")
        with np.errstate(all="ignore"):
            stored = np.broadcast_to(tensor.floats().reshape(-1), matrices)
            values = np.float32(1) / stored if inverse else stored
        if not (sound := np.isfinite(stored) & np.isfinite(values)).all():
            raise self.error(f"its {part} is {stored[~sound][0]}, which gives NaN or infinity")
        return tuple(values.tolist())

    def optional_scale(self, part: str, *, inverse: bool = False) -> tuple[float, ...] | None:
        return self.scale(part, inverse=inverse) if self.has(part) else None

    def error(self, fault: str) -> Error:
        return Error(f"{self.name}: {fault}. Download or export the checkpoint again.")

    def _key_of(self, part: str) -> str:
        if not self.is_parameter:
            return f"{self.key}.{part}"
        short = self.key + part.removeprefix("weight")
        return (
            short if part.startswith("weight") and (part == "weight" or short in self.tensors) else f"{self.key}_{part}"
        )
