"""What `--type` can name: a plain type, or one of llama-quantize's mixes. `--help` imports this, so no numpy."""

from collections.abc import Sequence
from typing import NamedTuple

from ..codecs import encodable, encodable_type
from ..common.errors import Error
from ..container import types
from ..container.types import GgmlType
from .mixes import ALIASES, MIXES, Mix

COPY = "COPY"  # llama-quantize's name for no type at all


class Target(NamedTuple):
    """The type that is asked of a whole file. With no `mix`, every chosen weight gets `type`."""

    name: str
    type: GgmlType
    file_type: int | None
    mix: Mix | None = None


def plain_names() -> list[str]:
    """The types that can be written, widest first."""
    return [kind.name.lower() for kind in encodable()]


def mix_names() -> list[str]:
    """The mixes that have a name of their own. The others share a plain type's, and need `--mix`."""
    return [name.lower() for name in MIXES if name not in types.BY_NAME]


def target_named(given: str, *, mix: bool = False) -> Target:
    """Look a name up, in any letter case. `mix` reads a plain type's name as llama-quantize does.

    Raises `Error`, with the names to choose from, if there is no such type.
    """
    name = given.strip().upper()
    if mix and name == types.NVFP4.name:
        raise Error("llama-quantize has no recipe for nvfp4. Leave out --mix.")
    if mix:
        name = ALIASES.get(name, name)
    if name in MIXES and (mix or name not in types.BY_NAME):
        recipe = MIXES[name]
        return Target(name, recipe.base, recipe.file_type, recipe)
    kind = encodable_type(name, also=mix_names())
    has_recipe = mix and kind != types.F8_E4M3  # llama-quantize does not write FP8
    return Target(name, kind, kind.file_type, Mix(name, kind, kind.file_type) if has_recipe else None)


def targets_named(names: Sequence[str], *, mix: bool = False) -> list[Target | None]:
    """None stands for `auto`, which is also what no name at all means."""
    return [None if name.lower() == "auto" else target_named(name, mix=mix) for name in names or ["auto"]]


def llama_quantize_name(given: str) -> str | None:
    """What llama-quantize calls the type with this name, in any letter case, or this number; None if it has none."""
    # It comes to Q4_K before Q4_K_M, and puts that in the name of the file.
    names = [*ALIASES, *MIXES, *(kind.name for kind in encodable())]
    names = [name for name in names if name not in (types.NVFP4.name, types.MXFP4.name, types.F8_E4M3.name)]
    if given.isdecimal():
        return next((name for name in names if target_named(name, mix=True).file_type == int(given)), None)
    return given.upper() if given.upper() in (*names, COPY) else None
