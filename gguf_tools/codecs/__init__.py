"""Turn floats into ggml blocks and back. This file stays free of numpy, because `--help` lists the types."""

import pkgutil
from functools import cache
from pathlib import Path

from ..container.types import BY_NAME, GgmlType
from ..errors import Error


@cache
def types_in(folder: str) -> tuple[GgmlType, ...]:
    """The types that have a module in `encoders` or `decoders`, widest first."""
    modules = pkgutil.iter_modules([str(Path(__file__).parent / folder)])
    kinds = (BY_NAME[module.name.upper()] for module in modules)
    return tuple(sorted(kinds, key=lambda kind: (-kind.size / kind.block, kind.id)))


def encodable() -> tuple[GgmlType, ...]:
    return types_in("encoders")


def encodable_type(name: str) -> GgmlType:
    kind = BY_NAME.get(name.upper())
    if kind is None or kind not in encodable():
        raise Error(f"Cannot write the type '{name}'. Choose from {', '.join(k.name.lower() for k in encodable())}.")
    return kind
