"""Map an adapter's base from its config alone, and find the weights that each of the adapter's updates belongs to.

The family's function runs over stand-ins, which have a name and a shape but no values. What it does to each stand-in is
then on record in the lazy sources that it gives.
"""

import math
import re
from bisect import bisect_left
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from gguf_tools.common.errors import Error
from gguf_tools.tensors.operations import concatenate
from gguf_tools.tensors.sources import Source

from ..formats.base import Format
from ..lora.kinds import MERGE_HERE
from ..lora.low_rank import LowRank
from ..lora.spellings import stored_spellings
from ..lora.updates import LayerKind, Update
from ..mapping.builder import Model
from ..mapping.config import Decoder
from ..mapping.in_transformers import InTransformers
from ..mapping.weights import Absent, Taken, Weights
from .adapter_limits import merge_obstacle
from .loading import Checkpoint
from .mapped import built_model

# transformers fuses all experts into one parameter. A family may ask for these parts of each expert instead.
_EXPERT_PARTS = {
    "gate_up_proj": (("gate_proj", "up_proj"), ("w1", "w3")),
    "down_proj": (("down_proj",), ("w2",)),
    "up_proj": (("up_proj",),),
}
_LAYER_NUMBER = re.compile(r"\.\d+\.")


class _StandIns(Weights):
    """Gives every weight that is asked for, and says that the base stores what the adapter names or `guesses` hold."""

    def __init__(self, checkpoint: Checkpoint, names: Collection[str], guesses: Collection[str]) -> None:
        super().__init__(checkpoint.folder.label, [], Format({}, {}))
        self._config = checkpoint.config
        self._names = sorted(names)
        self._guesses = guesses
        self.denied: dict[str, None] = {}  # the prefixes that were asked about in vain, with any layer's number as `*`
        self.left_out: list[str] = []  # patterns for the weights that the family has no use for

    def has(self, prefix: str) -> bool:
        following = self._names[bisect_left(self._names, prefix) :][:1]
        if following and following[0].startswith(prefix):
            return True
        in_any_layer = _LAYER_NUMBER.sub(".*.", prefix, count=1)
        if in_any_layer in self._guesses:
            return True
        self.denied[in_any_layer] = None
        return False

    def take(self, name: str, shape: tuple[int, ...], *, transposed: bool = False) -> Source:
        fused = self._config.in_transformers.fused_qkv
        if fused and name.endswith(f"{fused}.weight") and name not in self._names:
            return self._joined_qkv(name.removesuffix(f"{fused}.weight"), shape)
        stand_in = Absent(origin=name, shape=shape, stored_as="nothing")
        return self.taken.setdefault(name, Taken(stand_in, transposed)).source

    def _joined_qkv(self, layer: str, shape: tuple[int, ...]) -> Source:
        """transformers cuts this weight into three as it loads it, and PEFT adapts each. K and V come last."""
        assert isinstance(self._config, Decoder)
        (rows, inputs), kv_rows = shape, self._config.kv_size
        sizes = {"q": rows - 2 * kv_rows, "k": kv_rows, "v": kv_rows}
        parts = [self.take(f"{layer}self_attn.{letter}_proj.weight", (size, inputs)) for letter, size in sizes.items()]
        return concatenate(parts)

    def integers(self, name: str, length: int) -> list[int]:
        return [0] * length

    def drop(self, pattern: str) -> list[str]:
        self.left_out.append(pattern)
        return []


@dataclass(frozen=True)
class ParameterParts:
    """The stand-ins that make up one parameter of transformers."""

    # Those of a group have the rows of each matrix one after another. There is a group for all experts, or for each.
    groups: Sequence[Sequence[Source]]

    @property
    def stand_ins(self) -> list[Source]:
        """Those of all groups."""
        return [stand_in for group in self.groups for stand_in in group]

    def shares_of(self, update: Update) -> dict[Source, LowRank]:
        """Cut an update into that of each stand-in. Raises `Error` if its shapes do not fit."""
        first = self.groups[0]
        per_group = first[0].matrices
        outputs = sum(stand_in.matrix_rows for stand_in in first)
        factors = update.factors(per_group * len(self.groups), outputs, first[0].row_length)
        shares: dict[Source, LowRank] = {}
        for index, group in enumerate(self.groups):
            own, top = factors[index * per_group : (index + 1) * per_group], 0
            for stand_in in group:
                shares[stand_in] = [each.rows(top + np.arange(stand_in.matrix_rows)) for each in own]
                top += stand_in.matrix_rows
        return shares


@dataclass(frozen=True)
class MappedBase:
    """The base's tensors under llama.cpp's names, made of stand-ins."""

    model: Model
    places: dict[Update, ParameterParts]  # an update that the family reads no weight for has none
    left_out: list[str]  # patterns for the canonical names that the family leaves out on purpose
    open_questions: list[str]


def map_base(checkpoint: Checkpoint, updates: Sequence[Update]) -> MappedBase:
    """Map the base in the layout that has a place for the most updates. Raises `Error` if its config is refused.

    A family that knows several layouts asks what the base stores. The adapter's own names answer most such questions.
    While updates are left over, each other question is tried with a yes, which is kept if it places more of them.
    """
    built_model(checkpoint, skips_mtp=True)
    # A tied head is a module to PEFT, but the base does not store it.
    is_tied = checkpoint.config.tie_word_embeddings
    stored = [update for update in updates if not (is_tied and is_head(update, checkpoint))]
    guesses: list[str] = []
    try:
        best = _mapped(checkpoint, updates, stored, guesses)
    except Error as error:
        remedy = merge_obstacle(checkpoint) or MERGE_HERE
        raise Error(f"The base cannot be mapped from its config alone: {error} {remedy}") from error

    def placed(base: MappedBase) -> int:
        return sum(update in base.places for update in stored)

    tried = set()
    while placed(best) < len(stored):
        question = next((each for each in best.open_questions if each not in tried), None)
        if question is None:
            break
        tried.add(question)
        try:
            other = _mapped(checkpoint, updates, stored, [*guesses, question])
        except Error:  # that layout needs the base's own tensors
            continue
        if placed(other) > placed(best):
            best = other
            guesses.append(question)
    return best


def is_head(update: Update, checkpoint: Checkpoint) -> bool:
    """Whether an update is of the head, whatever its name: a linear layer with an output for each token."""
    has_tokens = math.prod(update.b.shape[:1]) == checkpoint.config.vocab_size
    return update.layer is LayerKind.LINEAR and has_tokens and not _LAYER_NUMBER.search(update.name)


def _mapped(
    checkpoint: Checkpoint, updates: Sequence[Update], stored: Sequence[Update], guesses: Collection[str]
) -> MappedBase:
    weights = _StandIns(checkpoint, [update.name for update in stored], guesses)
    model = built_model(checkpoint, weights, skips_mtp=True)  # transformers has no MTP layers, so none is adapted
    places = {}
    for update in updates:
        for groups in _layouts(update, checkpoint.config.in_transformers):
            if groups and all(name in weights.taken for group in groups for name in group):
                places[update] = ParameterParts([[weights.taken[name].source for name in group] for group in groups])
                break
    return MappedBase(model, places, weights.left_out, list(weights.denied))


def _layouts(update: Update, hints: InTransformers) -> Iterator[list[list[str]]]:
    """The names that a checkpoint may store a parameter under, grouped as in `ParameterParts`, likeliest first."""
    for spelling in stored_spellings(update.name, hints.renames):
        yield [[spelling]]
        for ending, endings in {**hints.joined, **hints.joined_by_expert}.items():
            if spelling.endswith(ending):
                yield [[spelling.removesuffix(ending) + each for each in endings]]
        if update.layer is LayerKind.EXPERTS:
            experts, _, fused = spelling.rpartition(".")
            for parts in _EXPERT_PARTS.get(fused, ()):
                yield [[f"{experts}.{index}.{part}.weight" for part in parts] for index in range(update.matrices)]
