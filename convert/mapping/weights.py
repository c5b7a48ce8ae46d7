"""The weights of a checkpoint, handed out by name, with a record of all that is missing, wrong or left over."""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from gguf_tools.common.arrays import Floats
from gguf_tools.common.errors import Error, raise_all, some
from gguf_tools.tensors.sources import Source

from ..checkpoint.names import canonical, lineage, prefix_of
from ..checkpoint.raw import FLOATS, RawTensor
from ..formats.base import Format
from ..formats.module import Module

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
        return np.zeros((stop - start, self.row_length), np.float32)


@dataclass(frozen=True)
class Taken:
    source: Source
    is_transposed: bool  # transformers holds it with the last two axes the other way round


class Weights:
    """Names are canonical: see `checkpoint.names`."""

    def __init__(self, label: str, tensors: Iterable[RawTensor], source_format: Format) -> None:
        self.label, self.format = label, source_format
        self.tensors: dict[str, RawTensor] = {}
        self.taken: dict[str, Taken] = {}
        self.problems: list[str] = []
        for tensor in tensors:
            other = self.tensors.setdefault(canonical(tensor.name), tensor)
            if other is not tensor:
                self.problems.append(f"{other.name} and {tensor.name} name the same weight. Remove the stale one.")
        self._sorted = sorted(self.tensors)
        self._unused = set(self.tensors)
        self._missing: list[str] = []
        prefixes = Counter(prefix_of(tensor.name) for tensor in self.tensors.values())
        self._prefix = prefixes.most_common(1)[0][0] if prefixes else ""

    def has(self, prefix: str) -> bool:
        return next(self._under(prefix), None) is not None

    def take(self, name: str, shape: tuple[int, ...], *, transposed: bool = False) -> Source:
        """`transposed` says that the checkpoint stores the last two axes of `shape` the other way round."""
        key = name.removesuffix(".weight")
        is_parameter = key == name
        stored = [part for part in self._under(key if is_parameter else f"{key}.") if not part.endswith("bias")]
        if is_parameter:
            stored = [name] if name in self.tensors else [part for part in stored if part.startswith(f"{key}_")]
        prefix = prefix_of(self.tensors[stored[0]].name) if stored else "" if key == "lm_head" else self._prefix
        if stored:
            # Producers quantize GPT-2's Conv1D as a plain linear layer.
            is_linear = len(shape) == 2 and (name not in self.tensors or self.tensors[name].dtype not in FLOATS)
            module = Module(prefix + key, key, shape, self.tensors, is_parameter, transposed and not is_linear)
            try:
                source = self.format.decode(module)
                self._unused.difference_update(module.used)
                self.taken[name] = Taken(source, transposed)
                return source
            except Error as error:
                self.problems.append(str(error))
                self._unused.difference_update(stored, module.used)
        else:
            self._missing.append(prefix + name)
        if len(self.problems) + len(self._missing) > _MAX_PROBLEMS:  # an absurd config would never end
            raise_all(self.label, [*self.problems, *self._missing_problem()])
        return Absent(origin=prefix + name, shape=shape, stored_as="nothing")

    def drop(self, pattern: str) -> list[str]:
        """Leave out the unused tensors whose names begin with a match, and return their stored names."""
        dropped = sorted(filter(re.compile(pattern).match, self._unused))
        self._unused.difference_update(dropped)
        return [self.tensors[name].name for name in dropped]

    def all_problems(self) -> list[str]:
        left = [self.tensors[name] for name in sorted(self._unused) if not _NEVER_NEEDED.fullmatch(name)]
        listing = some((f"{tensor.name} ({tensor.description})" for tensor in left), 8)
        unmapped = (
            f"The config describes a model with no place for {listing}. Use the config.json that was saved with "
            "these weights, or remove tensors that are no part of the model."
        )
        modules = set(self.tensors).union(*map(lineage, {name.rpartition(".")[0] for name in self.tensors}))
        return [*self.problems, *self._missing_problem(), *([unmapped] if left else []), *self.format.problems(modules)]

    def _missing_problem(self) -> list[str]:
        if not self._missing:
            return []
        tie = " If the head is the embedding, set tie_word_embeddings." if "lm_head.weight" in self._missing else ""
        return [f"Missing tensors: {some(self._missing, 50)}. Download or export the whole checkpoint.{tie}"]

    def _under(self, prefix: str) -> Iterator[str]:
        for index in range(bisect_left(self._sorted, prefix), len(self._sorted)):
            if not self._sorted[index].startswith(prefix):
                return
            yield self._sorted[index]
