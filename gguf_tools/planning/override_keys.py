"""Set the keys that `--override-kv` gives."""

import math
import struct
from collections.abc import Mapping

from ..common.errors import Error
from ..container.header import ALIGNMENT_KEY
from ..container.values import Kind, Metadata, Value, scalar
from ..options.values import KeyValue

_USUAL_KINDS = {bool: Kind.BOOL, int: Kind.UINT32, float: Kind.FLOAT32, str: Kind.STRING}


def override_keys(metadata: Metadata, overrides: Mapping[str, KeyValue]) -> None:
    """Change `metadata` in place. Raises `Error` for a key of the file's layout, or a value that does not fit."""
    for key, given in overrides.items():
        if key == ALIGNMENT_KEY or key.startswith(("split.", "general.tensor_extra.")):
            raise Error(f"--override-kv cannot set {key}, which describes the file's own layout. Leave it out.")
        kind = _kind_for(key, given, metadata.get(key))
        too_large = Error(f"--override-kv gives {key} the value {given}, which {kind.name.lower()} cannot hold.")
        if isinstance(given, float) and not math.isfinite(given):
            raise too_large
        try:
            metadata[key] = scalar(kind, given)
        except (struct.error, OverflowError):
            raise too_large from None


def _kind_for(key: str, given: KeyValue, existing: Value | None) -> Kind:
    """A key that the file has keeps its type, because llama.cpp refuses a key of another."""
    if existing is None or existing.kind == Kind.ARRAY:
        return Kind.INT32 if type(given) is int and given < 0 else _USUAL_KINDS[type(given)]
    held = type(existing.decode())
    is_whole_float = held is float and type(given) is int
    if held is not type(given) and not is_whole_float:
        raise Error(f"--override-kv gives {key} as {type(given).__name__}, but it holds {held.__name__}. Correct it.")
    return existing.kind
