"""Turn floats into ggml blocks and back. This file stays free of numpy, because `--help` lists the types."""

import pkgutil
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from ..common.errors import Error
from ..container.types import BY_NAME, GgmlType


@cache
def types_in(folder: str) -> tuple[GgmlType, ...]:
    """The types that have a module in `encoders` or `decoders`, widest first."""
    modules = pkgutil.iter_modules([str(Path(__file__).parent / folder)])
    kinds = (BY_NAME[module.name.upper()] for module in modules)
    return tuple(sorted(kinds, key=lambda kind: (-kind.size / kind.block, kind.id)))


def encodable() -> tuple[GgmlType, ...]:
    """The types that we can write, widest first."""
    return types_in("encoders")


def encodable_type(name: str, also: Sequence[str] = ()) -> GgmlType:
    """The type of this name, in any case. Raises Error if we cannot write it.

    `also` lists the other names that the caller takes, for the message.
    """
    kind = BY_NAME.get(name.upper())
    if kind is not None and kind in encodable():
        return kind
    choices = [each.name.lower() for each in encodable()] + list(also)
    raise Error(f"'{name.lower()}' is no type to write. Choose from {', '.join(choices)}.")
