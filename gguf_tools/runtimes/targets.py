"""What `--type` can name: a plain type, or one of llama-quantize's mixes. `--help` imports this, so no numpy."""

from dataclasses import dataclass

from ..codecs import encodable, encodable_type
from ..common.errors import Error
from ..container import types
from ..container.types import GgmlType

# The base type of each mix, and its `general.file_type`.
_MIXES = {
    "Q2_K_S": (types.Q2_K, 21),
    "Q3_K_S": (types.Q3_K, 11),
    "Q3_K_M": (types.Q3_K, 12),
    "Q3_K_L": (types.Q3_K, 13),
    "Q4_K_S": (types.Q4_K, 14),
    "Q4_K_M": (types.Q4_K, 15),
    "Q5_K_S": (types.Q5_K, 16),
    "Q5_K_M": (types.Q5_K, 17),
    "MXFP4_MOE": (types.MXFP4, 38),
}
# What llama-quantize takes these names to mean.
_ALIASES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M", "MXFP4": "MXFP4_MOE"}


@dataclass(frozen=True)
class Target:
    name: str
    type: GgmlType
    file_type: int | None
    is_mix: bool


def plain_names() -> list[str]:
    return [kind.name.lower() for kind in encodable()]


def mix_names() -> list[str]:
    return [name.lower() for name in _MIXES]


def target_named(given: str, *, mix: bool = False) -> Target:
    name = given.strip().upper()
    if mix and name == types.NVFP4.name:
        raise Error("llama-quantize has no recipe for nvfp4. Leave out --mix.")
    name = _ALIASES.get(name, name) if mix else name
    if name in _MIXES:
        return Target(name, *_MIXES[name], is_mix=True)
    kind = encodable_type(name, also=mix_names())
    return Target(name, kind, kind.file_type, is_mix=mix)
