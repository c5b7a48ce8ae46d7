"""The weights of a checkpoint, handed out by name, with a record of all that is missing, wrong or left over."""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from gguf_tools.common.arrays import Floats
from gguf_tools.common.diagnostics import note
from gguf_tools.common.errors import Error, raise_all, some
from gguf_tools.tensors.sources import Source

from ..checkpoint.names import canonical, lineage, prefix_of
from ..checkpoint.raw import FLOATS, RawTensor
from ..formats.base import Format
from ..formats.module import StoredModule

# Buffers that every runtime computes itself, and scales of activations that llama.cpp never quantizes that way.
_NEVER_NEEDED = re.compile(
    r"(.*\.)?(rotary_emb\.(original_)?inv_freq|position_ids|_extra_state)"
    r"|.*\.([qkv]_(bias|zero_point)|q_scale|prob_scale|output_scale|input_zero_point)"
)
_MAX_PROBLEMS = 10_000


@dataclass(frozen=True, kw_only=True, eq=False)
class Absent(Source):
    """Stands in for a weight that is missing or wrong, so that planning goes on to find the other problems."""

    def floats(self, start: int, stop: int) -> Floats:
        """Zeros for the rows from `start` to `stop`."""
        return np.zeros((stop - start, self.row_length), np.float32)


@dataclass(frozen=True)
class Taken:
    """A weight that the family asked for, as its format decoded it."""

    source: Source
    is_transposed: bool  # transformers holds it with the last two axes the other way round


class Weights:
    """Hands out a checkpoint's weights by their canonical names: see `checkpoint.names`."""

    def __init__(self, label: str, tensors: Iterable[RawTensor], source_format: Format) -> None:
        self.label, self.format = label, source_format
        self.tensors: dict[str, RawTensor] = {}
        self.taken: dict[str, Taken] = {}
        self.problems: list[str] = []
        for tensor in source_format.arranged(tensors):
            other = self.tensors.setdefault(canonical(tensor.name), tensor)
            if other is not tensor:
                self.problems.append(f"{other.name} and {tensor.name} name the same weight. Remove the stale one.")
        self._sorted = sorted(self.tensors)
        self._unused = set(self.tensors)
        self._missing: list[str] = []
        self._noted: dict[str, list[str]] = {}  # the modules that each of the format's notes is about
        prefixes = Counter(prefix_of(tensor.name) for tensor in self.tensors.values())
        self._prefix = prefixes.most_common(1)[0][0] if prefixes else ""

    def has(self, prefix: str) -> bool:
        """Whether any tensor's name begins with `prefix`."""
        return next(self._under(prefix), None) is not None

    def take(self, name: str, shape: tuple[int, ...], *, transposed: bool = False) -> Source:
        """Decode a weight. If it is missing or wrong, note that for `all_problems` and give an `Absent`.

        `transposed` says that the checkpoint stores the last two axes of `shape` the other way round. Raises `Error`
        only when the problems are too many to go on.
        """
        key = name.removesuffix(".weight")
        is_parameter = key == name  # a bare parameter, such as fused experts, and not a module's weight
        stored = self._parameter_parts(name) if is_parameter else self._parts(f"{key}.")
        prefix = self._stored_prefix(key, stored)
        if stored:
            # Producers quantize GPT-2's Conv1D as a plain linear layer.
            is_float = name in self.tensors and self.tensors[name].dtype in FLOATS
            is_linear = len(shape) == 2 and not is_float
            module = StoredModule(prefix + key, key, shape, self.tensors, is_parameter, transposed and not is_linear)
            try:
                source = self.format.decode(module)
            except Error as error:
                self.problems.append(str(error))
                self._unused.difference_update(stored, module.used)
            else:
                self._unused.difference_update(module.used)
                self.taken[name] = Taken(source, transposed)
                for text in module.notes:
                    self._noted.setdefault(text, []).append(module.name)
                return source
        else:
            self._missing.append(prefix + name)
        if len(self.problems) + len(self._missing) > _MAX_PROBLEMS:  # an absurd config would never end
            raise_all(self.label, [*self.problems, *self._missing_problem()])
        return Absent(origin=prefix + name, shape=shape, stored_as="nothing")

    def integers(self, name: str, length: int) -> list[int] | None:
        """The values of a vector of I64; None if the checkpoint has no such vector of this name and length."""
        stored = self.tensors.get(name)
        if stored is None or (stored.dtype, stored.shape) != ("I64", (length,)):
            return None
        values: list[int] = stored.whole().tolist()
        return values

    def excuse(self, source: Source) -> bool:
        """No longer count a weight that `take` did not find as missing. False if it was found, even if it is wrong."""
        is_missing = isinstance(source, Absent) and source.origin in self._missing
        if is_missing:
            self._missing.remove(source.origin)
        return is_missing

    def drop(self, pattern: str) -> list[str]:
        """Leave out the unused tensors whose names begin with a match, and return their stored names."""
        dropped = sorted(filter(re.compile(pattern).match, self._unused))
        self._unused.difference_update(dropped)
        return [self.tensors[name].name for name in dropped]

    def all_problems(self) -> list[str]:
        """A message for all that was wrong, missing or left over. Call it once the family has taken its weights.

        It also completes the format's warnings.
        """
        self.format.warnings += [
            note("activation-scale", some(names), f"{some(names)}: {text}") for text, names in self._noted.items()
        ]
        modules = set(self.tensors)
        for parent in {name.rpartition(".")[0] for name in self.tensors}:
            modules.update(lineage(parent))
        return [*self.problems, *self._missing_problem(), *self._left_over_problem(), *self.format.problems(modules)]

    def _left_over_problem(self) -> list[str]:
        left_over = [self.tensors[name] for name in sorted(self._unused) if not _NEVER_NEEDED.fullmatch(name)]
        if not left_over:
            return []
        listing = some((f"{tensor.name} ({tensor.description})" for tensor in left_over), 8)
        return [
            f"The config describes a model with no place for {listing}. Use the config.json that was saved with "
            "these weights, or remove tensors that are no part of the model."
        ]

    def _missing_problem(self) -> list[str]:
        if not self._missing:
            return []
        message = f"Missing tensors: {some(self._missing, 50)}. Download or export the whole checkpoint."
        if "lm_head.weight" in self._missing:
            message += " If the head is the embedding, set tie_word_embeddings."
        return [message]

    def _parts(self, prefix: str) -> list[str]:
        """The tensors that hold one weight, such as its codes and scales. A bias is taken separately."""
        return [name for name in self._under(prefix) if not name.endswith("bias")]

    def _parameter_parts(self, name: str) -> list[str]:
        """A parameter is stored under its own name, or in parts such as `NAME_blocks` and `NAME_scales`."""
        return [name] if name in self.tensors else self._parts(f"{name}_")

    def _stored_prefix(self, key: str, stored: list[str]) -> str:
        """What the checkpoint puts before a canonical name, such as `model.`. For a missing weight it is a guess."""
        if stored:
            return prefix_of(self.tensors[stored[0]].name)
        return "" if key == "lm_head" else self._prefix

    def _under(self, prefix: str) -> Iterator[str]:
        for index in range(bisect_left(self._sorted, prefix), len(self._sorted)):
            if not self._sorted[index].startswith(prefix):
                return
            yield self._sorted[index]
